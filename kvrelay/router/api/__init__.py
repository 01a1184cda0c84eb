"""The HTTP routes. `app.py` lists them and checks keys.

A request that generates goes through `intake.py`, which admits it; `uploads.py` and `bodies.py`, which read its body;
its route's own file, such as `chat.py`, which turns that into a `Job`; and `streams.py` or `replies.py`, which answer.
"""
