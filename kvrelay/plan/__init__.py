"""Finds how to split a cluster for a trace, by simulating it."""
