"""Feeds a GPU: stages each step in one copy, and replays CUDA graphs where a step is small."""
