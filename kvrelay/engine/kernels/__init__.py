"""The Triton kernels of the GPU path. Each has a torch reference in `layers/` that shows what it computes.

No kernel is specialized on an integer that varies from step to step, so warm-up compiles all that will ever run.
"""
