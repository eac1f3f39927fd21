"""Find the second tokens that a package must refuse."""
