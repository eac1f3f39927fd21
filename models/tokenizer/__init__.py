"""The tokenizer of a Hugging Face checkpoint, as AutoTokenizer would put it together."""
