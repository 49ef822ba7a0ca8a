"""Activations. A pointwise one is its formula; derivatives are recomputed from the input, so nothing is kept."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.compiler import interleave
from sparkdl_criteria.backend.jit import helper, named_after
from sparkdl_criteria.backend.simd.intrinsics import accumulate, as_type_of, scratch
from sparkdl_criteria.backend.simd.rows import row_exp_sum, row_max
from sparkdl_criteria.backend.simd.streaming import BUFFER_STEP, finish_streams, is_large, stream
from sparkdl_criteria.backend.simd.vector_math import ONE, TWO, ZERO, exp_nonpositive, log, sigmoid, tanh
from sparkdl_criteria.backend.thread_pool import ParallelKernel, parallel_kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, describe_shape, like, values_of
from sparkdl_criteria.layers.base import Layer, float_values, has_features


def _elementwise(formula: Callable[..., Any]) -> ParallelKernel:
    @parallel_kernel
    @named_after(formula)
    def apply(_: int, start: int, stop: int, inputs: np.ndarray, gradients: np.ndarray, result: np.ndarray) -> None:
        stage, stages = scratch(BUFFER_STEP, result), is_large(result)
        for at in range(start, stop, BUFFER_STEP):
            x, gradient = inputs[at : min(at + BUFFER_STEP, stop)], gradients[at:]
            out = stage if stages else result[at:]
            if len(gradient):
                for k in range(len(x)):
                    slope = formula(x[k])[1]
                    out[k] = ZERO if (slope == ZERO) | (gradient[k] == ZERO) else slope * gradient[k]
                    interleave()
            else:
                for k in range(len(x)):
                    out[k] = formula(x[k])[0]
                    interleave()
            if stages:
                stream(stage, result[at : at + len(x)], (x, gradient if len(gradient) else x), BUFFER_STEP)
        finish_streams()

    return apply


class _Activation(Layer):
    """Runs `_kernel` on pieces of axis 0 of (x, gradient, out). An empty gradient asks for the forward pass."""

    _kernel: ClassVar[ParallelKernel]

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Any]:
        values = float_values(x)
        return like(x, self._run(values, self._view(values)[:0])), None

    def _backward(self, x: Batch, saved: Any, gradient: Batch, wanted: bool) -> Batch | None:
        slopes = values_of(gradient)
        return like(x, self._run(values_of(x).astype(slopes.dtype, copy=False), self._view(slopes))) if wanted else None

    def _run(self, values: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        result = np.empty(values.shape, values.dtype)
        x, out = self._view(values), self._view(result)
        if x.size:
            parallel.parallel_for(
                type(self)._kernel, len(x), parallel.chunk_count(len(x), x.size // len(x)), x, slopes, out
            )
        return result

    def _view(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(-1)


class _Pointwise(_Activation):
    """A subclass gives `_formula(x)`, a static method that returns the value and the derivative."""

    def __init_subclass__(cls) -> None:
        if "_formula" in vars(cls):
            cls._kernel = _elementwise(helper(cls._formula))  # type: ignore[attr-defined]


class ReLU(_Pointwise):
    """max(x, 0), with derivative 0 at 0. NaN stays NaN. BigDL's `ip` is accepted, but the input is never written to."""

    def __init__(self, ip: bool = False) -> None:
        self.ip = checks.flag(self._name, "ip", ip)

    @staticmethod
    def _formula(x: Any) -> tuple[Any, Any]:
        return (ZERO if x <= ZERO else x), (ZERO if x <= ZERO else ONE)


class Tanh(_Pointwise):
    """The hyperbolic tangent."""

    @staticmethod
    def _formula(x: Any) -> tuple[Any, Any]:
        small = exp_nonpositive(-TWO * abs(x))  # 1 - tanh² would cancel to 0 long before the derivative does.
        return tanh(x), TWO * TWO * small / ((ONE + small) * (ONE + small))


class Sigmoid(_Pointwise):
    """1 / (1 + exp(-x))."""

    @staticmethod
    def _formula(x: Any) -> tuple[Any, Any]:
        small = exp_nonpositive(-abs(x))
        return sigmoid(x), small / ((ONE + small) * (ONE + small))


@parallel_kernel
def _log_softmax(_: int, start: int, stop: int, x: np.ndarray, gradient: np.ndarray, out: np.ndarray) -> None:
    size = x.shape[1]
    for k in range(start, stop):
        row, result = x[k], out[k]
        peak = row_max(row, 0, size)
        total = row_exp_sum(row, 0, size, peak, result[: size if len(gradient) else 0], 0, result, size)
        if len(gradient):
            slopes, slope_sum = gradient[k], 0.0
            for c in range(size):
                slope_sum = accumulate(slope_sum, slopes[c])
            factor = as_type_of(slope_sum / total, row)
            for c in range(size):
                result[c] = slopes[c] - (ZERO if slope_sum == 0 else factor * result[c])
        else:
            shift = as_type_of(log(total), row)
            for c in range(size):
                result[c] = (row[c] - peak) - shift


class LogSoftMax(_Activation):
    """x - log(sum(exp(x))) along the last axis."""

    _kernel = _log_softmax

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Any]:
        if not has_features(x, context) or values_of(x).shape[-1] == 0:
            raise checks.BadShape(self._name, describe_shape(x), "a last axis of classes")
        return super()._forward(x, context)

    def _view(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, array.shape[-1])
