"""A request between its API route and the nodes: input processing, output processing, and sessions."""
