"""The serialiser: layers, criteria, optimizers and schedules as JSON and named arrays, and back.

It knows no class. Each object describes itself as a `Configurable`, and only the classes in `PUBLIC_CLASSES` are ever
stored or built, so a file never names code to import. A model with any other layer is read into a copy of one that
the user gives. Layers are listed flat and refer to each other by number,
because one may be used twice; everything else nests. docs/reference/file-formats.md describes the JSON.
"""

import copy
import inspect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.core.checks import UNSTATED_ZERO
from sparkdl_criteria.core.configurable import Configurable, settings_of
from sparkdl_criteria.core.parameter import Parameter
from sparkdl_criteria.core.regularizers import L1L2Regularizer
from sparkdl_criteria.core.trainable import Trainable
from sparkdl_criteria.io.graph import (
    Arrays,
    Json,
    LayerGraph,
    Record,
    Tensors,
    assign,
    misfit,
    read_into,
    restore_training,
    training_entries,
)
from sparkdl_criteria.io.tensor_file import StoredTensor, in_memory

MAX_LAYERS = 10_000
PUBLIC_CLASSES: dict[str, type[Configurable]] = {}


class TooNew(Exception):
    """A sound file from a later release has something that this one does not know."""

    def of(self, file: object) -> ValueError:
        """The error for the user."""
        return ValueError(
            f"load: {file} has {self}, which this release does not know; upgrade sparkdl_criteria, or if the file is "
            "damaged, copy it again"
        )


class NeedsLike(Exception):
    """A sound file holds a layer whose code is the user's, and no model that fits it was given."""

    def of(self, file: object, remedy: str) -> ValueError:
        """The error for the user."""
        return ValueError(f"load: {file} {self}; build the model as it was saved, and {remedy}")


class Config(NamedTuple):
    """A serialised object."""

    json: Json
    arrays: Arrays


def register(values: Iterable[object]) -> None:
    """Allow storing and building those of `values` that are concrete `Configurable` classes."""
    for value in values:
        if isinstance(value, type) and issubclass(value, Configurable) and not inspect.isabstract(value):
            PUBLIC_CLASSES[value.__name__] = value


def to_config(value: object) -> Config:
    """Serialise an object with its weights. An optimizer's state is left out."""
    writer = _Writer()
    return Config(writer.value(value), writer.arrays)


def from_config(json: Json, arrays: Tensors, likes: Sequence[Trainable] = ()) -> Any:
    """Build what `to_config` was given. The constructors check every value.

    Each array is taken out of `arrays`, and no weight is drawn, so a small file cannot ask for much memory. A model
    with user code is a copy of the first of `likes` that fits.
    """
    return _Reader(arrays, likes).value(json)


def layer_graph(model: Trainable) -> LayerGraph:
    """The structure of any model. A layer of the user's own class is only named, and has no settings."""
    writer = _GraphWriter()
    writer.number(model)
    return LayerGraph(writer.records, writer.layers)


def model_to_config(model: Trainable) -> Config:
    """The records and arrays of a model that `model_from_config` can build again."""
    graph = layer_graph(model)
    _check_size("save", graph.records)
    if len(graph.records) == 1 and model._foreign_code():  # Then the other framework can read the tensors as they are.
        graph.records[0]["prefix"] = ""
    return Config(graph.records, {name: array.value for name, array in graph.state.items()})


def model_from_config(records: list[Record], arrays: Tensors, likes: Sequence[Trainable] = ()) -> Any:
    """The model that `model_to_config` was given. This empties `arrays`."""
    _check_size("load", records)
    if unknown := [record["class"] for record in records if record["settings"] is None]:
        problems = [misfit(records, arrays, layer_graph(like)) for like in likes]
        if None in problems:
            read_into(layer_graph(model := copy.deepcopy(likes[problems.index(None)])), records, arrays)
            return model
        reason = f", and {problems[0]}" if problems else ", whose code no file stores"
        raise NeedsLike(f"holds a {unknown[0]!s:.60}{reason}")
    reader = _Reader(arrays, likes)
    for number, record in enumerate(records):
        reader.layers[number] = layer = reader.construct(record, f"{number}.")
        restore_training(layer, record)
    if arrays:
        raise ValueError(f"no layer owns {min(arrays)!r:.60}")
    return reader.layers[len(records) - 1]


class _Writer:
    """Writes nested records."""

    def __init__(self) -> None:
        self.arrays: Arrays = {}

    def value(self, value: object, is_setting: bool = False) -> Json:
        name = str(len(self.arrays))
        if isinstance(value, bool | int | float | str | None):
            return value
        if isinstance(value, list | tuple):  # Of numbers or names, such as tags.
            return list(value)
        if isinstance(value, np.ndarray):
            self.arrays[name] = np.ascontiguousarray(value)
            return {"array": name}
        if isinstance(value, Trainable) and value._by_reference:
            records, arrays = model_to_config(value)
            for record in records if is_setting else ():  # A criterion freezes its layers itself.
                record.pop("frozen", None)
            self.arrays |= {f"{name}/{key}": array for key, array in arrays.items()}
            return {"layers": records, "arrays": f"{name}/" if arrays else None}
        if not (isinstance(value, Configurable) and _is_public(value)):
            raise TypeError(
                f"save: {type(value).__name__} is not a class of this package, and no code is stored; "
                "save the fitted model, which does not need it, or set it again after loading"
            )
        settings = dict.fromkeys(inspect.signature(type(value)).parameters) | settings_of(value)
        for parameter in value._local_parameters() if isinstance(value, Trainable) else ():
            settings[f"init_{parameter._name}"] = parameter.value
        return (training_entries(value) if isinstance(value, Trainable) else {}) | {
            "class": type(value).__name__,
            "settings": {
                key: self.value(setting, is_setting=True)
                for key, setting in settings.items()
                if setting is not UNSTATED_ZERO
            },
            "parts": [[self.value(part.member), *part.options.values()] for part in value._added_parts()],
        }


