"""Turn a spec and weights into float ONNX slices."""
