"""The forward-backward and Viterbi algorithms of a linear-chain CRF, in float64, with vectors along the tags.

The forward pass keeps probabilities that are scaled to add up to 1 at each step, so a step is a product of a vector
and a matrix. With E = exp(transitions - their maximum) and e = exp(scores - their maximum):

    prior[t] = alpha[t - 1] @ E        alpha[t] = prior[t] * e[t] / sum(prior[t] * e[t])

Underflow cannot hurt while every prior is at least `_MIN_PRIOR`. The sum is then at least that too, since some e is 1,
so underflow takes less than 1e-207 from an alpha, which is nothing beside the next priors. A sequence in which a prior
is smaller is computed again with logarithms, which takes an exp for each pair of tags.

The backward pass turns alpha into the marginals p, in place. The marginal of the pair (i at t - 1, j at t) is
alpha[t - 1, i] * E[i, j] * p[t, j] / prior[t, j], and p[t - 1] is the sum of those over j.
"""

import math
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend.jit import helper, large_helper
from sparkdl_criteria.backend.parallel import chunk_count, parallel_for
from sparkdl_criteria.backend.simd.vector_math import exp_nonpositive
from sparkdl_criteria.backend.simd.vectors import load, max_of, splat, store, sum_of, where
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core.sequences import Sequences
from sparkdl_criteria.criteria.engine.sequence_labels import LabelledSteps

# The float64 numbers in a vector. Rows of tags are filled up to a multiple of it, with tags that no path may take.
_LANES = 8
_MIN_PRIOR = 1e-100
# Viterbi reads infinite scores as this large, so that it finds a well-formed path even if each has a score of -inf.
_MAX_SCORE = 1e100
# Each chunk has its own sums for the transitions. All of them together hold no more numbers than this.
_MAX_SUMS = 1 << 23


