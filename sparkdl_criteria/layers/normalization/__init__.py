"""Batch normalisation: the layers, the functions on arrays beneath them, and their kernels."""
