"""The reduction loops that all compiled criteria share, so that each supplies only its formula.

A batch is a flat range of items (labels, elements or rows), `per_sample` of them to a sample. A criterion computes one
block of items at a time, in buffers that stay in the first-level cache. The loops here cut the blocks, apply sample
weights, and add each item's result to its segment. `KernelLoss` runs them.
"""

import math
from collections.abc import Callable

import numpy as np

from sparkdl_criteria.backend.jit import CompileError, helper, kernel, named_after
from sparkdl_criteria.backend.parallel import PYTHON_GRAIN, chunk_count, parallel_for
from sparkdl_criteria.backend.simd.intrinsics import accumulate, scratch
from sparkdl_criteria.backend.simd.streaming import (
    BUFFER_SIZE,
    BUFFER_STEP,
    buffer_views,
    finish_streams,
    is_large,
    stream,
)
from sparkdl_criteria.backend.thread_pool import ParallelKernel, parallel_kernel
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.core.tables import Activity, copy_or_add, leaves
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss, GradScales
from sparkdl_criteria.criteria.engine.totals import COUNT, DIVISOR, SUM, Reduction, Totals

#: The number of items in a block.
BLOCK = 512
#: Flat arrays, one for each member of an input or a target.
Arrays = tuple[np.ndarray, ...]
#: The further arguments of a block function: numbers, arrays, None, and tuples of them.
KernelArgs = tuple[object, ...]

# What counting an item costs, in elements read.
_COUNT_COST = 2
# Each chunk has its own sums, which must stay small beside the elements that the chunk reads.
_GRAIN_PER_SUM = 16
# How the rows of a `buffered` block reach the gradient. Only a large gradient is streamed.
_WRITE, _STREAM, _ADD = range(3)
_NO_SCALES = np.empty(0)
_NO_GRAD = {np.dtype(dtype): np.empty(0, dtype) for dtype in (np.float32, np.float64)}


@helper
def clear(vector: np.ndarray) -> None:
    """Fill with zeros."""
    for k in range(len(vector)):
        vector[k] = 0


