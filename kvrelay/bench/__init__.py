"""Measures a cluster through its router, beside what the hardware allows."""
