"""What a criterion is told about a batch beside its input and target: weights, segments, padding and workers."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.backend.jit import helper, kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.collective import SINGLE_WORKER, Collective
from sparkdl_criteria.core.tables import Activity, leaves

_ONE_SEGMENT = np.zeros(1, np.int64)
_UNWEIGHTED = np.empty(0)
# In place of a number of segments, until the criterion has found the number of samples.
_ONE_PER_SAMPLE = -1


@helper
def is_padding(value: float, padding: float) -> bool:
    """Equality, with NaN equal to NaN."""
    return (value == padding) | ((value != value) & (padding != padding))


@kernel
def _mark_unpadded(rows: np.ndarray, padding: float, kept: np.ndarray) -> None:
    for k in range(len(rows)):
        for value in rows[k]:
            if not is_padding(value, padding):
                kept[k] = True
                break


class BatchInfo(NamedTuple):
    """The context of a criterion.

    Losses are summed by segment, as in `segment_sum`. A segment is one of the caller's groups, or inside a
    time-distributed criterion one time step of a group. Usually the whole batch is one segment.
    """

    #: Axis 0 is known to count samples, so a vector is not one unbatched sample.
    batched: bool = False
    #: A weight for each sample, or an empty array.
    weights: np.ndarray = _UNWEIGHTED
    #: Sample i belongs to segment `segments[i % len(segments)]`, out of `n_segments`.
    segments: np.ndarray = _ONE_SEGMENT
    n_segments: int = 1
    #: Targets with this value do not count.
    padding: float | None = None
    #: The workers that hold the rest of the batch.
    collective: Collective = SINGLE_WORKER
    #: The GPU to which a batch in host memory is to be copied.
    gpu: int | None = None

    def for_samples(self, owner: str, samples: int) -> "BatchInfo":
        """This info, checked against the number of samples, which only the criterion can tell."""
        if self.weights is not _UNWEIGHTED and len(self.weights) != samples:
            raise ValueError(f"{owner}: sample_weights has {len(self.weights)} entries for {samples} samples")
        if self.n_segments == _ONE_PER_SAMPLE:
            return self._replace(segments=np.arange(samples), n_segments=samples)
        return self

    def segment_ids(self, samples: int) -> np.ndarray:
        """The segment of every sample."""
        return np.tile(self.segments, -(-samples // max(len(self.segments), 1)))[:samples]

    def segment_weights(self, samples: int) -> np.ndarray:
        """The summed weight of the samples of each segment."""
        if self.n_segments == 1:
            return np.array([self.weights.sum() if len(self.weights) else samples])
        return np.bincount(self.segment_ids(samples), self.weights if len(self.weights) else None, self.n_segments)

    def for_steps(self, owner: str, lengths: np.ndarray) -> "BatchInfo":
        """The info of a batch whose samples are the time steps of these samples."""
        info = self.for_samples(owner, len(lengths))
        weights = np.repeat(info.weights, lengths) if len(info.weights) else _UNWEIGHTED
        segments = _ONE_SEGMENT if info.n_segments == 1 else np.repeat(info.segment_ids(len(lengths)), lengths)
        return BatchInfo(True, weights, segments, info.n_segments, None, self.collective)

    def subset(self, samples: np.ndarray) -> "BatchInfo":
        """The info of the samples with these indices."""
        weights = self.weights[samples] if len(self.weights) else _UNWEIGHTED
        segments = self.segments[samples % max(len(self.segments), 1)]
        return self._replace(batched=True, weights=weights, segments=segments)

    def padding_for(self, target: np.ndarray) -> tuple[bool, float]:
        """Whether there is a mask, and its padding value as the target's dtype would have stored it."""
        if self.padding is None:
            return False, 0.0
        if target.dtype.kind != "f":
            return True, self.padding
        with np.errstate(over="ignore"):
            return True, float(target.dtype.type(self.padding))

    def is_padding(self, target: np.ndarray) -> np.ndarray:
        """For each element of `target`, whether it is padding."""
        masked, padding = self.padding_for(target)
        return masked & (np.isnan(target) if np.isnan(padding) else target == padding)

    def unpadded(self, target: "Activity | None", samples: int) -> np.ndarray:
        """For each sample, whether any of its targets is not padding."""
        kept = np.full(samples, self.padding is None)
        for array in leaves(target) if samples and self.padding is not None else ():
            _mark_unpadded(array.reshape(samples, -1), self.padding_for(array)[1], kept)
        return kept

    def with_padding_as_weights(self, target: Activity, samples: int) -> "BatchInfo":
        """For a criterion that reads whole rows: in place of a mask, samples that are all padding get weight 0."""
        if self.padding is None:
            return self
        kept = self.unpadded(target, samples)
        return self._replace(weights=kept * (self.weights if len(self.weights) else 1.0), padding=None)


WHOLE_BATCH = BatchInfo()
#: Each sample is a segment.
PER_SAMPLE = BatchInfo(n_segments=_ONE_PER_SAMPLE)


def weighted(owner: str, sample_weights: ArrayLike | None, batched: bool = False) -> BatchInfo:
    """The info of a batch with a user's weights, or without."""
    if sample_weights is None:
        return BatchInfo(batched)
    return BatchInfo(batched, weight_vector(owner, "sample_weights", sample_weights))


def rows_info(
    owner: str, weights: np.ndarray | None, groups: np.ndarray | None, gpu: int | None, collective: Collective
) -> BatchInfo:
    """The info of rows of a DataFrame. Given `groups`, a number for each row, the totals keep the groups apart."""
    info = weighted(owner, weights, True)._replace(gpu=gpu, collective=collective)
    return info if groups is None else info._replace(segments=groups, n_segments=int(groups.max(initial=0)) + 1)


def weight_array(owner: str, name: str, value: ArrayLike) -> np.ndarray:
    """A float64 copy of weights, which must be finite and not negative."""
    weights = checks.floats(owner, name, value, checks.FLOAT64).copy()
    wrong = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if len(wrong):
        raise checks.bad_element(owner, name, weights, wrong[0], "a finite weight of at least 0")
    return weights


def weight_vector(owner: str, name: str, value: ArrayLike) -> np.ndarray:
    """A `weight_array` of one axis."""
    weights = weight_array(owner, name, value)
    if sum(length != 1 for length in weights.shape) > 1:
        raise ValueError(f"{owner}: {name} has shape {weights.shape}, expected a vector")
    return weights.ravel()
