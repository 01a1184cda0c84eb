"""Starts routers, nodes and ranks as child processes, after checking their arguments and placing them on devices."""
