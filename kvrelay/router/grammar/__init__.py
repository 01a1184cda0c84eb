"""Structured output: translates each kind of constraint into one Lark grammar for llguidance."""
