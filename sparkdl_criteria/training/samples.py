"""Rows of a table as arrays: what `evaluate`, `predict` and `fit` hand to models and criteria."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.collective import SINGLE_WORKER, Collective
from sparkdl_criteria.core.sequences import Batch, Sequences, values_of
from sparkdl_criteria.core.tables import leaves, map_leaves
from sparkdl_criteria.criteria.engine.base import Criterion, bind
from sparkdl_criteria.criteria.engine.batch import rows_info
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss

# An origin is a row's partition above these bits and its number within the partition below them.
ROW_BITS = 33
# Rows are scored in pieces of about this many input numbers, which bounds what the layers allocate.
PIECE = 1 << 15
MODEL_OUTPUT = "the model's output"


class Roles(NamedTuple):
    """The user's names for the columns. A list of names, or of such lists, stands for a table of arrays."""

    input: str | list[Any]
    target: str | list[Any] | None = None
    weight: str | None = None

    @property
    def names(self) -> list[str]:
        """All columns in order: inputs, targets, weight."""
        return leaves(self)


class Samples(NamedTuple):
    """Some rows. A column of numbers is a vector and a column of arrays is `Sequences`."""

    roles: Roles
    columns: list[Batch]
    origins: np.ndarray

    @property
    def input(self) -> Any:
        """Rectangular if the rows are equally long, else `Sequences`."""
        return self._role(0)

    @property
    def target(self) -> Any:
        """In the same form, or None if there is none."""
        return self._role(1)

    @property
    def weights(self) -> np.ndarray | None:
        """How many times each row counts, or None for once. `bind` checks them."""
        return None if self.roles.weight is None else np.asarray(self.columns[-1], np.float64)

    @property
    def is_blank(self) -> bool:
        """Whether there are no rows, or only empty sequences whose steps' shape is unknown and would fail checks."""
        data = [values_of(column) for column in self.columns[: len(self.columns) - (self.roles.weight is not None)]]
        return not len(self.origins) or (not any(own.size for own in data) and any(own.ndim > 1 for own in data))

    def bind(
        self,
        criterion: Criterion,
        output: Any,
        groups: np.ndarray | None = None,
        gpu: int | None = None,
        collective: Collective = SINGLE_WORKER,
    ) -> BoundLoss:
        """Bind `criterion` to `output` and to these rows' targets and weights. The totals keep `groups` apart."""
        return bind(criterion, output, self.target, rows_info(criterion._name, self.weights, groups, gpu, collective))

    def pieces(self, size: Callable[[], int] = lambda: PIECE) -> Iterator["Samples"]:
        """Runs of whole rows, each with about `size()` numbers in the first column."""
        first, rows, start = self.columns[0], len(self.origins), 0
        offsets = (first._offsets if isinstance(first, Sequences) else np.arange(rows + 1)) * values_of(first)[:1].size
        while start < rows:
            stop = max(int(np.searchsorted(offsets, offsets[start] + size(), side="right")) - 1, start + 1)
            yield Samples(self.roles, [_slice(own, start, stop) for own in self.columns], self.origins[start:stop])
            start = stop

    @contextlib.contextmanager
    def naming_rows(self, after_model: bool = False) -> Iterator[None]:
        """Restate a complaint about a position in this batch as one about a column and a row of the table.

        `after_model` says that the input is the model's output, for which no column is to blame.
        """
        try:
            yield
        except checks.BadElement as error:
            name, roles = error.name, self.roles._replace(input=MODEL_OUTPUT) if after_model else self.roles
            for word, role in zip(("input", "target", "sample_weights"), roles, strict=True):
                for place, column in _places(word, role):
                    if error.name.endswith(place):
                        name = error.name.removesuffix(place) + column
            row, *rest = error.position or (0,)
            restated = checks.BadElement(error.owner, name, tuple(rest), error.value, error.expected)
            raise ValueError(f"{restated} ({describe_origin(self.origins[row])})") from None
        except checks.BadShapes as error:
            if not after_model:
                raise ValueError(f"{error} ({self._describe_lengths(self.roles.names)})") from None
            targets = leaves(self.roles.target)
            error.advice = error.advice or "make the size of the model's last layer fit the target"
            raise ValueError(
                f"{error.naming(MODEL_OUTPUT, ', '.join(targets) or 'the target')} ({self._describe_lengths(targets)})"
            ) from None
        except checks.BadShape as error:
            raise ValueError(f"{error} ({self._describe_lengths([] if error.source else self.roles.names)})") from None

    def _describe_lengths(self, names: list[str]) -> str:
        """Shapes fail for all rows of a batch alike, or else because the rows differ in one of these columns."""
        first = describe_origin(self.origins[0])
        for name, column in zip(self.roles.names, self.columns, strict=True):
            if name in names and isinstance(column, Sequences) and np.ptp(lengths := column.lengths):
                row = np.argmax(lengths != lengths[0])
                other = describe_origin(self.origins[row])
                return f"{name} has length {lengths[0]} in {first} and {lengths[row]} in {other}"
        return f"columns {', '.join(names)}, " * (len(names) == len(self.columns)) + f"from {first}"

    def _role(self, number: int) -> Any:
        columns = iter(self.columns[len(leaves(self.roles[:number])) :])
        return map_leaves(lambda _: _rectangular_if_even(next(columns)), self.roles[number])


def describe_origin(origin: int) -> str:
    """Where a row was, both numbers counted from 0 as Spark does."""
    return f"row {int(origin) & ((1 << ROW_BITS) - 1)} of partition {int(origin) >> ROW_BITS}"


def replace_origins(message: str, describe: Callable[[int], str]) -> str:
    """`message` with `describe(origin)` in place of each text from `describe_origin`.

    It works on text, because an error in a lazily computed column reaches the driver only as a printed traceback.
    """
    return re.sub(r"row (\d+) of partition (\d+)", lambda m: describe((int(m[2]) << ROW_BITS) + int(m[1])), message)


def _places(word: str, role: Any) -> list[tuple[str, str]]:
    """Each column of a role, after the name that it has in an error, such as "input" or "input[1]"."""
    if isinstance(role, list):
        return [place for k, member in enumerate(role) for place in _places(f"{word}[{k}]", member)]
    return [] if role is None else [(word, role)]


def _slice(column: Batch, start: int, stop: int) -> Batch:
    if isinstance(column, np.ndarray):
        return column[start:stop]
    offsets = column._offsets[start : stop + 1]
    return Sequences._trusted(column.values[offsets[0] : offsets[-1]], offsets - offsets[0])


def _rectangular_if_even(column: Batch) -> Batch:
    if isinstance(column, np.ndarray) or ((lengths := column.lengths) != lengths[0]).any():
        return column
    return column.values.reshape(len(column), lengths[0], *column.values.shape[1:])
