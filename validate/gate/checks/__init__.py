"""One file for each check. The type of a check's parameter says what it applies to, and `runner` lists them."""
