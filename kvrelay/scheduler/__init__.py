"""The scheduler, which decides what each step computes. It knows nothing of roles or tensors."""
