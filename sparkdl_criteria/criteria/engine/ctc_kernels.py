"""The forward-backward algorithm of CTC from logits, with vectors along the labels of one target.

The lattice holds logarithms in float64. Scaled probabilities would not do: on thousands of frames the states that
matter in the end can lie further below the likeliest state of their frame than float64 reaches.

Labels and blanks are kept in two rows, with blank k before label k. A frame then takes two sums of two terms:

    blank[k] = blank[k] + label[k - 1]
    label[k] = label[k] + blank[k], with the new blank unless label k repeats label k - 1

and multiplies each state by its probability in that frame. The backward pass is the mirror image, with blank k after
label k. Each sum waits for the one before, so the two passes run in one loop, where the processor overlaps them.

The gradient of a frame is its softmax less the posterior of each class. The blank's is what the labels leave of 1, so
only the labels' states are stored: 16 bytes for each pair of a frame and a label, for one sequence on each thread.
"""

import math
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend.jit import helper, kernel, large_helper
from sparkdl_criteria.backend.parallel import chunk_count, get_num_threads, parallel_for
from sparkdl_criteria.backend.simd.log_space import logaddexp
from sparkdl_criteria.backend.simd.rows import row_exp_sum, row_max, row_scale
from sparkdl_criteria.backend.simd.strided import cast_vector
from sparkdl_criteria.backend.simd.vector_math import exp_nonpositive
from sparkdl_criteria.backend.simd.vectors import load, splat, store, sum_of, where
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.criteria.engine.sequence_labels import LabelledSteps

# The float64 numbers in a vector.
_LANES = 8
# What a frame costs for each label, in elements read.
_LABEL_COST = 16
# Frames go through each pass of the softmax in tiles of about this many numbers, so that neighbours overlap.
_TILE = 2048


class _Pass(NamedTuple):
    """One direction of the recursion. Its rows of states have a vector of -inf on either side."""

    blanks: np.ndarray
    labels: np.ndarray
    #: 1 where a label repeats the one that this pass meets before it.
    repeats: np.ndarray
    #: What each label is entered from in the present frame.
    entries: np.ndarray


@helper
def _width(labels: int) -> int:
    """The length of a row of states, which has room for the last blank."""
    return (labels + _LANES) // _LANES * _LANES


