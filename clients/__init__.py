"""The clients that a package carries. Each is one file that needs only onnxruntime-genai."""
