"""The two passes of soft Dice and Tversky over logits of [samples, classes, plane].

With p the softmax and y the one-hot label, the first sums p y, p and y of each class. The second, given the
derivatives of the loss in the first two, writes the gradient. No array of the input's size is made between them: the
first may leave the softmax in the gradient's array if there is one already. Otherwise the second computes it again.

Both work on tiles of [classes, positions] with vectors along the positions, except for long rows without a plane.
"""

import math
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend.jit import helper, large_helper
from sparkdl_criteria.backend.parallel import chunk_count, parallel_for
from sparkdl_criteria.backend.simd.intrinsics import accumulate, as_type_of, prefetch, scratch
from sparkdl_criteria.backend.simd.rows import row_exp_sum, row_max, row_scale
from sparkdl_criteria.backend.simd.strided import cast_vector
from sparkdl_criteria.backend.simd.transpose import transpose_rows
from sparkdl_criteria.backend.simd.vector_math import ONE, ZERO, exp_nonpositive
from sparkdl_criteria.backend.simd.vectors import sum_of, where, width
from sparkdl_criteria.backend.simd.wide import WIDE, load_wide, splat_wide, store_wide
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED, Labels, read_classes
from sparkdl_criteria.criteria.engine.loops import BLOCK, clear
from sparkdl_criteria.criteria.engine.softmax import Planes

# The numbers in a tile, which grows up to the second size so as to hold `_ENOUGH_POSITIONS`.
_TILE, _MAX_TILE, _ENOUGH_POSITIONS = 4096, 16384, 128
# Smaller planes would leave many lanes empty, so a tile gathers those of several samples.
_SMALL_PLANE = 2 * WIDE
# From so many classes on, [batch, classes] is faster by rows than transposed: 1.5 times with 100 classes.
_MANY_CLASSES = 32
# How many scores ahead a plane is prefetched.
_PREFETCH_DISTANCE = 96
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
def _read_tile_classes(batch: _Batch, first: int, stop: int, classes: np.ndarray) -> int:
    """Read the labels of the next tile, and return their number. It ends with its sample, unless planes are small.

    Positions of weight 0, and those that fill up the last vector, get the class SKIPPED too.
    """
    count = min(batch.stride, stop - first, batch.plane - first % batch.plane if batch.plane >= _SMALL_PLANE else BLOCK)
    read_classes(batch.labels, first, classes[:count])
    for k in range(count, (count + WIDE - 1) & -WIDE):
        classes[k] = SKIPPED
    for sample in _samples_of_tile(batch, first, count):
        if batch.weights[sample] == 0:
            for k in range(max(sample * batch.plane - first, 0), min((sample + 1) * batch.plane - first, count)):
                classes[k] = SKIPPED
    return count


@helper
def _is_in_one_sample(batch: _Batch, first: int, count: int) -> bool:
    """Whether these positions can be used where they are, without `_copy_tile`."""
    return first % batch.plane + count <= batch.plane


@helper
def _planes_of(array: np.ndarray, batch: _Batch, first: int) -> Planes:
    """The rest of one sample of an array that is laid out like the logits."""
    sample, pixel = divmod(first, batch.plane)
    return Planes(array[sample * batch.labels.n_classes * batch.plane + pixel :], batch.plane)


@helper
def _prefetch(planes: Planes, c: int, k: int) -> None:
    """The hardware prefetcher does not follow a stream for each of many classes."""
    for line in range(0, WIDE, width(planes.flat)):
        prefetch(planes.flat, c * planes.stride + k + line)