class _GraphWriter:
    """Writes the flat records of one model."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.layers: list[Trainable] = []
        self._open: set[int] = set()
        self._numbers: dict[int, int] = {}

    def number(self, layer: Trainable) -> int:
        """The number of a layer's record, which is written if this is its first use."""
        if id(layer) in self._numbers:
            return self._numbers[id(layer)]
        self._open.add(id(layer))
        record: Record = {"class": layer._name, "settings": None, **training_entries(layer)}
        if options := layer._stored_options():
            record["options"] = options
        if _is_public(layer):
            record["settings"] = {name: self._setting(value) for name, value in settings_of(layer).items()}
        for child in layer._child_members():
            if id(child) not in self._open:  # A user's layer may refer to the one around it.
                self.number(child)
        if hasattr(layer, "add"):
            record["members"] = [self._numbers[id(part.member)] for part in layer._added_parts()]
        number = self._numbers[id(layer)] = len(self.records)
        self.records.append(record)
        self.layers.append(layer)
        return number

    def _setting(self, value: object) -> Json:
        if isinstance(value, L1L2Regularizer):
            return {"l1": value.l1, "l2": value.l2}
        return {"layer": self.number(value)} if isinstance(value, Trainable) else value


class _Reader:
    """Builds objects from records of both forms."""

    def __init__(self, arrays: Tensors, likes: Sequence[Trainable]) -> None:
        self._arrays, self._likes = arrays, likes
        self.layers: dict[int, Configurable] = {}

    def value(self, json: Json) -> Any:
        if not isinstance(json, dict):
            return json
        if "array" in json:
            return in_memory(self._arrays.pop(json["array"]))
        if "layer" in json:
            return self.layers[json["layer"]]
        if "l1" in json:
            return L1L2Regularizer(**json)
        if "layers" in json:
            prefix = json["arrays"]
            names = [name for name in self._arrays if prefix and name.startswith(prefix)]
            arrays = {name[len(prefix) :]: self._arrays.pop(name) for name in names}
            return model_from_config(json["layers"], arrays, self._likes)
        if isinstance(built := self.construct(json, None), Trainable):
            restore_training(built, json)
        return built

    def construct(self, record: Record, prefix: str | None) -> Any:
        """The object of a record. A layer's arrays have names that start with `prefix`; other records have none."""
        cls = PUBLIC_CLASSES.get(record["class"])
        if cls is None or cls._by_reference != (prefix is not None):
            raise TooNew(f"{'a layer of' if prefix else 'the'} class {record['class']!r:.60}")
        initial = self._initial_values(cls, record["settings"], prefix)
        settings = {name: self.value(setting) for name, setting in record["settings"].items() if name not in initial}
        # A constructor copies its weights. So it gets zeros, whose pages take no memory, and the copy is overwritten.
        unread = {
            name: tensor
            for name, tensor in initial.items()
            if isinstance(tensor, StoredTensor) and not name.startswith("init_running")
        }
        for name, tensor in initial.items():
            settings[name] = np.zeros(tensor.shape, tensor.dtype) if name in unread else in_memory(tensor)
        built: Any = cls(**settings)
        for name, stored in unread.items():
            stored.read_into(built._local_state()[name.removeprefix("init_")].value)
        for name, array in built._local_state().items() if prefix is not None else ():
            if not isinstance(array, Parameter) and f"init_{name}" not in settings:
                assign(array, self._arrays.pop(f"{prefix}{name}"))
        for number in record.get("members", []):
            built.add(self.layers[number])
        for part, *options in record["parts"] if prefix is None else ():
            built.add(self.value(part), *options)
        return built

    def _initial_values(self, cls: type[Configurable], settings: Record, prefix: str | None) -> Tensors:
        """Arguments such as `init_weight`. Given these, a constructor checks the stated sizes before it allocates."""
        weights = ("init_weight", "init_bias") if settings.get("with_bias", True) else ("init_weight",)
        always = ("init_running", "init_transitions", "init_start", "init_end")
        given = (*(weights if settings.get("affine", True) else ()), *always)
        names = [name for name in inspect.signature(cls).parameters if name.startswith(given)]
        if prefix is not None:
            return {name: self._arrays.pop(prefix + name.removeprefix("init_")) for name in names}
        if any(settings.get(name) is None for name in names):
            raise ValueError(f"the weights of its {cls.__name__} are missing")
        return {name: self._arrays.pop(settings[name]["array"]) for name in names}


def _is_public(value: Configurable) -> bool:
    return PUBLIC_CLASSES.get(type(value).__name__) is type(value)


def _check_size(owner: str, records: list[Record]) -> None:
    """A few records that each use the one before twice would take for ever to run."""
    uses: list[int] = []
    for record in records:
        settings = (record["settings"] or {}).values()
        inner = [setting["layer"] for setting in settings if isinstance(setting, dict) and "layer" in setting]
        uses.append(1 + sum(uses[number] for number in [*inner, *record.get("members", [])]))
        if max(uses[-1], len(uses)) > MAX_LAYERS:
            raise ValueError(f"{owner}: the model has more than {MAX_LAYERS:,} layers, each use of one counted")
