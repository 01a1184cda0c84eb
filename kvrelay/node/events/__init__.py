"""Tells routers, and other subscribers, what a node's caches gain and lose."""
