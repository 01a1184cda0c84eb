"""The decode side of the KV hand-off, and the sessions. Pure: events and the time go in, actions come out."""
