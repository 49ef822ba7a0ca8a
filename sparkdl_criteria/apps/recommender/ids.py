"""The numbers of users and items: an id's number is its position among the sorted ids."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkdl_criteria.spark.data.arrow import with_offsets

#: The number of an id that training did not have.
UNKNOWN = -1


def distinct(ids: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Each id once, in the order of the UTF-8 bytes."""
    return pc.unique(ids.cast(pa.large_string())).sort()


def numbers(known: pa.Array, ids: pa.Array) -> np.ndarray:
    """The position of each of `ids` in a result of `distinct`, or `UNKNOWN`. A null is unknown.

    It is a binary search, since `pyarrow.compute.index_in` would hash all known ids again for each batch.
    """
    encoded = with_offsets(ids).dictionary_encode()
    wanted = encoded.dictionary.cast(known.type)
    found, size = np.zeros(len(wanted), np.int64), len(known)
    while half := size // 2:
        found += half * np.asarray(pc.less_equal(known.take(found + half), wanted))
        size -= half
    found[~np.asarray(pc.equal(known.take(found), wanted))] = UNKNOWN
    return np.append(found, UNKNOWN)[encoded.indices.fill_null(len(wanted)).to_numpy()]
