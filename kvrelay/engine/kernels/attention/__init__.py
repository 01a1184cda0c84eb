"""Paged attention kernels, for multi-head and grouped-query attention."""
