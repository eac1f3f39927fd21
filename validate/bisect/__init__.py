"""Find the first stage at which two runs of a model differ."""
