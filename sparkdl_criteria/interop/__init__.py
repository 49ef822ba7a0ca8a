"""Working with PyTorch, which is imported only on use."""
