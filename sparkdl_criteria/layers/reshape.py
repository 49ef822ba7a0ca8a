"""Giving each sample another shape."""

import math
from collections.abc import Iterable

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, describe_shape
from sparkdl_criteria.layers.base import ArraySpec, Layer


class Reshape(Layer):
    """Gives each sample another shape, keeping the order of its elements: [batch, ...] to [batch, *size].

    Parameters
    ----------
    size : list of int
        The new shape of one sample.
    batch_mode : bool, optional
        Whether axis 0 counts samples. By default it does, unless the whole input has as many elements as `size` and
        its first axis is longer than 1. On Spark and inside `TimeDistributed` it always does.

    Examples
    --------
    >>> sdc.Reshape([2, 3]).forward(np.ones((4, 6))).shape
    (4, 2, 3)
    """

    _keeps_steps = False

    def __init__(self, size: Iterable[int], batch_mode: bool | None = None) -> None:
        if not isinstance(size, Iterable):
            raise TypeError(f"{self._name}: size is {size!r}, expected a list of lengths, such as [{size!r}]")
        self.size = [checks.whole_number(self._name, f"size[{k}]", length) for k, length in enumerate(size)]
        self.batch_mode = None if batch_mode is None else checks.flag(self._name, "batch_mode", batch_mode)

    def _infer_output(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(1 + len(self.size), spec.dtype)

    def _forward(self, x: Batch, context: Context) -> tuple[np.ndarray, None]:
        count = math.prod(self.size)
        if isinstance(x, Sequences):
            expected = f"samples of {count} numbers each; to reshape each step, put the layer in a TimeDistributed"
            raise checks.BadShape(self._name, describe_shape(x), expected)
        if context.batched and self.batch_mode is False:
            raise ValueError(f"{self._name}: batch_mode is False, but here the input is always a batch; leave it out")
        batched = self.batch_mode
        if batched is None:
            batched = context.batched or x.size != count or x.shape[:1] == (1,)
        batch_shape = x.shape[:1] if batched else ()
        if math.prod(x.shape[len(batch_shape) :]) != count:
            raise checks.BadShape(self._name, x.shape, f"{count} numbers{' per sample' * batched} for size {self.size}")
        return x.reshape((*batch_shape, *self.size)), None

    def _backward(self, x: np.ndarray, saved: None, grad_output: np.ndarray, needs_input_grad: bool) -> np.ndarray:
        return grad_output.reshape(x.shape)
