"""The private contract between a criterion and whatever drives it: a caller, a container, or a training step."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.criteria.totals import Totals
from sparkdl_criteria.runtime import checks
from sparkdl_criteria.runtime.sequences import Sequences

_ONE_COLUMN = np.zeros(1, np.int64)
_UNWEIGHTED = np.empty(0)


class Frame(NamedTuple):
    """What a criterion is told about a batch beside the numbers in it."""

    #: Axis 0 is known to count samples, so a vector is not one unbatched sample.
    batched: bool = False
    #: A weight per sample, or none at all.
    weights: np.ndarray = _UNWEIGHTED
    #: Sample i adds to column `columns[i % len(columns)]` of a table that has `n_columns`.
    columns: np.ndarray = _ONE_COLUMN
    n_columns: int = 1
    #: Targets with this value do not count.
    padding: float | None = None

    def check_samples(self, owner: str, samples: int) -> None:
        """Kernels index the weights by sample."""
        if self.weights is not _UNWEIGHTED and len(self.weights) != samples:
            raise ValueError(f"{owner}: sample_weights has {len(self.weights)} entries for {samples} samples")

    def repeated(self, owner: str, lengths: np.ndarray) -> "Frame":
        """The frame whose samples are the time steps of these samples."""
        self.check_samples(owner, len(lengths))
        return Frame(True, np.repeat(self.weights, lengths) if len(self.weights) else _UNWEIGHTED)

    def taken(self, samples: np.ndarray) -> "Frame":
        """The frame of some of the samples, all in one column."""
        return Frame(True, self.weights[samples] if len(self.weights) else _UNWEIGHTED, padding=self.padding)

    def padding_for(self, target: np.ndarray) -> tuple[bool, float]:
        """Whether there is a mask, and its value as the target's type would have stored it."""
        if self.padding is None:
            return False, 0.0
        with np.errstate(over="ignore"):
            return True, float(target.dtype.type(self.padding)) if target.dtype.kind == "f" else self.padding

    def is_padding(self, target: np.ndarray) -> np.ndarray:
        """For each element of `target`."""
        masked, padding = self.padding_for(target)
        return masked & (np.isnan(target) if np.isnan(padding) else target == padding)


WHOLE = Frame()


def weighted(owner: str, sample_weights: Any, batched: bool = False) -> Frame:
    """The frame of a batch with a user's weights, or without."""
    if sample_weights is None:
        return Frame(batched)
    return Frame(batched, weight_vector(owner, "sample_weights", sample_weights))


def weight_vector(owner: str, name: str, value: Any) -> np.ndarray:
    """A float64 copy of weights that are finite and not negative."""
    weights = checks.floats(owner, name, value, checks.FLOAT64)
    if sum(length != 1 for length in weights.shape) > 1:
        raise ValueError(f"{owner}: {name} has shape {weights.shape}, expected a vector")
    weights = weights.flatten()
    wrong = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if len(wrong):
        raise checks.bad_element(owner, name, weights, wrong[0], "a finite weight of at least 0")
    return weights


class Work(abc.ABC):
    """A criterion bound to one checked batch.

    Making it fills the divisors and counts of `totals`. That comes first because a gradient is scaled by divisors,
    which under `fit` are those of all workers together. `run` then fills the sums.
    """

    #: The input as it will be read: an array, `Sequences`, or a list of them. The gradient has the same form.
    input: Any
    totals: Totals

    @abc.abstractmethod
    def run(self, coefficients: list[np.ndarray] | None = None, gradient: Any = None) -> None:
        """Sum the losses. Given `Totals._coefficients()`, also overwrite all of `gradient`, which is contiguous."""

    def new_gradient(self) -> Any:
        """Uninitialised room for the gradient."""
        return map_arrays(np.empty_like, self.input)


def is_table(value: Any) -> bool:
    """Whether `value` is several arrays (BigDL's table) rather than one array written as nested lists."""
    return isinstance(value, list | tuple) and any(
        isinstance(member, np.ndarray | Sequences) or is_table(member) for member in value
    )


def map_arrays(function: Callable[[np.ndarray], np.ndarray], tree: Any) -> Any:
    """Apply `function` to each array in an array, `Sequences` or nested list of them, keeping the form."""
    if isinstance(tree, np.ndarray):
        return function(tree)
    if isinstance(tree, Sequences):
        return tree._with(function(tree.values))
    return [map_arrays(function, member) for member in tree]


def leaves(tree: Any) -> list[Any]:
    """The members of nested lists, in order."""
    return [leaf for member in tree for leaf in leaves(member)] if isinstance(tree, list | tuple) else [tree]
