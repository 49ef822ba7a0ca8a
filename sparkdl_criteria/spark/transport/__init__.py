"""The sockets between the workers of `fit` and its driver."""
