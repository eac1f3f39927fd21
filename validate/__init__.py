"""Compare two runs: metrics, parity, evaluation, bisection, the release gate and the report."""
