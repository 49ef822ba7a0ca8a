"""How many positives and negatives have each score, in bounded memory, whatever the order in which they are added.

A histogram has a column for each bin, in the order of the scores. Each different score has its own bin until there are
more than `MAX_BINS`. Then scores that agree in all but their last few bits share a bin, and as few bits are dropped as
will do. So the bins are finest wherever the scores happen to lie. More scores never need fewer bits dropped, and that
is why the histogram of a union does not depend on its parts.
"""

import numpy as np

#: The rows of a histogram. SCORE is the lowest in the bin. DROPPED is 0 if all its scores are equal, and otherwise one
#: more than the number of bits that were dropped.
SCORE, POSITIVES, NEGATIVES, DROPPED = range(4)
MAX_BINS = 1 << 17

_MAGNITUDE = np.int64(2**63 - 1)
_BITS_OF_HALF = np.float64(0.5).view(np.int64)


def unsorted(scores: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """A bin for each score, as a part for `merged`."""
    return np.array([scores, positives, negatives, np.zeros(len(scores))], np.float64)


def merged(parts: list[np.ndarray]) -> np.ndarray:
    """The histogram of all parts."""
    bins = np.hstack(parts)
    bins = bins.take(bins[SCORE].argsort(), axis=1)
    differs = bins[SCORE, 1:] != bins[SCORE, :-1]
    dropped, is_new = int(bins[DROPPED].max(initial=0)), differs
    if dropped or np.count_nonzero(differs) >= MAX_BINS:
        keys = _keys(bins[SCORE])
        changes = (keys[1:] ^ keys[:-1]).view(np.uint64)
        shift = max(dropped - 1, 0)
        if len(changes) >= MAX_BINS:
            shift = max(shift, int(np.partition(changes, -MAX_BINS)[-MAX_BINS]).bit_length())
        dropped, is_new = shift + 1, changes >= np.uint64(1 << shift)
    if is_new.all():
        bins[DROPPED, bins[DROPPED] > 0] = dropped
        return bins
    starts = np.append(0, np.flatnonzero(is_new) + 1)
    lowest, highest = bins[SCORE].take(starts), bins[SCORE].take(np.append(starts[1:], bins.shape[1]) - 1)
    places = np.append(0, is_new.cumsum())
    positives, negatives, was_mixed = (np.bincount(places, row) for row in bins[POSITIVES:])
    return np.array([lowest, positives, negatives, dropped * ((lowest != highest) | (was_mixed > 0))])


def _keys(scores: np.ndarray) -> np.ndarray:
    """Integers in the order of sorted scores. They are as fine near 1 as near 0, since probabilities crowd at both."""
    upper = np.searchsorted(scores, 0.5, side="right")
    return np.append(_ordered_bits(scores[:upper]), _BITS_OF_HALF + _ordered_bits(scores[upper:] - 1))


def _ordered_bits(values: np.ndarray) -> np.ndarray:
    """Without their last bit, so that the two ranges of `_keys` fit into one integer."""
    magnitudes = (values.view(np.int64) & _MAGNITUDE) >> 1
    return np.where(values < 0, -magnitudes, magnitudes)
