"""A bundle as the folder that an app ships. Start with `writer.py`, then `pipeline.py`."""
