"""The prefill side of the hand-off. Events and the time go in, actions come out."""
