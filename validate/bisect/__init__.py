"""Find the first stage at which one rung parts from another."""
