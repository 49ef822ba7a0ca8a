"""What every other package builds on: batches, argument checks, parameters and the context. It needs only NumPy."""
