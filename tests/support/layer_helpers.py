"""Helpers that several files in tests/layers use."""

from torch.nn import functional as F


def convolve(x, weight, bias, **options):
    return F.conv1d(x.mT, weight.unflatten(1, (-1, x.shape[-1])).mT, bias, **options).mT


def after_forward(layer, x):
    layer.forward(x)
    return layer
