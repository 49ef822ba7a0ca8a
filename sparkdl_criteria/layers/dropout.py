"""Dropout whose mask is a function of keys, so that it is never stored and does not depend on the worker count."""

from typing import Any

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of
from sparkdl_criteria.backend.simd.vector_math import ZERO
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core import checks, hashing
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.parameter import random_source
from sparkdl_criteria.core.sequences import Batch, Sequences, like, values_of
from sparkdl_criteria.layers.base import Layer, float_values

_draw = helper(hashing.draw)


@parallel_kernel
def _drop(_: int, start: int, stop: int, x: Any, offsets: Any, keys: Any, rate: float, factor: float, out: Any) -> None:
    threshold, kept = np.uint64(rate * 2.0**64), as_type_of(factor, x)
    for k in range(start, stop):
        sample, result, key = x[offsets[k] : offsets[k + 1]], out[offsets[k] :], keys[k]
        for c in range(len(sample)):
            result[c] = sample[c] * (ZERO if _draw(key, np.uint64(c)) < threshold else kept)


class Dropout(Layer):
    """In training, sets each number to 0 with probability `init_p`.

    With `scale` the rest is divided by 1 - `init_p`; without it, the output is multiplied by that outside training.
    BigDL's `inplace` is accepted, but the input is never written to.
    """

    _random = True

    def __init__(self, init_p: float = 0.5, inplace: bool = False, scale: bool = True) -> None:
        self.init_p = checks.real_number(self._name, "init_p", init_p, "[0, 1)")
        self.inplace = checks.flag(self._name, "inplace", inplace)
        self.scale = checks.flag(self._name, "scale", scale)

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Any]:
        keys = context.keys if self._training else None
        if self._training and keys is None:
            samples = len(x) if isinstance(x, Sequences) or x.ndim > 1 else 1
            keys = random_source().integers(1 << 64, size=samples, dtype=np.uint64)
        return self._apply(x, keys), keys

    def _backward(self, x: Batch, saved: Any, gradient: Batch, wanted: bool) -> Batch | None:
        return self._apply(gradient, saved) if wanted else None

    def _apply(self, batch: Batch, keys: np.ndarray | None) -> Batch:
        values = float_values(batch)
        if keys is None or not values.size:
            return like(batch, values if self.scale else np.asarray(values * (1 - self.init_p)))
        if isinstance(batch, Sequences):
            offsets = batch._offsets * values_of(batch)[0].size
        else:
            offsets = np.arange(len(keys) + 1) * (values.size // len(keys))
        result, factor = np.empty_like(values), 1 / (1 - self.init_p) if self.scale else 1.0
        x, out = values.reshape(-1), result.reshape(-1)
        pieces = parallel.chunk_count(len(keys), x.size // len(keys))
        parallel.parallel_for(_drop, len(keys), pieces, x, offsets, keys, self.init_p, factor, out)
        return like(batch, result)
