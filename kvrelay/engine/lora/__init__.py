"""Multi-LoRA serving: each row of a step gets the low-rank update of its own adapter."""
