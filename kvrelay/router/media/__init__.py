"""Multimodal preprocessing: from a request's images, video and audio to the pieces that nodes encode."""
