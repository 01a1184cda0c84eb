"""Finds the tokens that a grammar allows next, in processes apart from the node."""
