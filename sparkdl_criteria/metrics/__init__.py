"""Metrics, as counts that add up. `base` has the contract, and each other module a family."""
