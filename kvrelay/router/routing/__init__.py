"""Picks the nodes for each sequence, and tries again elsewhere. `dispatch.py` is the way in. It does no I/O."""
