"""A rank's weights: `sources` reads them, `loader` shards them into a model, and `loaded` updates them in place."""
