"""Know a model: its spec, its weights under common names, and its fp32 transformers reference."""
