"""Rows of a DataFrame as arrays: what `evaluate`, `predict` and `fit` hand to models and criteria."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.collective import SINGLE_WORKER, Collective, Message
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, like, values_of
from sparkdl_criteria.core.sparse import SparseRows
from sparkdl_criteria.core.tables import Activity, leaves, map_leaves
from sparkdl_criteria.criteria.engine.base import Criterion, bind
from sparkdl_criteria.criteria.engine.batch import rows_info, weighted
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.predictions import Predictions

# A row's origin says where it was in the DataFrame: the low bits number it within its partition, and the high bits
# number the partition, as in Spark's monotonically_increasing_id.
ROW_BITS = 33
# Rows are scored in chunks of about this many input numbers, which bounds what the layers allocate.
CHUNK_SIZE = 1 << 15
MODEL_OUTPUT = "the model's output"

#: The name of a column, or for a table of arrays a list of names, perhaps nested.
ColumnNames: TypeAlias = str | Sequence["ColumnNames"]


class Roles(NamedTuple):
    """Which columns are the input, the target and the sample weight. A list of names stands for a table of arrays."""

    input: str | list[Any]
    target: str | list[Any] | None = None
    weight: str | None = None
    #: For each input column, the size of its vectors if they are kept sparse, else 0. It may be empty if none is. Such
    #: a column holds a sequence of [index, value] for each row, and its indices have been checked.
    sparse_sizes: tuple[int, ...] = ()

    @property
    def names(self) -> list[str]:
        """All columns in order: inputs, targets, weight."""
        return leaves(self[:3])

    def sparse_size(self, column: int) -> int:
        """The entry of `sparse_sizes` for any of `names`."""
        return self.sparse_sizes[column] if column < len(self.sparse_sizes) else 0


class Samples(NamedTuple):
    """Some rows, by column. A column of numbers is a vector, and a column of arrays is usually `Sequences`."""

    roles: Roles
    columns: list[Batch]
    origins: np.ndarray

    @property
    def input(self) -> Any:
        """`SparseRows` for sparse vectors. Otherwise rectangular if the rows are equally long, else `Sequences`."""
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
        """Whether there are no rows, or only empty sequences, whose unknown step shape would fail the checks."""
        if any(self.roles.sparse_sizes):  # A vector of zeros has no entries, but is a sample.
            return not len(self.origins)
        data = [values_of(column) for column in self.columns[: len(self.columns) - (self.roles.weight is not None)]]
        return not len(self.origins) or (
            not any(array.size for array in data) and any(array.ndim > 1 for array in data)
        )

    def to_message(self) -> Message:
        """The rows as they travel between workers."""
        message = {"origins": self.origins}
        for k, column in enumerate(self.columns):
            message |= {f"values {k}": values_of(column)}
            message |= {f"lengths {k}": column.lengths} if isinstance(column, Sequences) else {}
        return message

    @classmethod
    def from_message(cls, roles: Roles, message: Message) -> "Samples":
        """The inverse of `to_message`."""
        parts = ((message[f"values {k}"], message.get(f"lengths {k}")) for k in range(len(roles.names)))
        columns = [values if lengths is None else Sequences(values, lengths) for values, lengths in parts]
        return cls(roles, columns, message["origins"])

    def bind(
        self,
        criterion: Criterion,
        output: Activity,
        groups: np.ndarray | None = None,
        gpu: int | None = None,
        collective: Collective = SINGLE_WORKER,
    ) -> BoundLoss:
        """Bind `criterion` to `output` and to these rows' targets and weights. The totals keep `groups` apart."""
        return bind(criterion, output, self.target, rows_info(criterion._name, self.weights, groups, gpu, collective))

    def predictions(self, criterion: Criterion, output: Activity) -> Predictions:
        """What metrics count."""
        info = weighted(criterion._name, self.weights, batched=True)
        return criterion._predictions(output, self.target, info)._weighted(info.weights)

    def chunks(self, size: Callable[[], int] = lambda: CHUNK_SIZE) -> Iterator["Samples"]:
        """Chunks of consecutive rows, each with about `size()` numbers in the first column."""
        first, rows, start = self.columns[0], len(self.origins), 0
        offsets = (first._offsets if isinstance(first, Sequences) else np.arange(rows + 1)) * values_of(first)[:1].size
        while start < rows:
            stop = max(int(np.searchsorted(offsets, offsets[start] + size(), side="right")) - 1, start + 1)
            columns = [_slice(column, start, stop) for column in self.columns]
            yield Samples(self.roles, columns, self.origins[start:stop])
            start = stop

    def copy_of(self, start: int, stop: int) -> "Samples":
        """Consecutive rows in memory of their own, since BLAS may round by the address of an array."""
        parts = (_slice(column, start, stop) for column in self.columns)
        return Samples(self.roles, [like(part, values_of(part).copy()) for part in parts], self.origins[start:stop])

    @contextlib.contextmanager
    def naming_rows(self, after_model: bool = False) -> Iterator[None]:
        """Restate an error about a position in this batch as one about a column and a row of the DataFrame.

        `after_model` says that the input is the model's output, for which no column is to blame.
        """
        if not len(self.origins):
            yield
            return
        try:
            yield
        except checks.BadElement as error:
            name, roles = error.name, self.roles._replace(input=MODEL_OUTPUT) if after_model else self.roles
            for argument, role in zip(("input", "target", "sample_weights"), roles[:3], strict=True):
                for suffix, column in _columns_by_argument(argument, role).items():
                    # The attribute ends with the argument that was wrong, as in "target[1]" or "the length of input".
                    if error.name.endswith(suffix):
                        name = error.name.removesuffix(suffix) + column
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
        """Where a shape error comes from: two rows whose lengths differ in one of these columns, or else all rows."""
        first = describe_origin(self.origins[0])
        for k, (name, column) in enumerate(zip(self.roles.names, self.columns, strict=True)):
            if self.roles.sparse_size(k):
                continue
            if name in names and isinstance(column, Sequences) and np.ptp(lengths := column.lengths):
                row = np.argmax(lengths != lengths[0])
                other = describe_origin(self.origins[row])
                return f"{name} has length {lengths[0]} in {first} and {lengths[row]} in {other}"
        return f"columns {', '.join(names)}, " * (len(names) == len(self.columns)) + f"from {first}"

    def _role(self, number: int) -> Any:
        numbers = itertools.count(len(leaves(self.roles[:number])))
        return map_leaves(lambda _: self._batch(next(numbers)), self.roles[number])

    def _batch(self, number: int) -> Batch:
        if not (size := self.roles.sparse_size(number)):
            return rectangular_if_even(self.columns[number])
        entries = as_sequences(self.columns[number])
        values = entries._with(entries.values[:, 1].copy())
        return SparseRows.of(values, entries.values[:, 0].astype(np.int64), size)


