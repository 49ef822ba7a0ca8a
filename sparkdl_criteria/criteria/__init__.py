"""Criteria: losses kept as sums and divisors until the last moment."""
