"""Layers that carry a state from one time step to the next.

`containers` run `cells`. A cell's equations for one step are in `kernels`, and the loops around them in `loops`.
"""