def describe_origin(origin: int) -> str:
    """Where a row was, both numbers counted from 0 as Spark does."""
    return f"row {int(origin) & ((1 << ROW_BITS) - 1)} of partition {int(origin) >> ROW_BITS}"


def replace_origins(message: str, describe: Callable[[int], str]) -> str:
    """`message` with `describe(origin)` in place of each text from `describe_origin`.

    It works on text, because an error in a lazily computed column reaches the driver only as a printed traceback.
    """
    return re.sub(r"row (\d+) of partition (\d+)", lambda m: describe((int(m[2]) << ROW_BITS) + int(m[1])), message)


def rectangular_if_even(column: Batch) -> Batch:
    """One array if all rows are equally long, else the `Sequences` as they are."""
    if isinstance(column, np.ndarray) or ((lengths := column.lengths) != lengths[0]).any():
        return column
    return column.values.reshape(len(column), lengths[0], *column.values.shape[1:])


def _columns_by_argument(argument: str, role: ColumnNames | None) -> dict[str, str]:
    """The columns of a role by the names that they have in an error, such as "input" or "input[1]"."""
    if role is None or isinstance(role, str):
        return {} if role is None else {argument: role}
    members = (_columns_by_argument(f"{argument}[{k}]", member) for k, member in enumerate(role))
    return {name: column for member in members for name, column in member.items()}


def _slice(column: Batch, start: int, stop: int) -> Batch:
    if isinstance(column, np.ndarray):
        return column[start:stop]
    offsets = column._offsets[start : stop + 1]
    return Sequences._trusted(column.values[offsets[0] : offsets[-1]], offsets - offsets[0])
