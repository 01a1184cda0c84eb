"""Routing: picks the nodes for each sequence, and retries elsewhere. Start at `dispatcher.py`. It does no I/O."""
