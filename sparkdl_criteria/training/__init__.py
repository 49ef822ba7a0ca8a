"""Optimizers, batching and the step loop. Nothing here knows of Spark."""
