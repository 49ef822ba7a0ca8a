"""On a worker: Arrow columns as arrays and back, without copying numbers or looping over rows."""

import numpy as np
import pyarrow as pa

from sparkdl_criteria.runtime import checks
from sparkdl_criteria.runtime.sequences import Batch, Sequences, as_sequences
from sparkdl_criteria.training.samples import ROW_BITS, Roles, Samples, describe_origin


def origins(partition: int, first_row: int, rows: int) -> np.ndarray:
    """The origins of consecutive rows of a partition."""
    return np.arange(first_row, first_row + rows, dtype=np.int64) + (partition << ROW_BITS)


def to_samples(owner: str, roles: Roles, columns: list[pa.Array], row_origins: np.ndarray) -> Samples:
    """The rows of some Arrow columns, which come in the order of `roles.names`."""
    arrays = [_to_batch(owner, name, column, row_origins) for name, column in zip(roles.names, columns, strict=True)]
    return Samples(roles, arrays, row_origins)


def _to_batch(owner: str, name: str, array: pa.Array, row_origins: np.ndarray) -> Batch:
    levels: list[np.ndarray] = []

    def complaint(index: int, problem: str) -> ValueError:
        place: list[int] = []
        for offsets in reversed(levels):
            parent = int(np.searchsorted(offsets, index, side="right")) - 1
            place, index = [index - int(offsets[parent]), *place], parent
        return ValueError(f"{owner}: {name}{place or ''} {problem} ({describe_origin(row_origins[index])})")

    inner: list[int] = []
    while True:
        if array.null_count:
            index = int(np.argmax(array.is_null().to_numpy(zero_copy_only=False)))
            expected = "an array" if pa.types.is_nested(array.type) else "a number"
            raise complaint(index, f"is null, expected {expected}; fill the nulls or filter such rows out")
        if not pa.types.is_nested(array.type):
            break
        offsets = array.offsets.to_numpy().astype(np.int64) if len(array) else np.zeros(1, np.int64)
        offsets -= offsets[0]
        if levels:
            lengths = np.diff(offsets)
            inner.append(int(lengths[0]) if len(lengths) else 0)
            if len(uneven := np.flatnonzero(lengths != inner[-1])):
                problem = f"has length {lengths[uneven[0]]}, expected {inner[-1]} like those before it"
                raise complaint(int(uneven[0]), f"{problem}; only the outermost array may vary in length")
        levels.append(offsets)
        array = array.flatten()
    values = checks.numeric(owner, name, array.to_numpy(zero_copy_only=False))
    return Sequences._trusted(values.reshape(levels[0][-1], *inner), levels[0]) if levels else values


def to_arrow(batch: Batch) -> pa.Array:
    """A number or a nested list for each row."""
    if isinstance(batch, np.ndarray) and batch.ndim == 1:
        return pa.array(batch)
    sequences = as_sequences(batch)
    return pa.ListArray.from_arrays(pa.array(sequences._offsets, pa.int32()), to_arrow(sequences.values))
