"""Feeds a GPU without waiting for it, and replays CUDA graphs where a step is small."""
