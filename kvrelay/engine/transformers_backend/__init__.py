"""Support for the Transformers backend (`models/generic.py`): loading a model, and checking that it runs exactly."""
