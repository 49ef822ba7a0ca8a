"""The sockets between the workers of `fit` and its driver, and those that hand compiled kernels to executors."""
