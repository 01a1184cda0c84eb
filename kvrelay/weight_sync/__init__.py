"""Weight sync: both ends of a weight update that comes by broadcast or by IPC, from a trainer or another node."""
