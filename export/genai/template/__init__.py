"""A chat template, translated so that genai's engine, minja, renders it as transformers does."""
