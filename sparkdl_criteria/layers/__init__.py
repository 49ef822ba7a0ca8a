"""Layers. `base.py` holds their contract; to write a new one, copy `dropout.py` (a kernel) or `mean.py` (NumPy)."""