@large_helper
def _exponentiate(
    batch: _Batch, first: int, count: int, tile: np.ndarray, inverse_sums: np.ndarray, prefetched: Planes
) -> None:
    """Fill `tile` with exp(logits - their maximum), which `inverse_sums` turn into the softmax."""
    n_classes, stride, zero = batch.labels.n_classes, batch.stride, splat_wide(0, tile)
    x = _planes_of(batch.x, batch, first)
    if not _is_in_one_sample(batch, first, count):
        _copy_tile(batch.x, batch, first, count, tile, _TO_TILE)
        x = Planes(tile, stride)
    for k in range(0, count, WIDE):
        lanes, maximum, total, partial = min(count - k, WIDE), splat_wide(-np.inf, tile), splat_wide(0, 0.0), zero
        for c in range(n_classes):
            score = load_wide(x.flat, c * x.stride + k, lanes)
            # A copy, since planes that lie a power of two apart would evict each other from the cache.
            store_wide(tile, c * stride + k, WIDE, score)
            maximum = where(score > maximum, score, maximum)
        for c in range(n_classes):
            _prefetch(x, c, k + _PREFETCH_DISTANCE)
            _prefetch(prefetched, c, k)
            term = exp_nonpositive(load_wide(tile, c * stride + k, WIDE) - maximum)
            store_wide(tile, c * stride + k, WIDE, term)
            partial = partial + term
            if c % _PARTIAL_SUM_TERMS == _PARTIAL_SUM_TERMS - 1:
                total, partial = total + cast_vector(partial, 0.0), zero
        if n_classes >= _PARTIAL_SUM_TERMS:
            partial = cast_vector(total + cast_vector(partial, 0.0), tile)
        store_wide(inverse_sums, k, WIDE, ONE / partial)


@helper
def _add_position(
    p: np.ndarray, step: int, label: int, sample: int, weights: np.ndarray, segments: np.ndarray, sums: np.ndarray
) -> None:
    """Add one position, whose class c has the probability `p[c * step]`."""
    weight, segment = weights[sample] if len(weights) else 1.0, segments[sample % len(segments)]
    predicted = sums[_PREDICTED, segment]
    for c in range(len(predicted)):
        predicted[c] += weight * p[np.uintp(c * step)]
    sums[_OVERLAP, segment, label] += weight * p[label * step]
    sums[_LABELLED, segment, label] += weight


