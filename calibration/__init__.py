"""Turn float slices into QDQ slices: captured activations, ranges, changes of basis, weight rounding."""
