"""A loaded model: sampling, speculation, answers and chats."""
