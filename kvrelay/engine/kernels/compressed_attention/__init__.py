"""The kernels of DeepSeek-V4's attention, which `layers/compressed_attention.py` describes."""
