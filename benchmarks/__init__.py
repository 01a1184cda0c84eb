"""Micro-benchmarks for developers. They are not part of the wheel."""
