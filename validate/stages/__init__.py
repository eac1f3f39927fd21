"""Compute a model's stages on any rung, a layer at a time, to compare, hash or dump them."""
