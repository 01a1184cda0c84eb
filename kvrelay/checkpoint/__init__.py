"""Model checkpoints as files: finding them, reading their configs and identifying them. Nothing here needs torch."""
