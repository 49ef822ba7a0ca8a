"""Cutting a batch of sequences into groups of similar length, and padding a group. It needs only NumPy."""

import itertools
import math

import numpy as np

from sparkdl_criteria.core.sequences import Batch, Sequences

# A call of a module costs about as much as this many more steps, since it reads all weights once. It was chosen on
# all-MiniLM-L6-v2 with one thread; half and twice as much are no faster.
_STEPS_PER_CALL = 40
# Without a backward pass, a call is limited to about this many steps, which bounds the memory of its activations.
_MAX_STEPS_WITHOUT_GRAD = 2048


def by_length(lengths: np.ndarray, padded: np.ndarray, needs_grad: bool) -> list[np.ndarray]:
    """The rows of each group, shortest first.

    `lengths` is [inputs, rows], and `padded` says for each input whether it may be padded. Those that may have the
    lengths of the first. The rows of a group are equally long in all other inputs, and empty rows stay apart.
    """
    lead = lengths[0]
    keys = np.concatenate([lengths[~padded], [lead > 0]])
    order = np.lexsort([lead, *keys])
    runs = np.split(order, 1 + np.flatnonzero(np.diff(keys[:, order]).any(axis=0)))
    groups = [group for run in runs for group in np.split(run, _cheapest_cuts(lead[run]))]
    if needs_grad:
        return groups
    return [part for group in groups for part in split(group, int(lead[group[-1]]))]


def split(rows: np.ndarray, length: int) -> list[np.ndarray]:
    """Rows of one length, in parts for calls without a backward pass."""
    return np.array_split(rows, min(max(math.ceil(len(rows) * length / _MAX_STEPS_WITHOUT_GRAD), 1), len(rows)))


def even_shares(lengths: np.ndarray, workers: int) -> np.ndarray:
    """For sorted lengths, where each worker's rows start and where the last one's end, so that they cost the same."""
    parts = np.split(lengths, _cheapest_cuts(lengths))
    costs = np.concatenate([np.full(len(part), part[-1] + _STEPS_PER_CALL / len(part)) for part in parts])
    middles = np.cumsum(costs) - costs / 2
    return np.searchsorted(middles, costs.sum() * np.arange(workers + 1) / workers)


def _cheapest_cuts(lengths: np.ndarray) -> list[int]:
    """Where to cut sorted lengths so that the padded steps and the calls cost least, by dynamic programming."""
    bounds = np.concatenate([[0], 1 + np.flatnonzero(np.diff(lengths)), [len(lengths)]])
    costs, starts = np.zeros(len(bounds), np.int64), [0]
    for end, bound in itertools.islice(enumerate(bounds), 1, None):
        options = costs[:end] + (bound - bounds[:end]) * lengths[bound - 1]
        starts.append(int(options.argmin()))
        costs[end] = options[starts[-1]] + _STEPS_PER_CALL
    cuts, end = [], starts[-1]
    while end:
        cuts.append(int(bounds[end]))
        end = starts[end]
    return cuts[::-1]


def real_steps(lengths: np.ndarray) -> np.ndarray:
    """For rows padded on the right, [rows, longest] and true where a step is real."""
    return np.arange(lengths.max(initial=0)) < lengths[:, None]


def take(batch: Batch, rows: np.ndarray, padding: float = 0) -> np.ndarray:
    """Some rows as a new array, padded on the right if they are sequences."""
    if isinstance(batch, np.ndarray):
        return batch[rows]
    real, positions = _positions(batch, rows)
    dtype = np.result_type(batch.values.dtype, np.min_scalar_type(padding))
    padded = np.full((*real.shape, *batch.values.shape[1:]), padding, dtype)
    padded[real] = batch.values[positions]
    return padded


def put(batch: Batch, rows: np.ndarray, padded: np.ndarray) -> None:
    """The inverse of `take`."""
    if isinstance(batch, np.ndarray):
        batch[rows] = padded
    else:
        real, positions = _positions(batch, rows)
        batch.values[positions] = padded[real]


def _positions(batch: Sequences, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    starts = batch._offsets[rows]
    real = real_steps(batch._offsets[rows + 1] - starts)
    return real, (starts[:, None] + np.arange(real.shape[1]))[real]
