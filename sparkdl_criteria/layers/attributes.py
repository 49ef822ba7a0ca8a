"""Finding the parameters, buffers and layers that a layer holds in its attributes."""

from collections.abc import Iterator
from typing import TypeVar

import numpy as np

Found = TypeVar("Found")
_CONTAINERS = (list, tuple, dict)
# What a layer keeps of its latest pass.
_NOT_SEARCHED = frozenset(("_latest", "_note"))


def find(holder: object, cls: type[Found], nested: bool = True) -> dict[str, Found]:
    """The attributes that are instances of `cls`, in the order of assignment, by their names without a leading "_".

    With `nested` it looks into lists, tuples and dicts too, and gives names such as "blocks.0".
    """
    found: dict[str, Found] = {}
    attributes = vars(holder)
    for attribute, value in attributes.items():
        if isinstance(value, cls) or (nested and isinstance(value, _CONTAINERS) and attribute not in _NOT_SEARCHED):
            short = attribute.removeprefix("_")
            found.update(_search(attribute if short in attributes else short, value, cls))
    return found


def _search(name: str, value: object, cls: type[Found]) -> Iterator[tuple[str, Found]]:
    if isinstance(value, cls):
        yield name, value
    elif isinstance(value, _CONTAINERS):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(member, (cls, *_CONTAINERS)):
                yield from _search(f"{name}.{key}", member, cls)


def plain_weights(holder: object, has_parameters: bool) -> list[str]:
    """The names of float arrays that were probably meant to be trained.

    Someone who uses `Parameter` for other arrays knows of it, so then only the name can give one away.
    """
    return [
        name
        for name, array in find(holder, np.ndarray).items()
        if array.dtype.kind == "f"
        and not name.startswith("grad")
        and ("weight" in name or "bias" in name or (not has_parameters and name.partition(".")[0] in vars(holder)))
    ]
