"""Support for the Transformers backend (`models/generic.py`).

A model is built without weights (`modeling`), and traced on synthetic ones (`synthetic`) to find the modules that
kvrelay's layers can replace (`plan`). The rewritten model (`rewrite`) must equal the original (`self_check`). Only then
is the checkpoint read (`loader`).
"""
