"""The router: serves the HTTP API, tokenizes and detokenizes, and picks the nodes for each sequence."""
