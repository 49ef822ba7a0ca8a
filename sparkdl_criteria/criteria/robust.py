"""Regression criteria that grow only linearly with a large error."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparkdl_criteria.backend.compiler import interleave
from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of, scratch
from sparkdl_criteria.backend.simd.vector_math import HALF, ONE, ZERO, clip
from sparkdl_criteria.backend.simd.vectors import splat, store, width
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import Sequences
from sparkdl_criteria.core.tables import Activity, ActivityLike, leaves, map_arrays, shapes_of
from sparkdl_criteria.criteria.engine.advice import for_steps
from sparkdl_criteria.criteria.engine.base import BuiltInCriterion
from sparkdl_criteria.criteria.engine.batch import BatchInfo, is_padding
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.loops import BLOCK, Arrays, KernelLoss, ReductionLoop, buffered, loss_kernel
from sparkdl_criteria.criteria.engine.operands import one_array
from sparkdl_criteria.criteria.engine.pointwise import PointwiseCriterion, count_unpadded
from sparkdl_criteria.criteria.engine.time_steps import TimeSteps
from sparkdl_criteria.criteria.engine.totals import DIVISOR, Reduction
from sparkdl_criteria.criteria.engine.zero_padding import RealTarget

# A block, and room for the last vector to reach beyond it. Targets of one byte have 64 to a vector.
_PADDED_BLOCK = BLOCK + 64


class HuberCriterion(PointwiseCriterion):
    """The Huber loss: with d = x - y, d² / 2 where |d| < delta, else delta (|d| - delta / 2). Not in BigDL.

    Input and target have the same shape, and the loss is averaged over all elements. With a `delta` of 1 this is
    `SmoothL1Criterion`.

    Parameters
    ----------
    delta : float, default 1
        The size of error at which the loss turns from quadratic to linear.
    size_average : bool, default True
        Whether to divide the sum by the number of elements.

    Examples
    --------
    >>> sdc.HuberCriterion(2.0, size_average=False).forward_backward([1.0, 5.0], [0.0, 0.0])  # 0.5 + 2 * (5 - 1)
    (8.5, array([1., 2.]))
    """

    def __init__(self, delta: float = 1.0, size_average: bool = True) -> None:
        super().__init__(size_average)
        self.delta = checks.real_number(self._name, "delta", delta, "(0, inf)")

    @staticmethod
    def formula(x: float, y: float, delta: float) -> tuple[float, float]:
        grad = clip(x - y, -delta, delta)
        return grad * (x - y - HALF * grad), grad


@helper
def _repeat(values: np.ndarray, times: int, first: int, count: int, out: np.ndarray) -> None:
    """Write `np.repeat(values, times)[first : first + count]` to `out`, and up to a vector more."""
    if times == 1:
        rest = values[first:]
        for k in range(count):
            out[k] = rest[k]
        return
    index, at, end = first // times, 0, times - first % times
    while at < count:
        store(out, at, splat(values[np.uintp(index)], out))
        at += width(out)
        if at >= end:
            index, at, end = index + 1, end, end + times


@helper
def _pinball(error: float, level: float) -> tuple[float, float]:
    grad = ONE - level if error > ZERO else (-level if error < ZERO else error)
    return grad * error, grad


@loss_kernel
@buffered
@helper
def _quantiles(
    first: int, scales: np.ndarray, losses: np.ndarray, grads: Arrays, inputs: Arrays, target: np.ndarray,
    repeated_levels: np.ndarray, n_levels: int, masked: bool, padding: float,
) -> None:  # fmt: skip
    """Targets and levels are repeated to the input's layout, so that the loops vectorise for any number of levels."""
    x, grad, levels = inputs[0][first:], grads[0][first:], repeated_levels[first % n_levels :]
    y = scratch(_PADDED_BLOCK, target)
    _repeat(target, n_levels, first, len(losses), y)
    if len(grad):
        for k in range(len(losses)):
            loss, derivative = _pinball(x[k] - as_type_of(y[k], x), levels[k])
            skipped = masked and is_padding(y[k], padding)
            losses[k], grad[k] = ZERO if skipped else loss, ZERO if skipped else derivative * scales[k]
            interleave()
    else:
        for k in range(len(losses)):
            loss = _pinball(x[k] - as_type_of(y[k], x), levels[k])[0]
            losses[k] = ZERO if masked and is_padding(y[k], padding) else loss
            interleave()


