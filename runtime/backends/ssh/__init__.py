"""A Snapdragon laptop or board, through the user's own ssh."""
