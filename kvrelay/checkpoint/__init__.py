"""A model as files: where they are and what they say. Nothing here needs torch."""
