"""Batch normalisation with its statistics and kernels, layer normalisation, and scaling to a norm of 1."""
