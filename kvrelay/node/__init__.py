"""The process that serves a prefill or decode role: its step loop, ranks, sockets and registration."""
