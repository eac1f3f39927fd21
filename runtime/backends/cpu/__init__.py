"""onnxruntime on the CPU, doing a graph's arithmetic as it is written."""
