"""Between text and tokens: messages, the chat template, the tokenizer, and the parts of an answer."""
