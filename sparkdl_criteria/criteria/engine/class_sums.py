"""The two passes of soft Dice and Tversky over logits of [samples, classes, plane].

With p the softmax and y the one-hot label, the first sums p y, p and y of each class. The second, given the
derivatives of the loss in the first two, writes the gradient. It computes the softmax again, which saves an array of
the input's size.

Both copy tiles of [classes, positions] out of the input, so that vectors run along the positions for any size of plane.
"""

from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend.jit import helper, large_helper
from sparkdl_criteria.backend.parallel import chunk_count, parallel_for
from sparkdl_criteria.backend.simd.intrinsics import prefetch, scratch
from sparkdl_criteria.backend.simd.strided import cast_vector
from sparkdl_criteria.backend.simd.transpose import transpose_rows
from sparkdl_criteria.backend.simd.vector_math import ONE, ZERO, exp_nonpositive
from sparkdl_criteria.backend.simd.vectors import sum_of, where, width
from sparkdl_criteria.backend.simd.wide import WIDE, load_wide, splat_wide, store_wide
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED, Labels, read_classes
from sparkdl_criteria.criteria.engine.loops import BLOCK

# The numbers in a tile, which grows up to the second size so as to hold `_ENOUGH_POSITIONS`.
_TILE, _MAX_TILE, _ENOUGH_POSITIONS = 4096, 16384, 128
# How many exponentials are added in the input's type before they join a float64 sum.
_PARTIAL_SUM_TERMS = 16
# Each chunk has its own sums and perhaps a buffer, which must stay small beside the elements that the chunk reads.
_GRAIN_PER_NUMBER = 16
_OVERLAP, _PREDICTED, _LABELLED = range(3)
# As NumPy's booleans, which keep numba from compiling a helper again for each constant argument.
_FROM_TILE, _TO_TILE = np.bool_(False), np.bool_(True)


class _Batch(NamedTuple):
    """A position is one label. They are numbered through all samples, and each sample has `plane` of them."""

    #: The flat logits.
    x: np.ndarray
    labels: Labels
    plane: int
    #: A weight for each sample, or an empty array.
    weights: np.ndarray
    #: The positions in a tile, a multiple of `WIDE`. Class c of position k is `tile[c * stride + k]`.
    stride: int


@large_helper
def _copy_tile(array: np.ndarray, batch: _Batch, first: int, count: int, tile: np.ndarray, to_tile: np.bool_) -> None:
    """Copy `count` positions between a tile and an array that is laid out like the logits."""
    n_classes, plane, stride, done = batch.labels.n_classes, batch.plane, batch.stride, 0
    if plane == 1:
        rows = scratch(BLOCK, 0)[:count]
        for k in range(count):
            rows[k] = first + k
        transpose_rows(array, rows, n_classes, tile, stride, bool(to_tile), array)
        return
    while done < count:
        sample, pixel = divmod(first + done, plane)
        run = min(count - done, plane - pixel)
        for c in range(n_classes):
            in_array, in_tile = array[(sample * n_classes + c) * plane + pixel :], tile[c * stride + done :]
            source, destination = (in_array, in_tile) if to_tile else (in_tile, in_array)
            for k in range(0, run, WIDE):
                store_wide(destination, k, min(run - k, WIDE), load_wide(source, k, min(run - k, WIDE)))
        done += run


