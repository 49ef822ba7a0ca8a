"""Dropout.

The mask is a function of one random key for each sample. So only the keys are saved for the backward pass, and a
sample gets the same mask whichever worker it is on.
"""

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
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.batches import float_values

_random_bits = helper(hashing.draw)


@parallel_kernel
def _dropout(
    _: int,
    start: int,
    stop: int,
    x: np.ndarray,
    offsets: np.ndarray,
    keys: np.ndarray,
    rate: float,
    factor: float,
    out: np.ndarray,
) -> None:
    """Mask the samples in `range(start, stop)`. Sample k is `x[offsets[k] : offsets[k + 1]]`."""
    threshold, scale = np.uint64(rate * 2.0**64), as_type_of(factor, x)
    for k in range(start, stop):
        sample, result, key = x[offsets[k] : offsets[k + 1]], out[offsets[k] :], keys[k]
        for c in range(len(sample)):
            result[c] = sample[c] * (ZERO if _random_bits(key, np.uint64(c)) < threshold else scale)


class Dropout(Layer):
    """In training, sets each element to 0 with probability `init_p`. The input may have any shape.

    Parameters
    ----------
    init_p : float
        The probability, in [0, 1).
    inplace : bool
        Accepted for BigDL's sake. The input is never written to.
    scale : bool
        If true, training divides the other elements by 1 - `init_p`. If false, evaluation multiplies by that instead.

    Examples
    --------
    >>> layer = sdc.Dropout(0.5)
    >>> np.unique(layer.forward(np.ones((10, 100))))
    array([0., 2.])
    >>> layer.evaluate().forward(np.ones(3))
    array([1., 1., 1.])
    """

    _random = True

    def __init__(self, init_p: float = 0.5, inplace: bool = False, scale: bool = True) -> None:
        # Each argument is kept under its name, which is all that `repr`, `save` and `load` need.
        self.init_p = checks.real_number(self._name, "init_p", init_p, "[0, 1)")
        self.inplace = checks.flag(self._name, "inplace", inplace)
        self.scale = checks.flag(self._name, "scale", scale)

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, np.ndarray | None]:
        keys = _sample_keys(x, context) if self._training else None
        return self._apply(x, keys), keys

    def _backward(self, x: Batch, saved: np.ndarray | None, grad_output: Batch, needs_input_grad: bool) -> Batch | None:
        # The same keys give the same mask.
        return self._apply(grad_output, saved) if needs_input_grad else None

    def _apply(self, batch: Batch, keys: np.ndarray | None) -> Batch:
        """Multiply by the mask of `keys`, or without keys by the factor of evaluation."""
        values = float_values(batch)
        if keys is None or not values.size:
            return like(batch, values if self.scale else np.asarray(values * (1 - self.init_p)))
        samples, out = len(keys), np.empty_like(values)
        factor = 1 / (1 - self.init_p) if self.scale else 1.0
        args = values.reshape(-1), _sample_offsets(batch, samples), keys, self.init_p, factor, out.reshape(-1)
        parallel.parallel_for(_dropout, samples, parallel.chunk_count(samples, values.size // samples), *args)
        return like(batch, out)


def _sample_keys(x: Batch, context: Context) -> np.ndarray:
    """The keys that `fit` gave the samples, or in a direct call new ones. A vector counts as one sample."""
    if context.keys is not None:
        return context.keys
    samples = len(x) if isinstance(x, Sequences) or x.ndim > 1 else 1
    return random_source().integers(1 << 64, size=samples, dtype=np.uint64)


def _sample_offsets(batch: Batch, samples: int) -> np.ndarray:
    """Where each sample starts in the flattened values, and where the last one ends."""
    if isinstance(batch, Sequences):
        return batch._offsets * values_of(batch)[0].size
    return np.arange(samples + 1) * (batch.size // samples)
