"""Both ends of the ways by which weights travel from a trainer, or another node, to a node."""
