"""The GPU path's Triton kernels. Each has a twin in `layers/` that says what it computes.

No kernel is specialised on an integer that varies from step to step, so warming up compiles all that will ever run.
"""
