"""Sockets and pipes for every process: ZeroMQ for messages, HTTP for the rest."""
