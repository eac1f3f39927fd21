"""The host's side of the graphs: tokens in, the KV cache, logits out."""
