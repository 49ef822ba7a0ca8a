"""Explicit SIMD vectors for kernels, and the maths and memory access built on them."""
