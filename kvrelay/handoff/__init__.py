"""The KV hand-off, for either role: sending and receiving pages, their reservation, and quarantine. It is pure."""
