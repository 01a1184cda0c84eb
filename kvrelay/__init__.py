"""An LLM serving cluster that runs prefill and decode on different nodes."""

__version__ = "0.1.0"
