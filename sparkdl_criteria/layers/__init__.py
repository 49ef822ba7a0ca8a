"""Layers, their parameters, and the files they are stored in."""
