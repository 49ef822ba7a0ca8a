"""Activations. A pointwise one is just its formula. Derivatives are recomputed from the input, so nothing is saved."""

import inspect
from collections.abc import Callable
from typing import ClassVar, cast

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.compiler import interleave
from sparkdl_criteria.backend.jit import helper, named_after
from sparkdl_criteria.backend.simd.intrinsics import accumulate, as_type_of, scratch
from sparkdl_criteria.backend.simd.rows import row_exp_sum, row_max
from sparkdl_criteria.backend.simd.streaming import BUFFER_STEP, finish_streams, is_large, stream
from sparkdl_criteria.backend.simd.vector_math import (
    ONE,
    TWO,
    ZERO,
    exp,
    exp_nonpositive,
    expm1,
    log,
    log1p_of_fraction,
    normal_tail,
    sigmoid,
    tanh,
)
from sparkdl_criteria.backend.thread_pool import ParallelKernel, parallel_kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, describe_shape, like, values_of
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.batches import float_values, has_features

_Floats = tuple[float, ...]
# Beyond this, the normal distribution has no mass in either float type.
_NORMAL_LIMIT = cast(float, np.float32(40))


class _Activation(Layer):
    """Runs `_kernel(x, grad_output, out, settings)` on chunks of axis 0. An empty `grad_output` asks for the output."""

    _kernel: ClassVar[ParallelKernel]
    #: The attributes that the kernel gets as its settings, in the type of `x`.
    _setting_names: ClassVar[tuple[str, ...]] = ()

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, None]:
        values = float_values(x)
        return like(x, self._run(values, self._flatten(values)[:0])), None

    def _backward(self, x: Batch, saved: None, grad_output: Batch, needs_input_grad: bool) -> Batch | None:
        if not needs_input_grad:
            return None
        grad = values_of(grad_output)
        return like(x, self._run(values_of(x).astype(grad.dtype, copy=False), self._flatten(grad)))

    def _run(self, values: np.ndarray, grad_output: np.ndarray) -> np.ndarray:
        result = np.empty(values.shape, values.dtype)
        x, out = self._flatten(values), self._flatten(result)
        if x.size:
            chunks = parallel.chunk_count(len(x), x.size // len(x))
            settings = tuple([x.dtype.type(getattr(self, name)) for name in self._setting_names])
            parallel.parallel_for(type(self)._kernel, len(x), chunks, x, grad_output, out, settings)
        return result

    def _flatten(self, array: np.ndarray) -> np.ndarray:
        """A view in the shape that the kernel takes."""
        return array.reshape(-1)


def _pointwise_kernel(formula: Callable[..., tuple[float, float]]) -> ParallelKernel:
    @parallel_kernel
    @named_after(formula)
    def apply(
        _: int,
        start: int,
        stop: int,
        inputs: np.ndarray,
        grad_output: np.ndarray,
        result: np.ndarray,
        settings: _Floats,
    ) -> None:
        buffer, buffered = scratch(BUFFER_STEP, result), is_large(result)
        for at in range(start, stop, BUFFER_STEP):
            x, grad = inputs[at : min(at + BUFFER_STEP, stop)], grad_output[at:]
            out = buffer if buffered else result[at:]
            if len(grad):
                for k in range(len(x)):
                    derivative = formula(x[k], *settings)[1]
                    out[k] = ZERO if (derivative == ZERO) | (grad[k] == ZERO) else derivative * grad[k]
                    interleave()
            else:
                for k in range(len(x)):
                    out[k] = formula(x[k], *settings)[0]
                    interleave()
            if buffered:
                stream(buffer, result[at : at + len(x)], (x, grad if len(grad) else x), BUFFER_STEP)
        finish_streams()

    return apply


class _Pointwise(_Activation):
    """A subclass defines the static method `_formula(x, ...)`, which returns the value and the derivative.

    Its further arguments are the attributes of the same names.
    """

    _formula: ClassVar[Callable[..., tuple[float, float]]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_formula" in vars(cls):
            cls._kernel = _pointwise_kernel(helper(cls._formula))
            cls._setting_names = tuple(inspect.signature(cls._formula).parameters)[1:]


class ReLU(_Pointwise):
    """max(x, 0) of each element, with derivative 0 at 0. NaN stays NaN.

    Parameters
    ----------
    ip : bool
        BigDL's "in place", accepted for its sake. The input is never written to.

    Examples
    --------
    >>> sdc.ReLU().forward([-1.0, 2.0])
    array([0., 2.])
    """

    def __init__(self, ip: bool = False) -> None:
        self.ip = checks.flag(self._name, "ip", ip)

    @staticmethod
    def _formula(x: float) -> tuple[float, float]:
        return (ZERO if x <= ZERO else x), (ZERO if x <= ZERO else ONE)


class Tanh(_Pointwise):
    """The hyperbolic tangent of each element.

    Examples
    --------
    >>> sdc.Tanh().forward([0.0, 1.0]).round(4)
    array([0.    , 0.7616])
    """

    @staticmethod
    def _formula(x: float) -> tuple[float, float]:
        small = exp_nonpositive(-TWO * abs(x))  # 1 - tanh² would cancel to 0 long before the derivative does.
        return tanh(x), TWO * TWO * small / ((ONE + small) * (ONE + small))


class Sigmoid(_Pointwise):
    """1 / (1 + exp(-x)) of each element.

    Examples
    --------
    >>> sdc.Sigmoid().forward([0.0, 1.0]).round(4)
    array([0.5   , 0.7311])
    """

    @staticmethod
    def _formula(x: float) -> tuple[float, float]:
        small = exp_nonpositive(-abs(x))
        return sigmoid(x), small / ((ONE + small) * (ONE + small))


class LeakyReLU(_Pointwise):
    """x above 0, and negval * x elsewhere, of each element. The derivative at 0 is `negval`.

    Parameters
    ----------
    negval : float
        The slope below 0.
    inplace : bool
        Accepted for BigDL's sake. The input is never written to.

    Examples
    --------
    >>> sdc.LeakyReLU(0.25).forward([-1.0, 2.0]).tolist()
    [-0.25, 2.0]
    """

    def __init__(self, negval: float = 0.01, inplace: bool = False) -> None:
        self.negval = checks.real_number(self._name, "negval", negval)
        self.inplace = checks.flag(self._name, "inplace", inplace)

    @staticmethod
    def _formula(x: float, negval: float) -> tuple[float, float]:
        slope = ONE if x > ZERO else negval
        return slope * x, slope


class ELU(_Pointwise):
    """x above 0, and alpha * (exp(x) - 1) elsewhere, of each element. The derivative at 0 is `alpha`.

    Parameters
    ----------
    alpha : float
        The output tends to -alpha as x falls.
    inplace : bool
        Accepted for BigDL's sake. The input is never written to.

    Examples
    --------
    >>> sdc.ELU().forward([-1.0, 2.0]).round(4).tolist()
    [-0.6321, 2.0]
    """

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = checks.real_number(self._name, "alpha", alpha)
        self.inplace = checks.flag(self._name, "inplace", inplace)

    @staticmethod
    def _formula(x: float, alpha: float) -> tuple[float, float]:
        value, derivative = alpha * expm1(x), alpha * exp_nonpositive(-abs(x))
        return (x if x > ZERO else value), (ONE if x > ZERO else derivative)


class GELU(_Pointwise):
    """x * Φ(x) of each element, where Φ is the standard normal distribution function, not its tanh approximation.

    Examples
    --------
    >>> sdc.GELU().forward([-1.0, 2.0]).round(4).tolist()
    [-0.1587, 1.9545]
    """

    @staticmethod
    def _formula(x: float) -> tuple[float, float]:
        size = _NORMAL_LIMIT if abs(x) > _NORMAL_LIMIT else abs(x)
        tail, density = normal_tail(size)
        slope = tail - size * density
        return (ZERO if x < ZERO else x) - size * tail, (ONE - slope if x > ZERO else slope)


class SoftPlus(_Pointwise):
    """log(1 + exp(beta * x)) / beta of each element, without overflow. It makes a scale or a rate positive.

    Parameters
    ----------
    beta : float
        Above 0. The larger it is, the closer the function is to `ReLU`.

    Examples
    --------
    >>> sdc.SoftPlus().forward([0.0, 1000.0]).round(4).tolist()
    [0.6931, 1000.0]
    """

    def __init__(self, beta: float = 1.0) -> None:
        self.beta = checks.real_number(self._name, "beta", beta, "(0, inf)")

    @staticmethod
    def _formula(x: float, beta: float) -> tuple[float, float]:
        excess = log1p_of_fraction(exp_nonpositive(-abs(beta * x))) * (ONE / beta)
        return (ZERO if x <= ZERO else x) + excess, sigmoid(beta * x)


class Exp(_Pointwise):
    """e to the power of each element.

    Examples
    --------
    >>> sdc.Exp().forward([0.0, 1.0]).round(4).tolist()
    [1.0, 2.7183]
    """

    @staticmethod
    def _formula(x: float) -> tuple[float, float]:
        return exp(x), exp(x)


class Log(_Pointwise):
    """The natural logarithm of each element: -inf at 0, and NaN below it.

    Examples
    --------
    >>> sdc.Log().forward([1.0, 2.0]).round(4).tolist()
    [0.0, 0.6931]
    """

    @staticmethod
    def _formula(x: float) -> tuple[float, float]:
        return log(x), ONE / x


@parallel_kernel
def _log_softmax(
    _: int, start: int, stop: int, x: np.ndarray, grad_output: np.ndarray, out: np.ndarray, settings: _Floats
) -> None:
    size = x.shape[1]
    for k in range(start, stop):
        row, result = x[k], out[k]
        maximum = row_max(row, 0, size)
        # In the backward pass this also leaves the exponentials in `result`.
        total = row_exp_sum(row, 0, size, maximum, result[: size if len(grad_output) else 0], 0, result, size)
        if len(grad_output):
            grad, grad_sum = grad_output[k], 0.0
            for c in range(size):
                grad_sum = accumulate(grad_sum, grad[c])
            factor = as_type_of(grad_sum / total, row)
            for c in range(size):
                result[c] = grad[c] - (ZERO if grad_sum == 0 else factor * result[c])
        else:
            shift = as_type_of(log(total), row)
            for c in range(size):
                result[c] = (row[c] - maximum) - shift


class LogSoftMax(_Activation):
    """x - log(sum(exp(x))) along the last axis of [..., classes].

    Examples
    --------
    >>> np.exp(sdc.LogSoftMax().forward([[0.0, np.log(3)]]))
    array([[0.25, 0.75]])
    """

    _kernel = _log_softmax

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, None]:
        if not has_features(x, context) or values_of(x).shape[-1] == 0:
            raise checks.BadShape(self._name, describe_shape(x), "a last axis of classes")
        return super()._forward(x, context)

    def _flatten(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, array.shape[-1])
