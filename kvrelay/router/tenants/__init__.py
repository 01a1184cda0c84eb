"""Tenants: the teams that share a router, each with its own keys, models, limits and cache."""
