"""The checks before a model is published."""
