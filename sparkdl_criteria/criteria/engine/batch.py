"""The private contract between a criterion and whatever drives it: a caller, a container, or a training step."""

import importlib.util
from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.backend.cuda import require_cuda
from sparkdl_criteria.backend.jit import helper, kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.collective import SINGLE_WORKER, Collective
from sparkdl_criteria.core.tables import leaves

_ONE_COLUMN = np.zeros(1, np.int64)
_UNWEIGHTED = np.empty(0)
_PER_SAMPLE = -1


@helper
def is_padding(value: Any, padding: float) -> bool:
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
    """What a criterion is told about a batch beside the numbers in it."""

    #: Axis 0 is known to count samples, so a vector is not one unbatched sample.
    batched: bool = False
    #: A weight per sample, or none at all.
    weights: np.ndarray = _UNWEIGHTED
    #: Sample i adds to column `columns[i % len(columns)]` of a table that has `n_columns`. Columns are the groups of
    #: the caller, and inside a time-distributed criterion the time steps of those groups.
    columns: np.ndarray = _ONE_COLUMN
    n_columns: int = 1
    #: Targets with this value do not count.
    padding: float | None = None
    gpu: int | None = None
    collective: Collective = SINGLE_WORKER

    def sized(self, owner: str, samples: int) -> "BatchInfo":
        """This frame, checked against the number of samples, which only the criterion can tell."""
        if self.weights is not _UNWEIGHTED and len(self.weights) != samples:
            raise ValueError(f"{owner}: sample_weights has {len(self.weights)} entries for {samples} samples")
        return self._replace(columns=np.arange(samples), n_columns=samples) if self.n_columns == _PER_SAMPLE else self

    def each_column(self, samples: int) -> np.ndarray:
        """The column of every sample."""
        return self.columns[np.arange(samples) % max(len(self.columns), 1)]

    def column_weights(self, samples: int) -> np.ndarray:
        """The summed weight of the samples of each column."""
        if self.n_columns == 1:
            return np.array([self.weights.sum() if len(self.weights) else samples])
        return np.bincount(self.each_column(samples), self.weights if len(self.weights) else None, self.n_columns)

    def repeated(self, owner: str, lengths: np.ndarray) -> "BatchInfo":
        """The frame whose samples are the time steps of these samples."""
        frame = self.sized(owner, len(lengths))
        weights = np.repeat(frame.weights, lengths) if len(frame.weights) else _UNWEIGHTED
        columns = _ONE_COLUMN if frame.n_columns == 1 else np.repeat(frame.each_column(len(lengths)), lengths)
        return BatchInfo(True, weights, columns, frame.n_columns)

    def taken(self, samples: np.ndarray) -> "BatchInfo":
        """The frame of some of the samples."""
        weights = self.weights[samples] if len(self.weights) else _UNWEIGHTED
        return BatchInfo(True, weights, self.columns[samples % max(len(self.columns), 1)], self.n_columns, self.padding)

    def in_one_column(self) -> "BatchInfo":
        """The same samples, not told apart."""
        return self._replace(columns=_ONE_COLUMN, n_columns=1)

    def padding_for(self, target: np.ndarray) -> tuple[bool, float]:
        """Whether there is a mask, and its value as the target's type would have stored it."""
        if self.padding is None:
            return False, 0.0
        if target.dtype.kind != "f":
            return True, self.padding
        with np.errstate(over="ignore"):
            return True, float(target.dtype.type(self.padding))

    def is_padding(self, target: np.ndarray) -> np.ndarray:
        """For each element of `target`."""
        masked, padding = self.padding_for(target)
        return masked & (np.isnan(target) if np.isnan(padding) else target == padding)

    def unpadded(self, target: Any, samples: int) -> np.ndarray:
        """For each sample, whether any of its targets is not padding."""
        kept = np.full(samples, self.padding is None)
        for array in leaves(target) if samples and self.padding is not None else ():
            _mark_unpadded(array.reshape(samples, -1), self.padding_for(array)[1], kept)
        return kept

    def masking_samples(self, target: Any, samples: int) -> "BatchInfo":
        """This frame for a criterion that reads whole rows: in place of a mask, padded samples have weight 0."""
        if self.padding is None:
            return self
        kept = self.unpadded(target, samples)
        return self._replace(weights=kept * (self.weights if len(self.weights) else 1.0), padding=None)


WHOLE = BatchInfo()
#: A column for each sample.
EACH = BatchInfo(n_columns=_PER_SAMPLE)


def weighted(owner: str, sample_weights: Any, batched: bool = False) -> BatchInfo:
    """The frame of a batch with a user's weights, or without."""
    if sample_weights is None:
        return BatchInfo(batched)
    return BatchInfo(batched, weight_vector(owner, "sample_weights", sample_weights))


def rows_info(
    owner: str, weights: np.ndarray | None, groups: np.ndarray | None, gpu: int | None, collective: Collective
) -> BatchInfo:
    """The info of rows of a DataFrame. Given `groups`, a number for each row, the totals keep the groups apart."""
    info = weighted(owner, weights, True)._replace(gpu=gpu, collective=collective)
    return info if groups is None else info._replace(columns=groups, n_columns=int(groups.max(initial=0)) + 1)


def weight_array(owner: str, name: str, value: Any) -> np.ndarray:
    """A float64 copy of weights that are finite and not negative."""
    weights = checks.floats(owner, name, value, checks.FLOAT64).copy()
    wrong = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if len(wrong):
        raise checks.bad_element(owner, name, weights, wrong[0], "a finite weight of at least 0")
    return weights


def weight_vector(owner: str, name: str, value: Any) -> np.ndarray:
    """A `weight_array` of one axis."""
    weights = weight_array(owner, name, value)
    if sum(length != 1 for length in weights.shape) > 1:
        raise ValueError(f"{owner}: {name} has shape {weights.shape}, expected a vector")
    return weights.ravel()


def cuda_binding(owner: str) -> Any:
    """The module `cuda.binding`, which is imported only now."""
    require_cuda(owner)
    return importlib.import_module("sparkdl_criteria.criteria.engine.cuda.binding")
