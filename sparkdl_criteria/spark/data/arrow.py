"""On a worker: Arrow columns as arrays and back, without copying numbers or looping over rows."""

from collections.abc import Callable
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, offsets_of
from sparkdl_criteria.core.sparse import SparseRows
from sparkdl_criteria.core.tables import leaves, map_arrays
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.training.samples import ROW_BITS, Roles, Samples, describe_origin

#: A Spark ML vector as Spark stores it. A dense one has only values.
VECTOR_FIELDS = pa.struct({"size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())})


def origins(partition: int, first_row: int, rows: int) -> np.ndarray:
    """The origins (partition and row number in one integer) of consecutive rows of a partition."""
    return np.arange(first_row, first_row + rows, dtype=np.int64) + (partition << ROW_BITS)


def to_samples(
    owner: str,
    roles: Roles,
    columns: list[pa.Array],
    row_origins: np.ndarray,
    bind: Callable[[Samples], object],
    criterion: Criterion | None = None,
) -> Samples:
    """The rows of some Arrow columns, which come in the order of `roles.names`.

    `bind` passes rows to the criterion. It is called only after a null is found, so that the error can give the range
    of valid labels. If the criterion's padding is NaN, a null inside a target's array is padding too, since pandas
    passes its NaN to Spark as a null.
    """
    targets = range(len(leaves(roles.input)), len(leaves(roles[:2])))
    maskable = criterion is not None and criterion._masks_elements()
    masks_nan = criterion is not None and criterion._nan_is_padding()

    def convert(rows: slice, expected: Callable[[int], str] | None) -> Samples:
        arrays: list[Batch] = []
        for k, (name, column) in enumerate(zip(roles.names, columns, strict=True)):
            if size := roles.sparse_size(k):
                arrays.append(_to_entries(owner, name, column[rows], row_origins[rows], size))
                continue
            has_steps = maskable and k in targets and pa.types.is_nested(column.type)
            padded = has_steps and masks_nan
            batch = _to_batch(owner, name, column[rows], row_origins[rows], None if padded else expected, has_steps)
            # Integers with nulls become floats, and all batches must have one type.
            arrays.append(map_arrays(lambda array: checks.floats(owner, "target", array), batch) if padded else batch)
        return Samples(roles, arrays, row_origins[rows])

    return convert(slice(None), lambda row: checks.expected_for_nan(lambda: bind(convert(slice(row, row + 1), None))))


def _to_batch(
    owner: str,
    name: str,
    array: pa.Array,
    row_origins: np.ndarray,
    expected: Callable[[int], str] | None,
    may_be_masked: bool,
) -> Batch:
    """Flatten one column, level by level.

    A null number is an error, for which `expected(row)` describes a valid value. Without `expected` it becomes NaN.
    """
    levels: list[np.ndarray] = []  # The offsets of each level of lists so far.

    def locate(index: int) -> tuple[int, list[int]]:
        """The row of an element of the current level, and its position in that row."""
        place: list[int] = []
        for offsets in reversed(levels):
            parent = int(np.searchsorted(offsets, index, side="right")) - 1
            place, index = [index - int(offsets[parent]), *place], parent
        return index, place

    def error_at(index: int, problem: str) -> ValueError:
        row, place = locate(index)
        return ValueError(f"{owner}: {name}{place or ''} {problem} ({describe_origin(row_origins[row])})")

    inner: list[int] = []
    while True:
        array = with_offsets(array)
        nested = pa.types.is_nested(array.type)
        if array.null_count and (nested or expected):
            index = int(np.argmax(array.is_null().to_numpy(zero_copy_only=False)))
            wanted = expected(locate(index)[0]) if expected and not nested else "an array"
            advice = "fill the nulls or filter such rows out"
            if may_be_masked and not nested:
                advice += f", or {Remedy.NAN_PADDING.text()}"
            raise error_at(index, f"is null, expected {wanted}; {advice}")
        if not nested:
            break
        lengths = pc.list_value_length(array).to_numpy()
        if levels:
            inner.append(int(lengths[0]) if len(lengths) else 0)
            if len(uneven := np.flatnonzero(lengths != inner[-1])):
                problem = f"has length {lengths[uneven[0]]}, expected {inner[-1]} like those before it"
                raise error_at(int(uneven[0]), f"{problem}; only the outermost array may vary in length")
        levels.append(offsets_of(lengths))
        array = array.flatten()
    if array.null_count and pa.types.is_boolean(array.type):
        array = array.cast(pa.float64())
    values = checks.numeric(owner, name, array.to_numpy(zero_copy_only=False))
    return Sequences._trusted(values.reshape(levels[0][-1], *inner), levels[0]) if levels else values


def _to_entries(owner: str, name: str, vectors: pa.Array, row_origins: np.ndarray, size: int) -> Sequences:
    """The [index, value] of each number other than 0, from a column of `VECTOR_FIELDS`."""
    sizes, indices, values = vectors.flatten()
    numbers = cast(Sequences, _to_batch(owner, name, values, row_origins, lambda _: "a number", False))
    lengths, is_sparse = numbers.lengths, sizes.is_valid().to_numpy(zero_copy_only=False)
    found = np.where(is_sparse, sizes.fill_null(0).to_numpy(), lengths)
    stored = pc.list_value_length(indices).fill_null(0).to_numpy()
    for row in np.flatnonzero((found != size) | (stored != lengths * is_sparse))[:1]:
        problem = f"has size {found[row]:,}, expected {size:,} as in the model's first layer; make the two agree"
        if found[row] == size:
            problem = f"has {stored[row]} indices for {lengths[row]} values; make the vector again"
        raise ValueError(f"{owner}: {name} {problem} ({describe_origin(row_origins[row])})")
    places = with_offsets(indices.flatten()).fill_null(-1).to_numpy()
    if not is_sparse.all():
        places, given = numbers._steps(), places
        places[np.repeat(is_sparse, lengths)] = given
    try:
        SparseRows.checked(owner, name, numbers, places, size)
    except checks.BadElement as error:
        raise ValueError(f"{error.at()} ({describe_origin(row_origins[error.position[0]])})") from None
    entries, offsets = np.column_stack([places, numbers.values]), numbers._offsets
    if not (kept := numbers.values != 0).all():
        entries, offsets = entries[kept], offsets_of(kept)[offsets]
    return Sequences._trusted(entries, offsets)


def with_offsets(array: pa.Array) -> pa.Array:
    """Spark 3.5 sends an empty array of lists or strings without its one offset. pyarrow crashes on reading that."""
    return array if len(array) else pa.array([], array.type)


def type_of(dtype: np.dtype, depth: int) -> pa.DataType:
    """Numbers inside `depth` levels of lists."""
    return pa.list_(type_of(dtype, depth - 1)) if depth else pa.from_numpy_dtype(dtype)


def to_arrow(batch: Batch) -> pa.Array:
    """A number or a nested list for each row."""
    if isinstance(batch, np.ndarray) and batch.ndim == 1:
        return pa.array(batch)
    sequences = as_sequences(batch)
    return pa.ListArray.from_arrays(pa.array(sequences._offsets, pa.int32()), to_arrow(sequences.values))
