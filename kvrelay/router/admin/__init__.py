"""The operator's routes, each beside its logic. A command that acts on every node runs as a transaction."""