class Chain(NamedTuple):
    """The weights, with -inf for what is ruled out. Matrices are flat, with rows as long as `start`."""

    n_tags: int
    transitions: np.ndarray
    start: np.ndarray
    end: np.ndarray

    @classmethod
    def of(cls, transitions: np.ndarray, start: np.ndarray, end: np.ndarray) -> "Chain":
        """From weights of any float type."""
        n_tags = len(start)
        rows = np.full((n_tags + 2, -(-n_tags // _LANES) * _LANES), -np.inf)
        rows[:-2, :n_tags], rows[-2, :n_tags], rows[-1, :n_tags] = transitions, start, end
        return cls(n_tags, rows[:-2].ravel(), rows[-2], rows[-1])


class _Factors(NamedTuple):
    """exp(transitions - shift), and its transpose."""

    shift: float
    forward: np.ndarray
    backward: np.ndarray


@helper
def _row_max(row: np.ndarray) -> float:
    best = load(row, 0)
    for j in range(_LANES, len(row), _LANES):
        best = where(load(row, j) > best, load(row, j), best)
    return max_of(best)


@helper
def _column_sums(vector: np.ndarray, matrix: np.ndarray, n_tags: int, j: int) -> np.ndarray:
    """One vector of `vector @ matrix`, from column j on. There are two sums so that neither waits for the other."""
    size, even, odd = len(vector), splat(0, matrix), splat(0, matrix)
    for i in range(0, n_tags - 1, 2):
        even = even + load(matrix, i * size + j) * vector[np.uintp(i)]
        odd = odd + load(matrix, (i + 1) * size + j) * vector[np.uintp(i + 1)]
    if n_tags % 2:
        even = even + load(matrix, (n_tags - 1) * size + j) * vector[n_tags - 1]
    return even + odd


@helper
def _column_maxima(vector: np.ndarray, matrix: np.ndarray, n_tags: int, j: int) -> np.ndarray:
    """The same for the largest of `vector[i] + matrix[i]`."""
    best = splat(-np.inf, matrix)
    for i in range(n_tags):
        total = load(matrix, i * len(vector) + j) + vector[np.uintp(i)]
        best = where(total > best, total, best)
    return best


@helper
def _add_ends(chain: Chain, table: np.ndarray) -> None:
    for j in range(chain.n_tags):
        table[0, j] += chain.start[j]
        table[len(table) - 1, j] += chain.end[j]


@large_helper
def _read_scores(scores: np.ndarray, steps: np.ndarray, classes: np.ndarray, chain: Chain, table: np.ndarray) -> float:
    """Fill `table` with each step's scores less their maximum, start and end included. Returns the path's sum."""
    for t in range(len(steps)):
        source, row = scores[steps[t]], table[t]
        store(row, len(row) - _LANES, splat(-np.inf, row))
        for j in range(chain.n_tags):
            row[j] = source[j]
    _add_ends(chain, table)
    total = 0.0
    for t in range(len(steps)):
        row = table[t]
        peak = _row_max(row)
        total += row[classes[t]] - peak
        for j in range(0, len(row), _LANES):
            store(row, j, load(row, j) - peak)
    return total


@large_helper
def _forward(n_tags: int, factors: _Factors, alpha: np.ndarray, priors: np.ndarray) -> float:
    """Turn the scores in `alpha` into alpha. Returns the log of the sum over all paths, or NaN if it is not safe."""
    size, log_sum, scores = alpha.shape[1], 0.0, alpha.reshape(alpha.size)
    for j in range(0, len(scores), _LANES):
        store(scores, j, exp_nonpositive(load(scores, j)))
    for t in range(len(alpha)):
        row, prior, sums = alpha[t], priors[t], splat(0, scores)
        for j in range(0, size, _LANES):
            reached = _column_sums(alpha[t - 1], factors.forward, n_tags, j) if t else splat(1, scores)
            store(prior, j, reached)
            store(row, j, load(row, j) * reached)
            sums = sums + load(row, j)
        total, unsafe = sum_of(sums), False
        for j in range(0, size, _LANES):
            store(row, j, load(row, j) * (1 / total))
        for j in range(n_tags):
            unsafe |= prior[j] < _MIN_PRIOR
        if unsafe:
            return np.nan
        log_sum += math.log(total)
    return log_sum


@large_helper
def _backward(
    n_tags: int, factors: _Factors, alpha: np.ndarray, priors: np.ndarray, scale: float, pairs: np.ndarray
) -> None:
    """Turn alpha into the marginals. Add to `pairs` the scaled marginals of pairs, which still lack their factor E."""
    size = alpha.shape[1]
    for t in range(len(alpha) - 1, 0, -1):
        ratios, before = priors[t], alpha[t - 1]
        for j in range(0, size, _LANES):
            prior = load(ratios, j)
            ratio = load(alpha[t], j) / where(prior < _MIN_PRIOR, 1.0, prior)  # The tags that fill the row have 0 / 0.
            store(ratios, j, ratio)
            ratio = ratio * scale
            for i in range(n_tags):
                store(pairs, i * size + j, load(pairs, i * size + j) + ratio * before[np.uintp(i)])
        for j in range(0, size, _LANES):
            store(before, j, load(before, j) * _column_sums(ratios, factors.backward, n_tags, j))


@large_helper
def _log_forward(chain: Chain, shift: float, alpha: np.ndarray, priors: np.ndarray) -> float:
    """`_forward` with the logarithms of alpha and of the priors, but for the last alpha."""
    size, log_sum = alpha.shape[1], 0.0
    for t in range(1, len(alpha)):
        before, row, prior = alpha[t - 1], alpha[t], priors[t]
        for j in range(0, size, _LANES):
            peak, sums = _column_maxima(before, chain.transitions, chain.n_tags, j), splat(0, row)
            peak = where(peak != -np.inf, peak, splat(0, row))
            for i in range(chain.n_tags):
                sums = sums + exp_nonpositive(load(chain.transitions, i * size + j) + before[i] - peak)
            store(prior, j, sums)
            store(priors[0], j, peak)
        for j in range(size):
            prior[j] = math.log(prior[j]) + priors[0, j]
            row[j] += prior[j]
        largest = _row_max(row)
        if largest == -np.inf:
            return np.nan
        for j in range(size):
            row[j] -= largest
        log_sum += largest - shift
    last, total = alpha[len(alpha) - 1], 0.0
    for j in range(size):
        last[j] = math.exp(last[j])
        total += last[j]
    for j in range(size):
        last[j] /= total
    return log_sum + math.log(total)


@large_helper
def _log_backward(chain: Chain, alpha: np.ndarray, priors: np.ndarray, scale: float, pairs: np.ndarray) -> None:
    """`_backward` after `_log_forward`. It adds the whole marginals to `pairs`."""
    size = alpha.shape[1]
    for t in range(len(alpha) - 1, 0, -1):
        before = alpha[t - 1]
        for i in range(size):
            sums = splat(0, before)
            for j in range(0, size if i < chain.n_tags else 0, _LANES):
                prior = load(priors[t], j)
                prior = where(prior != -np.inf, prior, splat(0, before))
                pair = exp_nonpositive(load(chain.transitions, i * size + j) + before[i] - prior) * load(alpha[t], j)
                store(pairs, i * size + j, load(pairs, i * size + j) + pair * scale)
                sums = sums + pair
            before[i] = sum_of(sums)


@helper
def _chunk_rows(chunk: int, first_step: int, longest: int) -> int:
    """Where a chunk's rows of the workspace start. It needs no more than its own steps, nor than the longest row."""
    return min(first_step, chunk * longest)


@parallel_kernel
def _losses(
    chunk: int, start: int, stop: int, scores: np.ndarray, all_steps: np.ndarray, all_classes: np.ndarray,
    offsets: np.ndarray, chain: Chain, factors: _Factors, workspace: np.ndarray, longest: int, scales: np.ndarray,
    losses: np.ndarray, grad: np.ndarray, sums: np.ndarray,
) -> None:  # fmt: skip
    """`sums[chunk]` gets the pairs of `_backward`, and the rest of the gradient of transitions, start and end."""
    n_tags, size, at = chain.n_tags, len(chain.start), _chunk_rows(chunk, offsets[start], longest)
    for k in range(start, stop):
        steps, classes = all_steps[offsets[k] : offsets[k + 1]], all_classes[offsets[k] : offsets[k + 1]]
        if not len(steps):
            continue
        alpha, priors = workspace[0][at : at + len(steps)], workspace[1][at : at + len(steps)]
        path = _read_scores(scores, steps, classes, chain, alpha)
        log_sum = _forward(n_tags, factors, alpha, priors)
        in_logs = log_sum != log_sum
        if in_logs:
            _read_scores(scores, steps, classes, chain, alpha)
            log_sum = _log_forward(chain, factors.shift, alpha, priors)
        for t in range(1, len(steps)):
            path += chain.transitions[classes[t - 1] * size + classes[t]] - factors.shift
        losses[k] = 0.0 if log_sum < path else log_sum - path
        if not len(scales):
            continue
        scale, weight_grads = scales[k], sums[chunk, 1]
        if in_logs:
            _log_backward(chain, alpha, priors, scale, weight_grads)
        else:
            _backward(n_tags, factors, alpha, priors, scale, sums[chunk, 0])
        for t in range(len(steps)):
            marginals, out = alpha[t], grad[steps[t]]
            marginals[classes[t]] -= 1 if log_sum == log_sum else np.nan
            for j in range(n_tags):
                out[j] = scale * marginals[j]
            if t:
                weight_grads[classes[t - 1] * size + classes[t]] -= scale
        for j in range(n_tags):
            weight_grads[n_tags * size + j] += scale * alpha[0, j]
            weight_grads[(n_tags + 1) * size + j] += scale * alpha[len(steps) - 1, j]


@parallel_kernel
def _viterbi(
    chunk: int, start: int, stop: int, scores: np.ndarray, all_steps: np.ndarray, offsets: np.ndarray, chain: Chain,
    workspace: np.ndarray, longest: int, all_classes: np.ndarray,
) -> int:  # fmt: skip
    """Returns 1 + the index of a step that holds NaN, or 0.

    No pointers are kept. Finding the best tag before a known one again takes a column of the matrix, not all of it.
    """
    n_tags, size, at = chain.n_tags, len(chain.start), _chunk_rows(chunk, offsets[start], longest)
    for k in range(start, stop):
        steps, classes = all_steps[offsets[k] : offsets[k + 1]], all_classes[offsets[k] : offsets[k + 1]]
        if not len(steps):
            continue
        best = workspace[0][at : at + len(steps)]
        for t in range(len(steps)):
            source, row, has_nan = scores[steps[t]], best[t], False
            store(row, size - _LANES, splat(-np.inf, row))
            for j in range(n_tags):
                has_nan |= source[j] != source[j]
                row[j] = min(max(np.float64(source[j]), -_MAX_SCORE), _MAX_SCORE)
            if has_nan:
                return steps[t] + 1
        for t in range(len(steps)):  # Or one huge score would round away all differences after it.
            peak = _row_max(best[t])
            for j in range(0, size, _LANES):
                store(best[t], j, load(best[t], j) - peak)
        _add_ends(chain, best)
        for t in range(1, len(steps)):
            for j in range(0, size, _LANES):
                store(best[t], j, load(best[t], j) + _column_maxima(best[t - 1], chain.transitions, n_tags, j))
        tag = -1
        for t in range(len(steps) - 1, -1, -1):
            row, highest, winner = best[t], -np.inf, 0
            for i in range(n_tags):
                total = row[i] + (chain.transitions[np.uintp(i * size + tag)] if tag >= 0 else 0.0)
                winner, highest = (i, total) if total > highest else (winner, highest)
            classes[t] = tag = winner
    return 0


def negative_log_likelihoods(
    chain: Chain, batch: LabelledSteps, scales: np.ndarray, grad: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """As `SequenceCriterion._losses`. If there are `scales`, it also gives the gradients of the three weights."""
    n_tags, size, steps = chain.n_tags, len(chain.start), batch.steps
    shift = float(chain.transitions.max())
    shift = shift if math.isfinite(shift) else 0.0
    with np.errstate(over="ignore", under="ignore"):
        forward = np.exp(chain.transitions - shift).reshape(n_tags, size)
    backward = np.zeros((n_tags, size))
    backward[:, :n_tags] = forward[:, :n_tags].T
    chunks, longest, workspace = _plan(chain, steps, 2)
    losses, sums = np.zeros(len(steps)), np.zeros((chunks if len(scales) else 0, 2, (n_tags + 2) * size))
    parallel_for(
        _losses, len(steps), chunks, batch.scores, steps.values, batch.classes.values, steps._offsets, chain,
        _Factors(shift, forward.ravel(), backward.ravel()), workspace, longest, scales, losses, grad, sums,
    )  # fmt: skip
    if not len(scales):
        return losses, []
    with np.errstate(all="ignore"):
        pairs, grads = sums.sum(axis=0).reshape(2, n_tags + 2, size)[..., :n_tags]
        return losses, [grads[:-2] + pairs[:-2] * forward[:, :n_tags], grads[-2], grads[-1]]


def best_paths(chain: Chain, scores: np.ndarray, steps: Sequences) -> tuple[np.ndarray, int]:
    """The class of each of `steps` on the best path, and the index of a step that holds NaN or else -1."""
    classes, (chunks, longest, workspace) = np.empty(len(steps.values), np.int64), _plan(chain, steps, 1)
    arguments = scores, steps.values, steps._offsets, chain, workspace, longest, classes
    return classes, parallel_for(_viterbi, len(steps), chunks, *arguments) - 1


def _plan(chain: Chain, steps: Sequences, tables: int) -> tuple[int, int, np.ndarray]:
    """The number of chunks, the longest length, and the workspace. The number of threads has no part in them."""
    longest, pairs = int(steps.lengths.max(initial=0)), len(chain.transitions)
    chunks = chunk_count(len(steps), len(steps.values) * pairs // max(len(steps), 1))
    chunks = max(min(chunks, _MAX_SUMS // (2 * pairs)), 1)
    return chunks, longest, np.empty((tables, min(len(steps.values), chunks * longest), len(chain.start)))
