"""Many LoRA adapters in one step: each row gains the low-rank update of its own."""
