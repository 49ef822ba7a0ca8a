"""A model as a flat list of layers: the names of its arrays, and reading a file into a model that the user built."""

from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.core.checks import real_number
from sparkdl_criteria.core.parameter import Buffer, Parameter
from sparkdl_criteria.core.trainable import Trainable
from sparkdl_criteria.io.tensor_file import StoredTensor, Tensor, in_memory

Arrays = dict[str, np.ndarray]
#: What a model is built from. Those that are still in a file are read straight into the model's own arrays.
Tensors = dict[str, Tensor]
Json = Any
#: One object: its "class", its "settings", and what was added to it.
Record = dict[str, Json]


class LayerGraph(NamedTuple):
    """The layers of a model, inner ones first, and a record for each."""

    records: list[Record]
    layers: list[Trainable]

    @property
    def state(self) -> dict[str, Buffer]:
        """The parameters and buffers, by their stored names."""
        return _stored_state(self.records, self.layers)


def _stored_state(records: list[Record], layers: list[Trainable]) -> dict[str, Buffer]:
    """The arrays of `layers`, by the names that a file with these records gives them."""
    return {
        f"{record.get('prefix', f'{number}.')}{name}": array
        for number, (record, layer) in enumerate(zip(records, layers, strict=True))
        for name, array in layer._local_state().items()
    }


def misfit(records: list[Record], arrays: Tensors, like: LayerGraph) -> str | None:
    """The first difference between a file and the model that is to take its weights."""
    if (stored := [record["class"] for record in records]) != (given := [record["class"] for record in like.records]):
        return f"its layers are {stored!r:.300} where like has {given!r:.300}"
    for record, other in zip(records, like.records, strict=True):
        # A later release may add settings.
        settings, others = ((entry["settings"] or {}) | {"members": entry.get("members")} for entry in (record, other))
        for name in settings:
            if settings[name] != others.get(name):
                return (
                    f"its {record['class']} has {name}={settings[name]!r:.60} where like has {others.get(name)!r:.60}"
                )
    state = _stored_state(records, like.layers)
    for name, array in arrays.items():
        if name not in state or state[name].shape != array.shape:
            found = state[name].shape if name in state else "none"
            return f"its {name!r:.100} has shape {array.shape} where like has {found}"
    filled = {state[name] for name in arrays}  # A checkpoint holds a tied weight under one of its names.
    return next((f"it lacks the {name!r:.100} of like" for name, array in state.items() if array not in filled), None)


def read_into(like: LayerGraph, records: list[Record], arrays: Tensors) -> None:
    """Give a model without a `misfit` the file's arrays and options."""
    for name, array in _stored_state(records, like.layers).items():
        if name in arrays:
            assign(array, arrays.pop(name))
    for record, layer in zip(records, like.layers, strict=True):
        restore_training(layer, record)
        for name in layer._stored_options():
            setattr(layer, name, record["options"][name])


def assign(array: Buffer, tensor: Tensor) -> None:
    """Give a parameter or a buffer a stored value. Unless that changes its type, no copy is made on the way."""
    if isinstance(tensor, StoredTensor) and (tensor.dtype, tensor.shape) == (array.value.dtype, array.shape):
        tensor.read_into(array.value)
        array._assign(array.value)
    else:
        array._assign(array._checked(in_memory(tensor)))


def training_entries(layer: Trainable) -> Record:
    """Which parameters of a layer are frozen or have their own learning rate, and its name, if any."""
    parameters = {name: array for name, array in layer._local_state().items() if isinstance(array, Parameter)}
    frozen = [name for name, parameter in parameters.items() if parameter.frozen]
    scales = {name: parameter._rate_scale for name, parameter in parameters.items() if parameter._rate_scale != 1}
    entries = {"frozen": frozen, "rate_scales": scales, "name": layer._given_name}
    return {key: value for key, value in entries.items() if value}


def restore_training(layer: Trainable, record: Record) -> None:
    """The inverse of `training_entries`."""
    frozen, scales = set(record.get("frozen", ())), record.get("rate_scales", {})
    if "name" in record:
        layer._given_name = str(record["name"])
    for name, array in layer._local_state().items():
        if isinstance(array, Parameter):
            array.frozen, array._rate_scale = name in frozen, real_number("load", name, scales.get(name, 1), "[0, inf)")
