"""The encoders of images and sounds, and how their rows get into a step."""
