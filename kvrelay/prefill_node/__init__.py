"""The prefill side of the KV hand-off. Pure: events and the time go in, actions come out."""
