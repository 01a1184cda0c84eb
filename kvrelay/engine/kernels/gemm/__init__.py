"""Dense GEMM kernels."""
