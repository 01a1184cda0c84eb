"""Loads a model of `transformers`, and finds out whether it can run on paged attention exactly."""
