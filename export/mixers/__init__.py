"""The ways in which a layer mixes tokens. Each gives its branch's output and what the host stores of its state."""
