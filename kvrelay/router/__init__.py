"""The front door: it owns all text, and picks the nodes for each sequence."""