@large_helper
def _exponentiate(
    batch: _Batch, first: int, count: int, tile: np.ndarray, classes: np.ndarray, inverse_sums: np.ndarray,
    grad: np.ndarray,
) -> None:  # fmt: skip
    """Fill `tile` with exp(logits - their maximum), which `inverse_sums` turn into the softmax, and read the labels.

    Positions of weight 0, and those that fill up the last vector, get the class SKIPPED. Their numbers may be anything.
    """
    x, n_classes, plane, stride = batch.x, batch.labels.n_classes, batch.plane, batch.stride
    read_classes(batch.labels, first, classes[:count])
    for k in range(count, (count + WIDE - 1) & -WIDE):
        classes[k] = SKIPPED
    for sample in range(first // plane, (first + count - 1) // plane + 1 if len(batch.weights) else 0):
        if batch.weights[sample] == 0:
            for k in range(max(sample * plane - first, 0), min((sample + 1) * plane - first, count)):
                classes[k] = SKIPPED
    _copy_tile(x, batch, first, count, tile, _TO_TILE)
    # The arithmetic leaves memory idle, so the next logits and this tile's gradient are fetched meanwhile.
    at = first // plane * n_classes * plane + first % plane
    class_step, next_tile = (plane, stride) if plane >= stride else (stride, stride * n_classes)
    for k in range(0, count, WIDE):
        maximum, total, partial = load_wide(tile, k, WIDE), splat_wide(0, 0.0), splat_wide(0, x)
        for c in range(1, n_classes):
            score = load_wide(tile, c * stride + k, WIDE)
            maximum = where(score > maximum, score, maximum)
        for c in range(n_classes):
            for line in range(0, WIDE, width(x)):
                prefetch(x, at + next_tile + c * class_step + k + line)
                if len(grad):
                    prefetch(grad, at + c * class_step + k + line)
            term = exp_nonpositive(load_wide(tile, c * stride + k, WIDE) - maximum)
            store_wide(tile, c * stride + k, WIDE, term)
            partial = partial + term
            if c % _PARTIAL_SUM_TERMS == _PARTIAL_SUM_TERMS - 1:
                total, partial = total + cast_vector(partial, 0.0), splat_wide(0, x)
        if n_classes >= _PARTIAL_SUM_TERMS:
            partial = cast_vector(total + cast_vector(partial, 0.0), x)
        store_wide(inverse_sums, k, WIDE, ONE / partial)


@helper
def _add_vectors(
    tile: np.ndarray, stride: int, classes: np.ndarray, inverse_sums: np.ndarray, count: int, weight: float,
    segment: int, sums: np.ndarray,
) -> None:  # fmt: skip
    """Add a tile whose positions all have one weight and one segment."""
    zero = splat_wide(0, tile)
    for c in range(sums.shape[2]):
        overlap, predicted, labelled = zero, zero, zero
        for k in range(0, count, WIDE):
            label = load_wide(classes, k, WIDE)
            p = where(label != SKIPPED, load_wide(tile, c * stride + k, WIDE) * load_wide(inverse_sums, k, WIDE), zero)
            overlap, predicted = overlap + where(label != c, ZERO, p), predicted + p
            labelled = labelled + where(label != c, ZERO, zero + ONE)
        sums[_OVERLAP, segment, c] += weight * sum_of(overlap)
        sums[_PREDICTED, segment, c] += weight * sum_of(predicted)
        sums[_LABELLED, segment, c] += weight * sum_of(labelled)


@parallel_kernel
def _sum_classes(
    chunk: int, start: int, stop: int, batch: _Batch, buffers: np.ndarray, segments: np.ndarray, chunk_sums: np.ndarray
) -> None:
    x, plane, weights, stride, sums = batch.x, batch.plane, batch.weights, batch.stride, chunk_sums[chunk]
    tile = buffers[chunk] if buffers.shape[1] else scratch(_MAX_TILE, x)
    classes, inverse_sums, first = scratch(BLOCK, np.int32(0)), scratch(BLOCK, x), start
    is_uniform = len(segments) == 1 and not len(weights)
    while first < stop:
        sample, pixel = divmod(first, plane)
        count = min(stride, stop - first, plane - pixel if plane >= WIDE and not is_uniform else stride)
        _exponentiate(batch, first, count, tile, classes, inverse_sums, x[:0])
        if is_uniform or pixel + count <= plane:
            weight, segment = weights[sample] if len(weights) else 1.0, segments[sample % len(segments)]
            _add_vectors(tile, stride, classes, inverse_sums, count, weight, segment, sums)
        else:
            for k in range(count):
                if classes[k] != SKIPPED:
                    sample = (first + k) // plane
                    weight, segment = weights[sample] if len(weights) else 1.0, segments[sample % len(segments)]
                    factor, predicted = weight * inverse_sums[k], sums[_PREDICTED, segment]
                    for c in range(len(predicted)):
                        predicted[c] += factor * tile[np.uintp(c * stride + k)]
                    sums[_OVERLAP, segment, classes[k]] += factor * tile[classes[k] * stride + k]
                    sums[_LABELLED, segment, classes[k]] += weight
        first += count


@parallel_kernel
def _write_gradient(
    chunk: int, start: int, stop: int, batch: _Batch, buffers: np.ndarray, by_overlap: np.ndarray,
    by_predicted: np.ndarray, grad: np.ndarray, adds: bool,
) -> None:  # fmt: skip
    """With g the derivative in p, that in the logits is p (g - sum(p g)). If it `adds`, a second tile holds `grad`."""
    x, plane, stride, n_classes = batch.x, batch.plane, batch.stride, batch.labels.n_classes
    tile = buffers[chunk] if buffers.shape[1] else scratch(_MAX_TILE, x)
    classes, inverse_sums, weights = scratch(BLOCK, np.int32(0)), scratch(BLOCK, x), scratch(BLOCK, x)
    before, zero = tile[n_classes * stride :], splat_wide(0, x)
    for first in range(start, stop, stride):
        count = min(stride, stop - first)
        _exponentiate(batch, first, count, tile, classes, inverse_sums, grad)
        for sample in range(first // plane, (first + count - 1) // plane + 1 if len(batch.weights) else 0):
            for k in range(max(sample * plane - first, 0), min((sample + 1) * plane - first, count)):
                weights[k] = batch.weights[sample]
        if adds:
            _copy_tile(grad, batch, first, count, before, _TO_TILE)
        for k in range(0, count, WIDE):
            label, factor, mean = load_wide(classes, k, WIDE), load_wide(inverse_sums, k, WIDE), zero
            for c in range(n_classes):
                g = where(label != c, by_predicted[c], zero + (by_predicted[c] + by_overlap[c]))
                mean = mean + g * load_wide(tile, c * stride + k, WIDE)
            mean, factor = mean * factor, factor * load_wide(weights, k, WIDE) if len(batch.weights) else factor
            for c in range(n_classes):
                g = where(label != c, by_predicted[c], zero + (by_predicted[c] + by_overlap[c]))
                value = where(label != SKIPPED, (g - mean) * factor * load_wide(tile, c * stride + k, WIDE), zero)
                store_wide(
                    tile, c * stride + k, WIDE, value + load_wide(before, c * stride + k, WIDE) if adds else value
                )
        _copy_tile(grad, batch, first, count, tile, _FROM_TILE)


class ClassSums:
    """The softmax of one checked batch with `plane` labels in each sample."""

    def __init__(self, x: np.ndarray, labels: Labels, plane: int, info: BatchInfo) -> None:
        self._x, self._labels, self._plane, self._info = x.ravel(), labels, plane, info

    def forward(self) -> np.ndarray:
        """The weighted sums of p y, of p and of y, as [3, segments, classes]."""
        shape = 3, self._info.n_segments, self._labels.n_classes
        if not self._x.size:
            return np.zeros(shape)
        chunks, batch, buffers = self._tiling(1, 3 * shape[1] * shape[2])
        sums = np.zeros((chunks, *shape))
        parallel_for(_sum_classes, len(self._labels.target), chunks, batch, buffers, self._info.segments, sums)
        return sums.sum(axis=0)

    def backward(self, by_overlap: np.ndarray, by_predicted: np.ndarray, grad: np.ndarray, adds: bool) -> None:
        """Write or add the gradient, given the derivatives of the loss in each class's sums of p y and of p."""
        if self._x.size:
            chunks, batch, buffers = self._tiling(1 + adds, 0)
            scales = by_overlap.astype(grad.dtype), by_predicted.astype(grad.dtype)
            parallel_for(_write_gradient, len(self._labels.target), chunks, batch, buffers, *scales, grad.ravel(), adds)

    def _tiling(self, tiles: int, sums: int) -> tuple[int, _Batch, np.ndarray]:
        """The number of chunks, the batch, and for each chunk a buffer, which is empty if its tiles fit the stack."""
        n_classes = self._labels.n_classes
        stride = min(max(_TILE // n_classes, _ENOUGH_POSITIONS), _MAX_TILE // (tiles * n_classes), BLOCK) & -WIDE
        buffer = 0 if stride else tiles * n_classes * WIDE
        chunks = chunk_count(len(self._labels.target), n_classes, _GRAIN_PER_NUMBER * max(sums, buffer))
        batch = _Batch(self._x, self._labels, self._plane, self._info.weights, stride or WIDE)
        return chunks, batch, np.empty((chunks, buffer), self._x.dtype)
