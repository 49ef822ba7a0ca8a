"""Compiling for a GPU, and arrays on one. Nothing imports this package until a GPU is asked for."""
