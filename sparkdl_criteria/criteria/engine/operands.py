"""A user's input or target as the one checked array that a criterion expects."""

from typing import Any

import numpy as np

from sparkdl_criteria.core.sequences import Sequences
from sparkdl_criteria.core.tables import Convert, converted, is_table


def one_array(owner: str, name: str, value: object, convert: Convert, batched: bool) -> Any:
    """An array or `Sequences`. A caller's list of rows is stacked, but a table of `batched` members is refused."""
    if isinstance(value, np.ndarray):
        return convert(owner, name, value)
    if value is None:
        raise TypeError(f"{owner}: {name} is None, expected an array; on Spark, name its column in {name}_col")
    if batched and isinstance(value, list | tuple) and is_table(value):
        if len(value) > 1:
            raise TypeError(
                f"{owner}: {name} is a list of {len(value)} arrays, expected one array; "
                "Sequences.from_list joins a list of sequences"
            )
        value = value[0]
    if isinstance(value, Sequences):
        return converted(owner, name, value, convert)
    return convert(owner, name, value)
