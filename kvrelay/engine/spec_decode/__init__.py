"""The engine's side of speculative decoding: the proposers, which fill in a step's draft tokens on the device."""
