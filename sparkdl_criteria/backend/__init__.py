"""Compiling, caching and running kernels. This is the only package that imports numba or llvmlite."""
