"""Weight sync: both ends of sending weights from a trainer or another node to a node, by broadcast or by IPC."""
