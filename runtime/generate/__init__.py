"""The host's side of a bundle: tokens in, the KV cache, logits and text out."""
