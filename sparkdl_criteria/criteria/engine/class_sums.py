"""The two passes of soft Dice and Tversky over logits of [samples, classes, plane].

With p the softmax and y the one-hot label, the first sums p y, p and y of each class. The second, given the
derivatives of the loss in the first two, writes the gradient. No array of the input's size is made between them: the
first leaves the softmax in the gradient's array if there is one already, and otherwise the second computes it again.

Both copy tiles of [classes, positions] out of the input, so that vectors run along the positions for any size of plane.
"""

import math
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
# What the gradient's array holds before the second pass. An earlier gradient is added to, and takes a second tile.
_NOTHING, _PROBABILITIES, _GRADIENT = range(3)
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


@helper
def _samples_of_tile(batch: _Batch, first: int, count: int) -> range:
    """Those that have a weight to apply."""
    return range(first // batch.plane, (first + count - 1) // batch.plane + 1 if len(batch.weights) else 0)


@large_helper
def _read_tile_classes(batch: _Batch, first: int, count: int, classes: np.ndarray) -> None:
    """Positions of weight 0, and those that fill up the last vector, get the class SKIPPED too."""
    read_classes(batch.labels, first, classes[:count])
    for k in range(count, (count + WIDE - 1) & -WIDE):
        classes[k] = SKIPPED
    for sample in _samples_of_tile(batch, first, count):
        if batch.weights[sample] == 0:
            for k in range(max(sample * batch.plane - first, 0), min((sample + 1) * batch.plane - first, count)):
                classes[k] = SKIPPED


@helper
def _prefetch_offsets(batch: _Batch, first: int) -> tuple[int, int, int]:
    """Where the tile at `first` starts in the logits, how far apart its classes are, and how far ahead the next is.

    A tile of small planes is one range of memory, which any even steps cover.
    """
    n_classes, plane, stride = batch.labels.n_classes, batch.plane, batch.stride
    at = first // plane * n_classes * plane + first % plane
    return (at, plane, stride) if plane >= stride else (at, stride, stride * n_classes)


@large_helper
def _softmax(batch: _Batch, first: int, count: int, classes: np.ndarray, tile: np.ndarray, grad: np.ndarray) -> None:
    """Fill `tile` with the probabilities, which are 0 at skipped positions.

    The arithmetic leaves memory idle, so the next logits and this tile's part of `grad` are fetched meanwhile.
    """
    x, n_classes, stride, zero = batch.x, batch.labels.n_classes, batch.stride, splat_wide(0, batch.x)
    at, class_step, ahead = _prefetch_offsets(batch, first)
    _copy_tile(x, batch, first, count, tile, _TO_TILE)
    for k in range(0, count, WIDE):
        maximum, total, partial = load_wide(tile, k, WIDE), splat_wide(0, 0.0), zero
        for c in range(1, n_classes):
            score = load_wide(tile, c * stride + k, WIDE)
            maximum = where(score > maximum, score, maximum)
        for c in range(n_classes):
            for line in range(0, WIDE, width(x)):
                prefetch(x, at + ahead + c * class_step + k + line)
                if len(grad):
                    prefetch(grad, at + c * class_step + k + line)
            term = exp_nonpositive(load_wide(tile, c * stride + k, WIDE) - maximum)
            store_wide(tile, c * stride + k, WIDE, term)
            partial = partial + term
            if c % _PARTIAL_SUM_TERMS == _PARTIAL_SUM_TERMS - 1:
                total, partial = total + cast_vector(partial, 0.0), zero
        if n_classes >= _PARTIAL_SUM_TERMS:
            partial = cast_vector(total + cast_vector(partial, 0.0), x)
        is_kept, factor = load_wide(classes, k, WIDE) != SKIPPED, ONE / partial
        for c in range(n_classes):
            store_wide(tile, c * stride + k, WIDE, where(is_kept, load_wide(tile, c * stride + k, WIDE) * factor, zero))


@helper
def _add_vectors(
    tile: np.ndarray, stride: int, classes: np.ndarray, count: int, weight: float, segment: int, sums: np.ndarray
) -> None:
    """Add a tile whose positions all have one weight and one segment."""
    zero = splat_wide(0, tile)
    for c in range(sums.shape[2]):
        overlap, predicted, labelled = zero, zero, zero
        for k in range(0, count, WIDE):
            p, is_other = load_wide(tile, c * stride + k, WIDE), load_wide(classes, k, WIDE) != c
            overlap, predicted = overlap + where(is_other, ZERO, p), predicted + p
            labelled = labelled + where(is_other, ZERO, splat_wide(1, tile))
        sums[_OVERLAP, segment, c] += weight * sum_of(overlap)
        sums[_PREDICTED, segment, c] += weight * sum_of(predicted)
        sums[_LABELLED, segment, c] += weight * sum_of(labelled)


@parallel_kernel
def _sum_classes(
    chunk: int, start: int, stop: int, batch: _Batch, buffers: np.ndarray, segments: np.ndarray, chunk_sums: np.ndarray,
    probabilities: np.ndarray,
) -> None:  # fmt: skip
    """Add to `chunk_sums[chunk]`, and fill `probabilities` unless that is empty."""
    x, plane, weights, stride, sums = batch.x, batch.plane, batch.weights, batch.stride, chunk_sums[chunk]
    tile, classes = buffers[chunk] if buffers.shape[1] else scratch(_MAX_TILE, x), scratch(BLOCK, np.int32(0))
    first, is_uniform = start, len(segments) == 1 and not len(weights)
    while first < stop:
        sample, pixel = divmod(first, plane)
        count = min(stride, stop - first, plane - pixel if plane >= WIDE and not is_uniform else stride)
        _read_tile_classes(batch, first, count, classes)
        _softmax(batch, first, count, classes, tile, probabilities)
        if is_uniform or pixel + count <= plane:
            weight, segment = weights[sample] if len(weights) else 1.0, segments[sample % len(segments)]
            _add_vectors(tile, stride, classes, count, weight, segment, sums)
        else:
            for k in range(count):
                if classes[k] != SKIPPED:
                    sample = (first + k) // plane
                    weight, segment = weights[sample] if len(weights) else 1.0, segments[sample % len(segments)]
                    predicted = sums[_PREDICTED, segment]
                    for c in range(len(predicted)):
                        predicted[c] += weight * tile[np.uintp(c * stride + k)]
                    sums[_OVERLAP, segment, classes[k]] += weight * tile[classes[k] * stride + k]
                    sums[_LABELLED, segment, classes[k]] += weight
        if len(probabilities):
            _copy_tile(probabilities, batch, first, count, tile, _FROM_TILE)
        first += count


@parallel_kernel
def _write_gradient(
    chunk: int, start: int, stop: int, batch: _Batch, buffers: np.ndarray, scales: np.ndarray, grad: np.ndarray,
    content: int,
) -> None:  # fmt: skip
    """With g the derivative in p, that in the logits is p (g - sum(p g)).

    g is `scales[0, c]` where the label is c, and `scales[1, c]` elsewhere.
    """
    x, plane, stride, n_classes = batch.x, batch.plane, batch.stride, batch.labels.n_classes
    tile, classes = buffers[chunk] if buffers.shape[1] else scratch(_MAX_TILE, x), scratch(BLOCK, np.int32(0))
    earlier, weights, zero = tile[n_classes * stride :], scratch(BLOCK, x), splat_wide(0, x)
    for first in range(start, stop, stride):
        count, (at, class_step, ahead) = min(stride, stop - first), _prefetch_offsets(batch, first)
        _read_tile_classes(batch, first, count, classes)
        if content != _PROBABILITIES:
            _softmax(batch, first, count, classes, tile, grad)
        if content != _NOTHING:
            _copy_tile(grad, batch, first, count, earlier if content == _GRADIENT else tile, _TO_TILE)
        for sample in _samples_of_tile(batch, first, count):
            for k in range(max(sample * plane - first, 0), min((sample + 1) * plane - first, count)):
                weights[k] = batch.weights[sample]
        for k in range(0, count, WIDE):
            label, mean = load_wide(classes, k, WIDE), zero
            for c in range(n_classes):
                for line in range(0, WIDE, width(x)):
                    prefetch(grad, at + ahead + c * class_step + k + line)
                g = where(label != c, scales[1, c], splat_wide(scales[0, c], x))
                mean = mean + g * load_wide(tile, c * stride + k, WIDE)
            for c in range(n_classes):
                g = where(label != c, scales[1, c], splat_wide(scales[0, c], x))
                value = where(label != SKIPPED, (g - mean) * load_wide(tile, c * stride + k, WIDE), zero)
                if len(batch.weights):
                    value = value * load_wide(weights, k, WIDE)
                if content == _GRADIENT:
                    value = value + load_wide(earlier, c * stride + k, WIDE)
                store_wide(tile, c * stride + k, WIDE, value)
        _copy_tile(grad, batch, first, count, tile, _FROM_TILE)


class ClassSums:
    """The softmax of one checked batch with `plane` labels in each sample."""

    def __init__(self, x: np.ndarray, labels: Labels, plane: int, info: BatchInfo) -> None:
        self._x, self._labels, self._plane, self._info = x.ravel(), labels, plane, info
        self._probabilities: np.ndarray | None = None
        self.shape = 3, info.n_segments, labels.n_classes

    def forward(self, grad: np.ndarray | None) -> np.ndarray:
        """The weighted sums of p y, of p and of y, as [3, segments, classes]. `grad` keeps p for `backward`."""
        if not self._x.size:
            return np.zeros(self.shape)
        chunks, batch, buffers = self._tiling(1, math.prod(self.shape))
        sums, self._probabilities = np.zeros((chunks, *self.shape)), grad
        out = buffers[0, :0] if grad is None else grad.ravel()
        parallel_for(_sum_classes, len(self._labels.target), chunks, batch, buffers, self._info.segments, sums, out)
        return sums.sum(axis=0) if chunks > 1 else sums[0]

    def backward(self, grad_sums: np.ndarray, grad: np.ndarray, adds: bool) -> None:
        """Write or add the gradient, given the derivatives of the loss in each class's sums of p y and of p."""
        content = _GRADIENT if adds else _PROBABILITIES if grad is self._probabilities else _NOTHING
        if self._x.size:
            chunks, batch, buffers = self._tiling(1 + adds, 0)
            scales = np.array([grad_sums[_OVERLAP] + grad_sums[_PREDICTED], grad_sums[_PREDICTED]], grad.dtype)
            parallel_for(
                _write_gradient, len(self._labels.target), chunks, batch, buffers, scales, grad.ravel(), content
            )
        self._probabilities = None

    def _tiling(self, tiles: int, sums: int) -> tuple[int, _Batch, np.ndarray]:
        """The number of chunks, the batch, and for each chunk a buffer, which is empty if its tiles fit the stack."""
        n_classes = self._labels.n_classes
        stride = min(max(_TILE // n_classes, _ENOUGH_POSITIONS), _MAX_TILE // (tiles * n_classes), BLOCK) & -WIDE
        buffer = 0 if stride else tiles * n_classes * WIDE
        chunks = chunk_count(len(self._labels.target), n_classes, _GRAIN_PER_NUMBER * max(sums, buffer))
        batch = _Batch(self._x, self._labels, self._plane, self._info.weights, stride or WIDE)
        return chunks, batch, np.empty((chunks, buffer), self._x.dtype)
