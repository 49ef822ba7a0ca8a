"""The files of a trained recommender. docs/reference/file-formats.md describes them."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from sparkdl_criteria.apps.recommender import ids
from sparkdl_criteria.apps.recommender.catalog import OWNER, Catalog, Scale
from sparkdl_criteria.apps.recommender.network import Network, tower_shapes
from sparkdl_criteria.apps.recommender.top_k import Seen
from sparkdl_criteria.core.files import write_atomically
from sparkdl_criteria.io import checksums, model_file, tensor_file
from sparkdl_criteria.io.graph import Arrays

FILES = TENSORS, DESCRIPTION = "recommender.safetensors", "recommender.json"
_VERSION = 1
_TOWER = "hidden.weight", "output.weight"
_OWNER, _WRITER = "Recommender", OWNER


def save(folder: Path, network: Network, catalog: Catalog) -> None:
    """Fill a folder."""
    tensors = {"users": network.users.weight, "items": network.items.weight, "counts": catalog.counts}
    tensors |= {"seen.offsets": catalog.seen.offsets, "seen.items": catalog.seen.items}
    tensors |= {name: weight.value for name, weight in zip(_TOWER, network.tower, strict=False)}
    write_atomically(folder / TENSORS, tensor_file.encode(tensors))
    description = {
        "format_version": _VERSION,
        "ratings": catalog.scale and catalog.scale._asdict(),
        "tensors_checksum": checksums.of_tensors(sorted(tensors.items())),
        "users": catalog.users.to_pylist(),
        "items": catalog.items.to_pylist(),
    }
    checksums.write_json(folder / DESCRIPTION, description)


def load(folder: Path) -> tuple[Network, Catalog]:
    """Read what `save` wrote."""
    for name in FILES:
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{_OWNER}: {folder / name} is missing; pass the whole --out of train-recommender")
    description = checksums.read_json(_OWNER, folder / DESCRIPTION, _VERSION, _WRITER)
    try:
        with (folder / TENSORS).open("rb") as file:
            tensors = {name: tensor.read() for name, tensor in tensor_file.TensorFile.local(file).tensors().items()}
    except model_file.DAMAGE:
        raise checksums.damaged(_OWNER, folder / TENSORS, _WRITER) from None
    if checksums.of_tensors(tensors.items()) != description.get("tensors_checksum"):
        raise ValueError(
            f"{_OWNER}: {folder / TENSORS} is damaged or from another run than {DESCRIPTION}, since its checksum does "
            "not match; copy the whole folder again"
        )
    try:
        catalog = _catalog(description, tensors)
        return _network(tensors, catalog), catalog
    except model_file.DAMAGE as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else f"{error!s:.200}"
        raise ValueError(f"{_OWNER}: {folder} was not written by {_WRITER} ({cause}); copy it again") from None


def _catalog(description: dict[str, Any], tensors: Arrays) -> Catalog:
    """Kernels index by these arrays, and a checksum does not prove who wrote them."""
    users, items = (pa.array(description[name], pa.large_string()) for name in ("users", "items"))
    if not all(len(known) and not known.null_count and known.equals(ids.distinct(known)) for known in (users, items)):
        raise ValueError("its ids are not distinct and sorted")
    offsets = _tensor(tensors, "seen.offsets", np.int64, len(users) + 1)
    if offsets[0] or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("its seen.offsets do not rise from 0")
    seen = _tensor(tensors, "seen.items", np.int32, offsets[-1])
    starts_anew = np.flatnonzero(seen[1:] <= seen[:-1]) + 1
    if ((seen < 0) | (seen >= len(items))).any() or not np.isin(starts_anew, offsets).all():
        raise ValueError("its seen.items are not the ascending items of each user")
    ratings = description["ratings"]
    scale = None if ratings is None else Scale(*(float(ratings[name]) for name in Scale._fields))
    return Catalog(users, items, Seen(offsets, seen), _tensor(tensors, "counts", np.int64, len(items)), scale)


def _network(tensors: Arrays, catalog: Catalog) -> Network:
    size, hidden = tensors["users"].shape[1], tensors[_TOWER[0]].shape[1] if _TOWER[0] in tensors else 0
    if size < hidden + 2:
        raise ValueError("its tables have no factors")
    users = _tensor(tensors, "users", np.float32, len(catalog.users), size)
    items = _tensor(tensors, "items", np.float32, len(catalog.items), size)
    shapes = zip(_TOWER, tower_shapes(hidden), strict=False)
    return Network(users, items, [_tensor(tensors, name, np.float32, *shape) for name, shape in shapes])


def _tensor(tensors: Arrays, name: str, dtype: type, *shape: int) -> np.ndarray:
    if (tensor := tensors[name]).dtype != dtype or tensor.shape != shape:
        raise ValueError(f"its {name} is {tensor.dtype} of shape {tensor.shape}, which does not fit the rest")
    return tensor
