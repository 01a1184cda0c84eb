"""Translates a client's JSON schema into the subset that llguidance enforces correctly.

`reader` reads keywords into `constraints`, `solver` resolves combinations and negations into a list of alternatives,
and `writer` writes those as a plain schema. Each step is exact or narrows, so whatever the result allows is valid.
"""
