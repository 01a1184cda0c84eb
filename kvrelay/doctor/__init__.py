"""Checks a host before a cluster is started on it, and says what to fix."""
