"""What a sequence keeps between steps: one class for each kind of state, and a slice's collection of them."""