@parallel_kernel
def _sum_tiles(
    chunk: int, start: int, stop: int, batch: _Batch, buffers: np.ndarray, segments: np.ndarray, chunk_sums: np.ndarray,
    probabilities: np.ndarray,
) -> None:  # fmt: skip
    """Add to `chunk_sums[chunk]`, and fill `probabilities` unless that is empty, as it must be for small planes."""
    x, plane, weights, stride, sums = batch.x, batch.plane, batch.weights, batch.stride, chunk_sums[chunk]
    tile, classes = buffers[chunk] if buffers.shape[1] else scratch(_MAX_TILE, x), scratch(BLOCK, np.int32(0))
    first, is_uniform = start, len(segments) == 1 and not len(weights)
    inverse_sums, zero = scratch(BLOCK, x), splat_wide(0, x)
    while first < stop:
        count, sample = _read_tile_classes(batch, first, stop, classes), first // plane
        out = _planes_of(probabilities, batch, first) if len(probabilities) else Planes(tile, stride)
        _exponentiate(batch, first, count, tile, inverse_sums, out)
        is_one_run = is_uniform or _is_in_one_sample(batch, first, count)
        weight, segment = weights[sample] if len(weights) else 1.0, segments[sample % len(segments)]
        for c in range(batch.labels.n_classes):
            overlap, predicted, labelled = zero, zero, zero
            for k in range(0, count, WIDE):
                label, exps = load_wide(classes, k, WIDE), load_wide(tile, c * stride + k, WIDE)
                p = where(label != SKIPPED, exps * load_wide(inverse_sums, k, WIDE), zero)
                store_wide(out.flat, c * out.stride + k, min(count - k, WIDE), p)
                overlap, predicted = overlap + where(label != c, ZERO, p), predicted + p
                labelled = labelled + where(label != c, ZERO, splat_wide(1, x))
            if is_one_run:
                sums[_OVERLAP, segment, c] += weight * sum_of(overlap)
                sums[_PREDICTED, segment, c] += weight * sum_of(predicted)
                sums[_LABELLED, segment, c] += weight * sum_of(labelled)
        for k in range(0 if is_one_run else count):
            if classes[k] != SKIPPED:
                _add_position(tile[k:], stride, classes[k], (first + k) // plane, weights, segments, sums)
        first += count


@parallel_kernel
def _tile_gradients(
    chunk: int, start: int, stop: int, batch: _Batch, buffers: np.ndarray, scales: np.ndarray, grad: np.ndarray,
    content: int,
) -> None:  # fmt: skip
    """With g the derivative in p, that in the logits is p (g - sum(p g)).

    g is `scales[0, c]` where the label is c, and `scales[1, c]` elsewhere.
    """
    x, plane, stride, n_classes = batch.x, batch.plane, batch.stride, batch.labels.n_classes
    tile, classes = buffers[chunk] if buffers.shape[1] else scratch(_MAX_TILE, x), scratch(BLOCK, np.int32(0))
    grad_tile, first, zero = tile[n_classes * stride * (content == _GRADIENT) :], start, splat_wide(0, x)
    weights, inverse_sums = scratch(BLOCK, x), scratch(BLOCK, x)
    for k in range(stride):
        weights[k] = inverse_sums[k] = 1
    while first < stop:
        count = _read_tile_classes(batch, first, stop, classes)
        in_place = _is_in_one_sample(batch, first, count)
        out = exps = _planes_of(grad, batch, first) if in_place else Planes(grad_tile, stride)
        if content == _GRADIENT and not in_place:
            _copy_tile(grad, batch, first, count, grad_tile, _TO_TILE)
        if content != _PROBABILITIES:
            _exponentiate(batch, first, count, tile, inverse_sums, out)
            exps = Planes(tile, stride)
        for sample in _samples_of_tile(batch, first, count):
            for k in range(max(sample * plane - first, 0), min((sample + 1) * plane - first, count)):
                weights[k] = batch.weights[sample]
        for k in range(0, count, WIDE):
            label, lanes, mean = load_wide(classes, k, WIDE), min(count - k, WIDE), zero
            for c in range(n_classes):
                term = load_wide(exps.flat, c * exps.stride + k, lanes)
                store_wide(tile, c * stride + k, WIDE, term)
                mean = mean + where(label != c, scales[1, c], splat_wide(scales[0, c], x)) * term
            inverse_sum = load_wide(inverse_sums, k, WIDE)
            mean, factor = mean * inverse_sum, inverse_sum * load_wide(weights, k, WIDE)
            for c in range(n_classes):
                _prefetch(exps, c, k + _PREFETCH_DISTANCE)
                g = where(label != c, scales[1, c], splat_wide(scales[0, c], x))
                value = where(label != SKIPPED, (g - mean) * factor * load_wide(tile, c * stride + k, WIDE), zero)
                if content == _GRADIENT:
                    value = value + load_wide(out.flat, c * out.stride + k, lanes)
                store_wide(out.flat, c * out.stride + k, lanes, value)
        if not in_place:
            _copy_tile(grad, batch, first, count, grad_tile, _FROM_TILE)
        first += count


@helper
def _row_softmax(x: np.ndarray, row: int, out: np.ndarray, prefetched: np.ndarray) -> None:
    size = len(out)
    total = row_exp_sum(x, row * size, size, row_max(x, row * size, size), out, 0, prefetched, (row + 1) * size)
    row_scale(out, 0, size, 1 / total, out, 0)


@parallel_kernel
def _sum_rows(
    chunk: int, start: int, stop: int, batch: _Batch, buffers: np.ndarray, segments: np.ndarray, chunk_sums: np.ndarray,
    probabilities: np.ndarray,
) -> None:  # fmt: skip
    """`_sum_tiles` with vectors along the classes."""
    size, classes, sums = batch.labels.n_classes, scratch(BLOCK, np.int32(0)), chunk_sums[chunk]
    for first in range(start, stop, batch.stride):
        for k in range(_read_tile_classes(batch, first, stop, classes)):
            if classes[k] != SKIPPED:
                row = first + k
                p = probabilities[row * size :][:size] if len(probabilities) else buffers[chunk]
                _row_softmax(batch.x, row, p, probabilities)
                _add_position(p, 1, classes[k], row, batch.weights, segments, sums)


@parallel_kernel
def _row_gradients(
    chunk: int, start: int, stop: int, batch: _Batch, buffers: np.ndarray, scales: np.ndarray, grad: np.ndarray,
    content: int,
) -> None:  # fmt: skip
    """`_tile_gradients` with vectors along the classes."""
    size, classes, (at_label, elsewhere) = batch.labels.n_classes, scratch(BLOCK, np.int32(0)), (scales[0], scales[1])
    for first in range(start, stop, batch.stride):
        for k in range(_read_tile_classes(batch, first, stop, classes)):
            label, out = classes[k], grad[(first + k) * size :][:size]
            if label == SKIPPED:
                clear(out[: size * (content != _GRADIENT)])
                continue
            p = buffers[chunk] if content == _GRADIENT else out
            if content != _PROBABILITIES:
                _row_softmax(batch.x, first + k, p, grad)
            extra = (at_label[label] - elsewhere[label]) * p[label]
            total, weight = np.float64(extra), batch.weights[first + k] if len(batch.weights) else 1.0
            for c in range(size):
                total = accumulate(total, elsewhere[c] * p[c])
            mean, factor = as_type_of(total, grad), as_type_of(weight, grad)
            if content == _GRADIENT:
                for c in range(size):
                    out[c] += (elsewhere[c] - mean) * p[c] * factor
            else:
                for c in range(size):
                    out[c] *= (elsewhere[c] - mean) * factor
            out[label] += extra * factor


class ClassSums:
    """The softmax of one checked batch with `plane` labels in each sample."""

    def __init__(self, x: np.ndarray, labels: Labels, plane: int, info: BatchInfo) -> None:
        self._x, self._labels, self._plane, self._info = x.ravel(), labels, plane, info
        self._by_rows = plane == 1 and labels.n_classes >= _MANY_CLASSES
        self._probabilities: np.ndarray | None = None
        self.shape = 3, info.n_segments, labels.n_classes

    def forward(self, grad: np.ndarray | None) -> np.ndarray:
        """The weighted sums of p y, of p and of y, as [3, segments, classes]. `grad` may keep p for `backward`."""
        if not self._x.size:
            return np.zeros(self.shape)
        chunks, batch, buffers = self._tiling(1, math.prod(self.shape))
        # Gathering small planes twice more would cost more than their exponentials.
        self._probabilities = grad if self._by_rows or self._plane >= _SMALL_PLANE else None
        kept = buffers[0, :0] if self._probabilities is None else self._probabilities.ravel()
        kernel, sums = _sum_rows if self._by_rows else _sum_tiles, np.zeros((chunks, *self.shape))
        parallel_for(kernel, len(self._labels.target), chunks, batch, buffers, self._info.segments, sums, kept)
        return sums.sum(axis=0) if chunks > 1 else sums[0]

    def backward(self, grad_sums: np.ndarray, grad: np.ndarray, adds: bool) -> None:
        """Write or add the gradient, given the derivatives of the loss in each class's sums of p y and of p."""
        if not self._x.size:
            return
        content = _GRADIENT if adds else _PROBABILITIES if grad is self._probabilities else _NOTHING
        chunks, batch, buffers = self._tiling(1 + adds, 0)
        scales = np.array([grad_sums[_OVERLAP] + grad_sums[_PREDICTED], grad_sums[_PREDICTED]], grad.dtype)
        kernel, self._probabilities = _row_gradients if self._by_rows else _tile_gradients, None
        parallel_for(kernel, len(self._labels.target), chunks, batch, buffers, scales, grad.ravel(), content)

    def _tiling(self, tiles: int, sums: int) -> tuple[int, _Batch, np.ndarray]:
        """The number of chunks, the batch, and each chunk's buffer for a row or for tiles too large for the stack."""
        n_classes = self._labels.n_classes
        stride = min(max(_TILE // n_classes, _ENOUGH_POSITIONS), _MAX_TILE // (tiles * n_classes), BLOCK) & -WIDE
        buffer = n_classes if self._by_rows else 0 if stride else tiles * n_classes * WIDE
        chunks = chunk_count(len(self._labels.target), n_classes, _GRAIN_PER_NUMBER * max(sums, buffer))
        batch = _Batch(self._x, self._labels, self._plane, self._info.weights, stride or WIDE)
        return chunks, batch, np.empty((chunks, buffer), self._x.dtype)
