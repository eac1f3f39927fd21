"""The gate for a package: stock onnxruntime-genai against the bundle, or against a saved reference."""
