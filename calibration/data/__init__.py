"""What calibration runs on: texts, windows of tokens, and captured activations."""
