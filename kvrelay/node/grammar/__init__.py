"""Constrained decoding: token masks for grammars, computed by llguidance in separate processes."""