@large_helper
def _softmax(
    scores: np.ndarray, steps: np.ndarray, classes: np.ndarray, blank: int, scale: float, grad: np.ndarray,
    emissions: np.ndarray, blank_emissions: np.ndarray, exp_sums: np.ndarray,
) -> bool:  # fmt: skip
    """Write the scaled softmax to `grad` unless that is empty, and the log-probabilities of the labels and the blank.

    Returns whether they are free of NaN.
    """
    n_classes, size, has_nan = scores.shape[1], _width(len(classes)), False
    x, out, tile = scores.reshape(scores.size), grad.reshape(grad.size), max(_TILE // max(n_classes, 1), 1)
    for first in range(0, len(steps), tile):
        last = min(first + tile, len(steps))
        for t in range(first, last):
            blank_emissions[t] = row_max(x, steps[t] * n_classes, n_classes)
        for t in range(first, last):
            at = steps[t] * n_classes
            exp_sums[t] = row_exp_sum(x, at, n_classes, blank_emissions[t], out, at, out, at + tile * n_classes)
        for t in range(first, last):
            at, frame, row = steps[t] * n_classes, scores[steps[t]], emissions[t * size :]
            if len(out):
                row_scale(out, at, n_classes, scale / exp_sums[t], out, at)
            peak, log_sum = blank_emissions[t], math.log(exp_sums[t])
            has_nan |= log_sum != log_sum
            store(row, size - _LANES, splat(-np.inf, row))
            for k in range(len(classes)):
                row[k] = (frame[np.uintp(classes[k])] - peak) - log_sum
            blank_emissions[t] = (frame[blank] - peak) - log_sum
    return not has_nan


@helper
def _start_pass(rows: np.ndarray, classes: np.ndarray, direction: int) -> _Pass:
    """The state before the first frame, going forward (1) or backward (-1): all is in the blank at that end."""
    length = _width(len(classes)) + 2 * _LANES
    state = _Pass(rows[0][:length], rows[1][:length], rows[2][:length], rows[3][:length])
    for k in range(length):
        state.blanks[k], state.labels[k], state.repeats[k] = -np.inf, -np.inf, 0
    state.blanks[_LANES + (0 if direction > 0 else len(classes) - 1)] = 0
    for k in range(1, len(classes)):
        state.repeats[_LANES + k - (direction < 0)] = classes[k] == classes[k - 1]
    return state


@helper
def _advance_blanks(state: _Pass, direction: int, emission: float, like: np.ndarray) -> None:
    for k in range(_LANES, len(state.blanks) - _LANES, _LANES):
        before = load(state.blanks, k)
        reached = logaddexp(before, load(state.labels, k - direction), like)
        store(state.entries, k, where(load(state.repeats, k) > 0, before, reached))
        store(state.blanks, k, reached + emission)


@helper
def _advance_labels(state: _Pass, direction: int, row: np.ndarray, like: np.ndarray) -> None:
    """Replace the emissions in `row` by the new states. Only alpha includes the frame's emission, so it counts once."""
    for k in range(_LANES, len(state.blanks) - _LANES, _LANES):
        reached = logaddexp(load(state.labels, k), load(state.entries, k), like)
        emitted = reached + load(row, k - _LANES)
        store(state.labels, k, emitted)
        store(row, k - _LANES, emitted if direction > 0 else reached)


@large_helper
def _recursion(
    classes: np.ndarray, blank_emissions: np.ndarray, alpha: np.ndarray, beta: np.ndarray, states: np.ndarray,
    like: np.ndarray,
) -> float:  # fmt: skip
    """Turn the emissions in `alpha`, and in `beta` unless it is empty, into those. Returns log p of the target."""
    frames, size = len(blank_emissions), _width(len(classes))
    forward, backward = _start_pass(states[:4], classes, 1), _start_pass(states[4:], classes, -1)
    for t in range(frames):
        _advance_blanks(forward, 1, blank_emissions[t], like)
        if len(beta):
            _advance_blanks(backward, -1, blank_emissions[frames - 1 - t], like)
        _advance_labels(forward, 1, alpha[t * size :], like)
        if len(beta):
            _advance_labels(backward, -1, beta[(frames - 1 - t) * size :], like)
    ends = forward.blanks[_LANES + len(classes)], forward.labels[_LANES + len(classes) - 1]
    larger = max(ends)
    return larger if larger == -np.inf else larger + math.log1p(math.exp(min(ends) - larger))


@large_helper
def _subtract_posteriors(
    steps: np.ndarray, classes: np.ndarray, blank: int, blank_emissions: np.ndarray, alpha: np.ndarray,
    beta: np.ndarray, log_p: float, scale: float, grad: np.ndarray,
) -> None:  # fmt: skip
    size = _width(len(classes))
    for t in range(len(steps)):
        posteriors, out, sums = alpha[t * size :], grad[steps[t]], splat(0, alpha)
        for k in range(0, size, _LANES):
            exponent = load(posteriors, k) + load(beta, t * size + k) - log_p
            exponent = where(exponent > 0, 0, exponent)  # Rounding, which for scores such as 1e30 would overflow.
            posterior = cast_vector(exp_nonpositive(cast_vector(exponent, grad)), alpha)
            sums = sums + posterior
            store(posteriors, k, posterior * scale)
        for k in range(len(classes)):
            out[np.uintp(classes[k])] -= posteriors[k]
        if blank_emissions[t] > -np.inf:
            out[blank] -= scale * max(1 - sum_of(sums), 0.0)


@parallel_kernel
def _losses(
    chunk: int, start: int, stop: int, scores: np.ndarray, all_steps: np.ndarray, step_offsets: np.ndarray,
    all_classes: np.ndarray, class_offsets: np.ndarray, blank: int, tables: np.ndarray, frames: np.ndarray,
    states: np.ndarray, scales: np.ndarray, losses: np.ndarray, grad: np.ndarray,
) -> None:  # fmt: skip
    """Chunks take the sequences in turn, which also shares out a batch that is sorted by length."""
    for n in range(chunk, len(losses), len(tables)):
        steps = all_steps[step_offsets[n] : step_offsets[n + 1]]
        classes = all_classes[class_offsets[n] : class_offsets[n + 1]]
        cells, scale = len(steps) * _width(len(classes)), scales[n] if len(scales) else 0.0
        alpha, blank_emissions = tables[chunk][:cells], frames[chunk, 0][: len(steps)]
        beta = tables[chunk][cells : 2 * cells if len(scales) else cells]
        if not _softmax(scores, steps, classes, blank, scale, grad, alpha, blank_emissions, frames[chunk, 1]):
            losses[n] = np.nan
        else:
            for k in range(0, len(beta), _LANES):
                store(beta, k, load(alpha, k))
            losses[n] = 0.0 - _recursion(classes, blank_emissions, alpha, beta, states[chunk], scores)
        if len(scales) and losses[n] < np.inf:
            _subtract_posteriors(steps, classes, blank, blank_emissions, alpha, beta, -losses[n], scale, grad)
        elif len(scales):
            for step in steps:
                for c in range(grad.shape[1]):
                    grad[step, c] = 0 if losses[n] == np.inf else np.nan
        if losses[n] < 0:  # Rounding, if the target is certain.
            losses[n] = 0


@kernel
def _measure(step_offsets: np.ndarray, class_offsets: np.ndarray, largest: np.ndarray) -> int:
    """Find the most frames, the widest row and the largest table of a sequence. Returns the size of all tables."""
    total = 0
    for n in range(len(step_offsets) - 1):
        frames, size = step_offsets[n + 1] - step_offsets[n], _width(class_offsets[n + 1] - class_offsets[n])
        for k, value in enumerate((frames, size, frames * size)):
            largest[k] = max(largest[k], value)
        total += frames * size
    return total


def negative_log_likelihoods(batch: LabelledSteps, blank: int, scales: np.ndarray, grad: np.ndarray) -> np.ndarray:
    """As `SequenceCriterion._losses`. A target of probability 0 gets an infinite loss and a gradient of 0."""
    scores, steps, classes = batch
    losses, largest = np.empty(len(steps)), np.zeros(3, np.int64)
    cost = len(steps.values) * scores.shape[1] + _LABEL_COST * _measure(steps._offsets, classes._offsets, largest)
    # No result depends on the chunks, so there are only as many, each with its workspace, as there are threads.
    chunks = min(chunk_count(len(losses), cost // max(len(losses), 1)), get_num_threads())
    length, size, cells = largest.tolist()
    tables = np.empty((chunks, 2 * cells if len(scales) else cells))
    frames, states = np.empty((chunks, 2, length)), np.empty((chunks, 8, size + 2 * _LANES))
    parallel_for(
        _losses, chunks, chunks, scores, steps.values, steps._offsets, classes.values, classes._offsets, blank, tables,
        frames, states, scales, losses, grad,
    )  # fmt: skip
    return losses
