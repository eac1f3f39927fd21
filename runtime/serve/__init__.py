"""OpenAI's HTTP API over a loaded model."""
