"""Saving and loading layers, criteria and optimizers, without pickle."""
