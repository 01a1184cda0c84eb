"""MERGED: needs a docstring."""
