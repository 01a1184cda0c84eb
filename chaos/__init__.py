"""Chaos tests, which show that clients do not see failures: `sim` on virtual time, and `live` on real processes."""
