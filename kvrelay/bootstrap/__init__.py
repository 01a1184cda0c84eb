"""The directory of live nodes: its server, and the client that every other part runs."""
