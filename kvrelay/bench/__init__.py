"""Measures a server under load, and a cluster beside what the hardware allows."""
