"""The bootstrap server, which keeps the directory of live nodes and the desired state, and its client."""
