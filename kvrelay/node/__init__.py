"""The process around a role: the step loop, its sockets, and its place in the directory."""
