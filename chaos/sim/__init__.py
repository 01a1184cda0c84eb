"""Deterministic simulation testing: the real dispatcher, step loop, roles, scheduler and cache under random faults."""
