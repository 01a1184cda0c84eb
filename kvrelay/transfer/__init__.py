"""Moves KV pages between nodes. It sees memory only as regions of equal pages."""
