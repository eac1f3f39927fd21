"""Run a bundle: manifest, KV cache, back ends and generation. Imports no torch and no transformers."""
