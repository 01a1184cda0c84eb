"""Multimodal encoders for images and audio."""
