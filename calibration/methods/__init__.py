"""The methods that make a model easier to round, one file each."""
