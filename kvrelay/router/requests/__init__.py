"""A request between its route and the nodes: `service.py` prepares it, and `generation.py` runs it."""
