"""A PEFT LoRA adapter, merged into its base as the weights are read."""
