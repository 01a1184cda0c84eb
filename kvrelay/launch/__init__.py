"""A whole cluster on one host, as child processes."""
