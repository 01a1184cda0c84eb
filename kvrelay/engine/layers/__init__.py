"""The layers that models are built from, with their torch implementations.

The torch code is the CPU path, and the reference that each kernel in `kernels/` is tested against. A "row" is one token
of the batch.
"""
