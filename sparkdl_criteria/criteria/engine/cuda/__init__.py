"""The criteria that also run on a GPU. Nothing imports this package until a GPU is asked for."""
