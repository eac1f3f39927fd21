"""The torch side of the reference. Nothing else in the package imports torch or transformers."""