@helper
def _gather_scales(
    grad_scales: np.ndarray, first: int, per_sample: int, segments: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    """Give each item of a block the gradient scale of its segment, times the weight of its sample."""
    sample, done = first // per_sample, 0
    at, left = sample % len(segments), per_sample - first % per_sample
    if per_sample == 1:
        factors = weights[first:]
        for k in range(len(out)):
            out[k] = grad_scales[np.uintp(segments[np.uintp(at)])] * (factors[k] if len(weights) else 1.0)
            at = at + 1 if at + 1 < len(segments) else 0
        return
    while done < len(out):
        scale = grad_scales[segments[at]] * (weights[sample] if len(weights) else 1.0)
        part = out[done : done + left]
        for k in range(len(part)):
            part[k] = scale
        sample, done, left = sample + 1, done + left, per_sample
        at = at + 1 if at + 1 < len(segments) else 0


@helper
def _segment_sum(
    values: np.ndarray, first: int, per_sample: int, segments: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    """Add the values of a block to their segments, each times the weight of its sample."""
    if len(segments) == 1 and len(weights) == 0:
        per_sample, first = BLOCK, 0
    sample, done = first // per_sample, 0
    at, left = sample % len(segments), per_sample - first % per_sample
    if per_sample == 1:
        factors = weights[first:]
        for k in range(len(values)):
            weight = factors[k] if len(weights) else 1.0
            if weight != 0:
                out[np.uintp(segments[np.uintp(at)])] += weight * values[k]
            at = at + 1 if at + 1 < len(segments) else 0
        return
    while done < len(values):
        total, part = 0.0, values[done : done + left]
        for k in range(len(part)):
            total = accumulate(total, part[k])
        weight = weights[sample] if len(weights) else 1.0
        if weight != 0:
            out[segments[at]] += weight * total
        sample, done, left = sample + 1, done + left, per_sample
        at = at + 1 if at + 1 < len(segments) else 0


def count_kernel(block: Callable[..., int]) -> ParallelKernel:
    """The loop around `block(first, divisors, counts, *args)`, which writes what each item adds to either.

    The block also checks the targets, and returns the index of the first bad one or else -1.
    """

    @parallel_kernel
    @named_after(block)
    def count(
        chunk: int, start: int, stop: int, chunk_sums: np.ndarray, per_sample: int, segments: np.ndarray,
        weights: np.ndarray, args: KernelArgs,
    ) -> int:  # fmt: skip
        divisors, counts, sums = scratch(BLOCK, 0.0), scratch(BLOCK, 0.0), chunk_sums[chunk]
        for first in range(start, stop, BLOCK):
            size = min(BLOCK, stop - first)
            bad = block(first, divisors[:size], counts[:size], *args)
            if bad >= 0:
                return bad + 1
            for row in (DIVISOR, COUNT):
                values = divisors if row == DIVISOR else counts
                _segment_sum(values[:size], first, per_sample, segments, weights, sums[row])
        return 0

    return count


def loss_kernel(block: Callable[..., None]) -> ParallelKernel:
    """The loop around `block(first, scales, losses, grads, inputs, *args)`.

    The block writes the loss of each item from `first` on and, unless `grads` are empty, its derivative times its
    scale. `grads` and `inputs` are `Arrays` of the whole batch. `scales` and `losses` have the dtype of the input.
    """

    @parallel_kernel
    @named_after(block)
    def total(
        chunk: int, start: int, stop: int, chunk_sums: np.ndarray, per_sample: int, segments: np.ndarray,
        weights: np.ndarray, grad_scales: np.ndarray, args: tuple[Arrays, ...],
    ) -> None:  # fmt: skip
        scales, losses = scratch(BLOCK, args[1][0]), scratch(BLOCK, args[1][0])
        uniform = len(segments) == 1 and len(weights) == 0
        for first in range(start, stop, BLOCK):
            size = min(BLOCK, stop - first)
            if len(grad_scales) and not (uniform and first > start):
                _gather_scales(grad_scales, first, stop if uniform else per_sample, segments, weights, scales[:size])
            block(first, scales[:size], losses[:size], *args)
            _segment_sum(losses[:size], first, per_sample, segments, weights, chunk_sums[chunk, SUM])
        finish_streams()

    return total


def buffered(block: Callable[..., None]) -> Callable[..., None]:
    """Wrap a block of `loss_kernel` whose items are whole rows of the gradient. Its `KernelLoss` needs a `row_size`.

    The rows can then be computed in a small buffer, and from there be streamed to a large gradient or added to one.
    """

    @helper
    @named_after(block)
    def through_buffer(
        first: int, scales: np.ndarray, losses: np.ndarray, grads: Arrays, inputs: Arrays, mode: int, size: int,
        targets: Arrays, args: KernelArgs,
    ) -> None:  # fmt: skip
        buffer = scratch(BUFFER_SIZE, losses)
        if size * len(grads) > BUFFER_SIZE or (mode == _STREAM and not is_large(grads[0])):
            mode = _WRITE
        step = BLOCK if mode == _WRITE else max(BUFFER_STEP // size, 1)
        for done in range(0, len(losses), step):
            step_losses = losses[done : done + step]
            at, count = (first + done) * size, len(step_losses) * size
            outs = grads if mode == _WRITE else buffer_views(grads, buffer, at, count)
            block(first + done, scales[done:], step_losses, outs, inputs, *args)
            for k in range(0 if mode == _WRITE else len(grads)):
                rows, grad = buffer[k * count :], grads[k][at : at + count]
                if mode == _STREAM:
                    stream(rows, grad, inputs + targets, at + count)
                for c in range(count if mode == _ADD else 0):
                    grad[c] += rows[c]

    return through_buffer


@kernel
def _add_chunks(chunk_sums: np.ndarray, sums: np.ndarray) -> None:
    """`sums += chunk_sums.sum(axis=0)`, without NumPy's overhead and its warnings about infinity."""
    for row in range(3):
        for segment in range(sums.shape[1]):
            total = 0.0
            for chunk in range(len(chunk_sums)):
                total += chunk_sums[chunk, row, segment]
            sums[row, segment] += total


class ReductionLoop:
    """The items of one batch, and the `sums` of its segments, to which kernels add."""

    def __init__(self, info: BatchInfo, samples: int, per_sample: int) -> None:
        self.info, self.samples, self.per_sample = info, samples, per_sample
        self.sums = np.zeros((3, info.n_segments))

    def count(self, body: ParallelKernel, args: KernelArgs) -> int:
        """Fill divisors and counts with a `count_kernel`. Returns the index of the first bad target, or -1."""
        return self.run(body, _COUNT_COST, args) - 1

    def count_all(self, times: int) -> None:
        """Fill divisors and counts for a batch without a mask, in which every sample counts so many `times`."""
        info, sums = self.info, self.sums
        if info.n_segments == 1 and not len(info.weights):
            sums[DIVISOR, 0] = sums[COUNT, 0] = self.samples * times
        else:
            sums[DIVISOR:] = info.segment_weights(self.samples) * times

    def run(self, body: ParallelKernel, cost: int, *args: object) -> int:
        """Run a kernel over all items, which each read about `cost` elements. Returns its error code, or 0."""
        info, sums, size = self.info, self.sums, self.samples * self.per_sample
        chunks = chunk_count(size, cost, _GRAIN_PER_SUM * sums.size)
        chunk_sums = sums[None] if chunks == 1 else np.zeros((chunks, 3, info.n_segments))
        code = parallel_for(body, size, chunks, chunk_sums, self.per_sample, info.segments, info.weights, *args)
        if chunks > 1:
            _add_chunks(chunk_sums, sums)
        return code


class KernelLoss(BoundLoss):
    """A batch that one `loss_kernel` computes. `loop` has counted its divisors.

    A `buffered` block needs `row_size`, the numbers of each input that belong to one item. Targets of the input's
    shape can be given as `prefetched`.
    """

    #: Called if a sum is NaN. It raises if bad input is the cause.
    on_nan: Callable[[], None] | None = None
    #: Called after each run.
    on_done: Callable[[], None] | None = None
    #: For a kernel that holds a user's formula: the name of the user's class.
    formula_owner: str | None = None

    def __init__(
        self, input: Activity, loop: ReductionLoop, reduction: Reduction, body: ParallelKernel, args: KernelArgs,
        row_size: int | None = None, prefetched: Arrays = (),
    ) -> None:  # fmt: skip
        self.input, self.totals = input, Totals._of([reduction], [loop.sums])
        self._loop, self._kernel, self._args = loop, body, args
        self._row_size, self._prefetched = row_size, prefetched

    def run(
        self, grad_scales: GradScales | None = None, grad_input: "Activity | None" = None, accumulate: bool = False
    ) -> None:
        loop, row_size, inputs = self._loop, self._row_size, _flat(self.input)
        if not (elements := inputs[0].size):
            return
        if grad_scales is None:
            scales, grads, mode, needs_fixup = _NO_SCALES, (_NO_GRAD[inputs[0].dtype],) * len(inputs), _STREAM, False
        else:
            scales, grads = grad_scales[0], _flat(grad_input)
            cannot_add = accumulate and (row_size is None or row_size * len(inputs) > BUFFER_SIZE)
            needs_fixup = cannot_add or len(loop.info.weights) > 0
            mode = _WRITE if needs_fixup else _ADD if accumulate else _STREAM
        if row_size is None:
            args = (grads, inputs, *self._args)
        else:
            args = (grads, inputs, mode, row_size, self._prefetched, self._args)
        try:
            if needs_fixup:
                self._run_with_fixup(scales, grads, args, accumulate)
            else:
                loop.run(self._kernel, elements // (loop.samples * loop.per_sample), scales, args)
        except CompileError as error:
            if self.formula_owner is None:
                raise
            raise TypeError(
                f"{self.formula_owner}: numba cannot compile formula; it must use plain arithmetic and the math "
                "module, and return the pair (loss, derivative)"
            ) from error
        if self.on_nan and any(map(math.isnan, loop.sums.tolist()[SUM])):
            self.on_nan()
        if self.on_done:
            self.on_done()

    def _run_with_fixup(self, scales: np.ndarray, grads: Arrays, args: KernelArgs, accumulate: bool) -> None:
        """Run on chunks of whole samples, and finish each chunk's gradient in NumPy while it is in cache."""
        loop, info, per_sample = self._loop, self._loop.info, self._loop.per_sample
        cost = grads[0].size // loop.samples
        chunks = chunk_count(loop.samples, cost, max(PYTHON_GRAIN, _GRAIN_PER_SUM * loop.sums.size))
        chunk_sums = np.zeros((chunks, *loop.sums.shape))

        def run_chunk(chunk: int, start: int, stop: int) -> None:
            parts = [grad.reshape(loop.samples, -1)[start:stop] for grad in grads]
            before = [part.copy() for part in parts] if accumulate else []
            shared = chunk_sums[chunk:], per_sample, info.segments, info.weights
            self._kernel.serial(start * per_sample, stop * per_sample, *shared, scales, args)
            for part in parts if len(info.weights) else ():
                part[info.weights[start:stop] == 0] = 0  # A sample of weight 0 is absent, even if it holds NaN.
            if accumulate:
                copy_or_add(parts, before, True)

        parallel_for(run_chunk, loop.samples, chunks)
        _add_chunks(chunk_sums, loop.sums)


def _flat(activity: "Activity | None") -> Arrays:
    if isinstance(activity, np.ndarray):
        return (activity.ravel(),)
    return tuple([values_of(leaf).ravel() for leaf in leaves(activity)])
