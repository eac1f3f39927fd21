"""Run a package in stock onnxruntime-genai, as an app does."""