class QuantileCriterion(BuiltInCriterion):
    """The pinball loss of quantile regression: q (y - x) where x < y, else (1 - q) (x - y). Not in BigDL.

    With Q levels q, the input is [..., Q] and the target [...]. With one level they may also have the same shape. The
    loss is averaged over targets and levels, and a mask drops a target at all levels. Where x equals y the derivative
    is 0.

    Parameters
    ----------
    quantiles : float or list of float, default 0.5
        The levels, each between 0 and 1, in the order of the input's last axis.
    size_average : bool, default True
        Whether to divide the sum by the number of elements of the input.

    Examples
    --------
    >>> sdc.QuantileCriterion([0.25, 0.75]).forward_backward([[1.0, 4.0]], [3.0])  # (0.25 * 2 + 0.25 * 1) / 2
    (0.375, array([[-0.125,  0.125]]))
    """

    def __init__(self, quantiles: float | Sequence[float] | np.ndarray = 0.5, size_average: bool = True) -> None:
        given: Any = quantiles.tolist() if isinstance(quantiles, np.ndarray) else quantiles
        self.quantiles: float | list[float]
        if not isinstance(given, list | tuple):
            self.quantiles = checks.real_number(self._name, "quantiles", given, "(0, 1)")
        elif given:
            self.quantiles = [
                checks.real_number(self._name, f"quantiles[{k}]", level, "(0, 1)") for k, level in enumerate(given)
            ]
        else:
            raise ValueError(f"{self._name}: quantiles is empty, expected at least one number in (0, 1)")
        self.size_average = checks.flag(self._name, "size_average", size_average)

    def _bind(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> BoundLoss:
        owner, levels = self._name, self.quantiles if isinstance(self.quantiles, list) else [self.quantiles]
        x = input = one_array(owner, "input", input, checks.floats, info.batched)
        y = target = one_array(owner, "target", target, checks.targets, info.batched)
        if isinstance(x, Sequences) or isinstance(y, Sequences):
            steps = TimeSteps(owner, x, y)
            x, y, info = steps.folded_input, steps.folded_target, info.for_steps(owner, steps.lengths)
        shape = x.shape if len(levels) == 1 else x.shape[:-1]
        has_levels = len(levels) == 1 or (x.shape[-1:] == (len(levels),) and x.ndim > info.batched)
        if not (has_levels and checks.same_squeezed_shape(shape, y.shape)) and (x.size or y.size):
            expected = f"the target's shape and a last axis of {len(levels)}, with a prediction for each of quantiles"
            raise checks.BadShapes(owner, shapes_of(input), shapes_of(target), expected, for_steps(x, y, False))

        samples = shape[0] if shape else min(y.size, 1)
        info, per_sample = info.for_samples(owner, samples), y.size // (samples or 1)
        (masked, padding), y = info.padding_for(y), y.ravel()
        loop = ReductionLoop(info, samples, per_sample)
        if masked and y.size:
            loop.count(count_unpadded, (y, padding))
        else:
            loop.count_all(per_sample)
        # The targets have been counted. The loss runs over the elements of the input.
        loop.per_sample *= len(levels)
        loop.sums[DIVISOR] *= len(levels)
        repeated_levels = np.array([levels], x.dtype).repeat(BLOCK // len(levels) + 2, axis=0).ravel()
        args = y, repeated_levels, len(levels), masked, padding
        return KernelLoss(input, loop, Reduction(bool(self.size_average)), _quantiles, args, 1)

    def _predicted(self, input: Activity) -> Activity:
        if not isinstance(levels := self.quantiles, list) or len(levels) == 1:
            return input
        if 0.5 not in levels:
            raise ValueError(f"{self._name}: quantiles is {levels}, but a metric reads the median; add the level 0.5")
        return map_arrays(lambda by_level: by_level[..., levels.index(0.5)], input)

    def _masks_elements(self) -> bool:
        return True

    def _real_targets(self, target: Activity) -> list[RealTarget]:
        return [RealTarget(leaves(target)[0], True)]
