"""The HTTP server, shared by all API dialects.

A generation request passes through `app.py` (route table and auth), `admission.py` (the request limit) and `bodies.py`
(reading and validation). Its dialect's route turns it into a `PreparedRequest`, and `sse.py` or `responses.py` answers.
"""
