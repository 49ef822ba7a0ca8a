"""Layers with their peers. JAX is given those that it has an operation for."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from sides import EAGER, LARGE, MEDIUM, OURS, SMALL, Case, Sides, layer_case
from torch import nn

import sparkdl_criteria as sdc


def windows(reduction: str, size: int, stride: int, pad: int = 0, last: bool = False) -> Any:
    def pool(x: Any, _: Any) -> Any:
        def axes(inner: Any, outer: Any) -> tuple[Any, ...]:
            return (outer, *[inner] * (x.ndim - 2), outer) if last else (outer, outer, *[inner] * (x.ndim - 2))

        start, combine = (-jnp.inf, jax.lax.max) if reduction == "max" else (0.0, jax.lax.add)
        y = jax.lax.reduce_window(x, start, combine, axes(size, 1), axes(stride, 1), axes((pad, pad), (0, 0)))
        return y if reduction == "max" else y / size ** (x.ndim - 2)

    return pool


def convolve(x: Any, weights: Any) -> Any:
    rank = x.ndim - 2
    return jax.lax.conv(x, weights[0], (1,) * rank, "SAME") + weights[1].reshape(-1, *[1] * rank)


def normalize(axis: int) -> Any:
    def batch_norm(x: Any, weights: Any) -> Any:
        others = tuple(k for k in range(x.ndim) if k != axis)
        weight, bias = (jnp.expand_dims(vector, others) for vector in weights)
        return (x - x.mean(others, keepdims=True)) * jax.lax.rsqrt(x.var(others, keepdims=True) + 1e-5) * weight + bias

    return batch_norm


class Apply(nn.Module):
    def __init__(self, inner: nn.Module, call: Any) -> None:
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.call(self.inner, x)


def there_and_back() -> sdc.Layer:
    return sdc.Sequential().add(pool := sdc.SpatialMaxPooling(2, 2, 2, 2)).add(sdc.SpatialMaxUnpooling(pool))


def over_time(linear: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    """A convolution whose weight has our layout."""
    return nn.functional.conv1d(x.mT, linear.weight.unflatten(1, (3, -1)).mT, linear.bias).mT


IMAGES = {(8, 31, 57, 57): MEDIUM, (16, 64, 112, 112): LARGE}
LAST = {(8, 57, 57, 31): MEDIUM, (16, 112, 112, 64): LARGE}
VOLUMES = {(4, 8, 17, 31, 31): MEDIUM, (4, 16, 64, 64, 64): LARGE}
PLANES = {(64, 255, 7, 7): MEDIUM, (16, 256, 56, 56): LARGE}
FLAT = {(256, 17): SMALL, (1001, 515): MEDIUM, (16_384, 1024): LARGE}

#: The name, our layer, PyTorch's, JAX's function of input and weights, and the shapes.
POOLING: list[tuple[Any, ...]] = [
    ("max 2²", sdc.SpatialMaxPooling(2, 2, 2, 2), nn.MaxPool2d(2), windows("max", 2, 2),
     {(4, 4, 17, 16): SMALL} | IMAGES),
    ("max 3², stride 2", sdc.SpatialMaxPooling(3, 3, 2, 2, 1, 1), nn.MaxPool2d(3, 2, 1),
     windows("max", 3, 2, 1), IMAGES),
    ("max 3², stride 1", sdc.SpatialMaxPooling(3, 3, 1, 1, 1, 1), nn.MaxPool2d(3, 1, 1), windows("max", 3, 1, 1),
     {(32, 128, 14, 14): MEDIUM}),
    ("max 2², dilated", sdc.SpatialDilatedMaxPooling(2, 2, 2, 2, 0, 0, 2, 2), nn.MaxPool2d(2, 2, 0, 2), None, IMAGES),
    ("max 2², NHWC", sdc.SpatialMaxPooling(2, 2, 2, 2, format="NHWC"), nn.MaxPool2d(2),
     windows("max", 2, 2, last=True), LAST),
    ("max 3², stride 2, NHWC", sdc.SpatialMaxPooling(3, 3, 2, 2, 1, 1, format="NHWC"), nn.MaxPool2d(3, 2, 1),
     windows("max", 3, 2, 1, last=True), LAST),
    ("max 2³", sdc.VolumetricMaxPooling(2, 2, 2, 2, 2, 2), nn.MaxPool3d(2), windows("max", 2, 2), VOLUMES),
    ("max 2² and unpooling", there_and_back(),
     Apply(nn.MaxPool2d(2, return_indices=True), lambda pool, x: nn.MaxUnpool2d(2)(*pool(x), x.shape)), None, IMAGES),
    ("max over time", sdc.TemporalMaxPooling(2), Apply(nn.MaxPool1d(2), lambda pool, x: pool(x.mT).mT),
     windows("max", 2, 2, last=True), {(33, 101, 129): MEDIUM}),
    ("adaptive max to 1²", sdc.SpatialAdaptiveMaxPooling(1, 1), nn.AdaptiveMaxPool2d(1),
     lambda x, _: x.max((2, 3), keepdims=True), PLANES),
    ("average 2²", sdc.SpatialAveragePooling(2, 2, 2, 2), nn.AvgPool2d(2), windows("mean", 2, 2), IMAGES),
    ("average 2³", sdc.VolumetricAveragePooling(2, 2, 2, 2, 2, 2), nn.AvgPool3d(2), windows("mean", 2, 2), VOLUMES),
    ("adaptive average to 1²", sdc.SpatialAdaptiveAveragePooling(1, 1), nn.AdaptiveAvgPool2d(1),
     lambda x, _: x.mean((2, 3), keepdims=True), PLANES),
    ("adaptive average to 7²", sdc.SpatialAdaptiveAveragePooling(7, 7), nn.AdaptiveAvgPool2d(7), None,
     {(8, 31, 57, 57): MEDIUM}),
]  # fmt: skip

OTHERS: list[tuple[Any, ...]] = [
    ("ReLU", sdc.ReLU(), nn.ReLU(), lambda x, _: jax.nn.relu(x), FLAT),
    ("Tanh", sdc.Tanh(), nn.Tanh(), lambda x, _: jnp.tanh(x), FLAT),
    ("Sigmoid", sdc.Sigmoid(), nn.Sigmoid(), lambda x, _: jax.nn.sigmoid(x), FLAT),
    ("LogSoftMax", sdc.LogSoftMax(), nn.LogSoftmax(1), lambda x, _: jax.nn.log_softmax(x), FLAT),
    *(("batch norm", sdc.BatchNormalization(shape[1]), nn.BatchNorm1d(shape[1]), normalize(1), {shape: size})
      for shape, size in FLAT.items()),
    *(("batch norm of images", sdc.SpatialBatchNormalization(shape[1]), nn.BatchNorm2d(shape[1]), normalize(1),
       {shape: size}) for shape, size in (IMAGES | {(64, 255, 7, 7): MEDIUM}).items()),
    *(("batch norm, NHWC", sdc.SpatialBatchNormalization(shape[3], data_format="NHWC"), nn.BatchNorm2d(shape[3]),
       normalize(3), {shape: size}) for shape, size in LAST.items()),
    ("Linear to 257", sdc.Linear(515, 257), nn.Linear(515, 257), lambda x, w: x @ w[0].T + w[1], {(1001, 515): MEDIUM}),
    ("convolution 3² to 32", sdc.SpatialConvolution(32, 32, 3, 3, 1, 1, 1, 1), nn.Conv2d(32, 32, 3, 1, 1), convolve,
     {(8, 32, 64, 64): MEDIUM}),
    ("convolution 3² to 130", sdc.SpatialConvolution(67, 130, 3, 3, 1, 1, 1, 1), nn.Conv2d(67, 130, 3, 1, 1), convolve,
     {(8, 67, 15, 15): MEDIUM}),
    ("convolution 3² to 128", sdc.SpatialConvolution(128, 128, 3, 3, 1, 1, 1, 1), nn.Conv2d(128, 128, 3, 1, 1),
     convolve, {(16, 128, 14, 14): MEDIUM}),
    ("convolution 3² to 64, stride 2", sdc.SpatialConvolution(32, 64, 3, 3, 2, 2, 1, 1), nn.Conv2d(32, 64, 3, 2, 1),
     None, {(16, 32, 32, 32): MEDIUM}),
    ("convolution 3³ to 8", sdc.VolumetricConvolution(8, 8, 3, 3, 3, 1, 1, 1, 1, 1, 1), nn.Conv3d(8, 8, 3, 1, 1),
     convolve, {(8, 8, 16, 16, 16): MEDIUM}),
    ("convolution over 3 steps to 128", sdc.TemporalConvolution(64, 128, 3), Apply(nn.Linear(192, 128), over_time),
     None, {(64, 33, 64): MEDIUM}),
    ("LSTM of 128", sdc.LSTM(64, 128), Apply(nn.LSTM(64, 128, batch_first=True), lambda cell, x: cell(x)[0]), None,
     {(64, 33, 64): MEDIUM}),
    ("GRU of 128", sdc.GRU(64, 128), Apply(nn.GRU(64, 128, batch_first=True), lambda cell, x: cell(x)[0]), None,
     {(64, 33, 64): MEDIUM}),
]  # fmt: skip


def lookup(ids: int, rows: int, width: int) -> Sides:
    """Forward, backward and a step of plain SGD, beside a sparse embedding. Ids follow Zipf's law, as words do."""
    rng = np.random.default_rng(0)
    x = rng.permutation(rows)[(rows ** rng.random(ids)).astype(int) - 1]
    grad_output, embedding = rng.standard_normal((ids, width), np.float32), sdc.LookupTable(rows, width, index_base=0)
    peer = nn.Embedding.from_pretrained(torch.tensor(embedding.weight), freeze=False, sparse=True)
    optimizer, peer_optimizer = sdc.SGD(1e-3), torch.optim.SGD(peer.parameters(), 1e-3)

    def ours() -> list[Any]:
        embedding.zero_grad_parameters()
        y = embedding.forward(x)
        embedding.backward(x, grad_output)
        optimizer.step(embedding)
        return [y, embedding.weight]

    def eager() -> list[Any]:
        peer_optimizer.zero_grad()
        (y := peer(torch.from_numpy(x))).backward(torch.from_numpy(grad_output))
        peer_optimizer.step()
        return [y, peer.weight]

    return Sides({OURS: lambda: ours, EAGER: lambda: eager}, 4 * width * (2 * ids + 3 * len(np.unique(x))))


def cases() -> Iterator[Case]:
    for group, layers in (("pooling", POOLING), ("other layers", OTHERS)):
        for name, *sides, shapes in layers:
            yield from (layer_case(group, name, size, shape, *sides) for shape, size in shapes.items())
    for shape, size in (((256, 1000, 17), SMALL), ((4001, 50_000, 64), MEDIUM), ((65_536, 1_000_000, 128), LARGE)):
        name = f"LookupTable of {shape[1]:,}, with SGD"
        yield Case("other layers", name, size, shape[::2], functools.partial(lookup, *shape))
