"""DataFrame columns as NumPy arrays and back, through Arrow."""
