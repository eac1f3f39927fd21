"""A loaded package, whose tokens come from stock genai through the Python client that the package carries."""
