"""Runs real `kvrelay` processes under load and faults, and compares every answer with `transformers`."""
