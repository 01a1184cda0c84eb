"""The operations that models are made of, in plain torch: the CPU path, and the reference for the kernels."""
