"""Sockets as every part uses them: ZeroMQ for messages, HTTP for the rest."""
