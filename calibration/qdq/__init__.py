"""From float values to integers: ranges, rounded weights, and the QDQ graph."""
