"""Read and run an MLX or compressed-tensors checkpoint beside its source."""
