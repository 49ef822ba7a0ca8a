"""All that decides a run's weights, as named texts, so that a refusal can say what differs."""

import abc
import dataclasses
import decimal
import enum
import fractions
import inspect
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from sparkdl_criteria.core.regularizers import L1L2Regularizer
from sparkdl_criteria.criteria.base import Criterion
from sparkdl_criteria.criteria.containers import WeightedSum
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.containers import Container
from sparkdl_criteria.training.optimizers import Optimizer
from sparkdl_criteria.training.schedules import LearningRateSchedule, SequentialSchedule

Identity = dict[str, str]
_PLAIN = (bool, int, float, str, type(None), np.generic)
_SPELT_OUT = (enum.Enum, range, slice, bytes, complex, decimal.Decimal, fractions.Fraction)
_COLLECTIONS = (list, tuple, set, frozenset)
_OPENED = (Layer, Criterion, Optimizer, LearningRateSchedule, L1L2Regularizer)


def describe(**settings: Any) -> Identity:
    """Entries such as "optimizer.beta1": "0.8". Checkpoints store them, so their names and texts must not change."""
    seen: dict[int, str] = {}
    return {name: text for argument, value in settings.items() for name, text in _entries(argument, value, seen, True)}


def difference(stored: Identity, given: Identity) -> str | None:
    """The first entry that differs, in words."""
    for name in [*given, *stored]:
        if stored.get(name) != given.get(name):
            absent = "absent" if name.endswith("]") else "the default"
            return f"{name} is {given.get(name, absent)} now, but was {stored.get(name, absent)}"
    return None


def _entries(name: str, value: Any, seen: dict[int, str], trained: bool) -> Iterator[tuple[str, str]]:
    # A layer used twice shares its weights, and a user's criterion may refer to itself.
    has_identity = isinstance(value, Layer) or (isinstance(value, Criterion) and not _is_ours(type(value)))
    if has_identity and seen.setdefault(id(value), name) != name:
        yield name, f"the same as {seen[id(value)]}"
    elif isinstance(value, _OPENED):
        yield name, type(value).__name__
        for suffix, inner in _contents(value).items():
            yield from _entries(name + suffix, inner, seen, trained and not isinstance(value, Criterion))
        if isinstance(value, Criterion) and (layer := value._own_layer()):
            yield from _entries(f"{name}.linear", layer, seen, True)
        for parameter in value._own_parameters() if isinstance(value, Layer) else []:
            # A script that is run again draws other first weights, which does no harm where a checkpoint replaces them.
            any_draw = trained and parameter.arbitrary
            text = f"drawn at random in {parameter.value.dtype}" if any_draw else _text(parameter.value)
            yield f"the first {name}.{parameter.name}", text
    else:
        yield name, _text(value)


def _contents(value: Any) -> dict[str, Any]:
    settings = {
        name: getattr(value, name) for name in inspect.signature(type(value)).parameters if hasattr(value, name)
    }
    if users := [
        kind for kind in reversed(type(value).__mro__) if not _is_ours(kind) and kind not in (object, abc.ABC)
    ]:
        # Not the other arrays of a user's class, which may be buffers of an earlier call.
        attributes = {name: own for holder in (*users, value) for name, own in vars(holder).items()}
        settings |= {name: own for name, own in attributes.items() if name[0] != "_" and _is_plain(own)}
    # Without the defaults, a checkpoint stays valid when a later release adds an option.
    options = inspect.signature(next(filter(_is_ours, type(value).__mro__))).parameters
    unchanged = [name for name in options if name in settings and _text(settings[name]) == _text(options[name].default)]
    contents = {f".{name}": own for name, own in settings.items() if name not in unchanged}
    for k, layer in enumerate(value.layers if isinstance(value, Container) else []):
        contents[f"[{k}]"] = layer
    for k, (part, weight) in enumerate(value._parts if isinstance(value, WeightedSum) else []):
        contents |= {f"[{k}]": part, f"[{k}]'s weight": weight}
    for k, (schedule, length) in enumerate(value._parts if isinstance(value, SequentialSchedule) else []):
        contents |= {f"[{k}]": schedule, f"[{k}]'s max_iteration": length}
    return contents


def _is_plain(value: Any) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, _COLLECTIONS) else None
    return isinstance(value, _PLAIN + _SPELT_OUT + _OPENED) if members is None else all(map(_is_plain, members))


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("sparkdl_criteria.")


def _text(value: Any) -> str:
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, _SPELT_OUT):
        return repr(value)
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        array = np.asarray(value)
        data = (
            _text(array.tolist()).encode()
            if array.dtype.hasobject
            else np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        )
        return f"{array.dtype}{list(array.shape)} with checksum {zlib.crc32(data):08x}"
    if dataclasses.is_dataclass(value):
        return _text({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_text, value)))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, dict):
        return _text(sorted(value.items(), key=lambda item: _text(item[0])))
    if isinstance(value, _PLAIN):
        number = value.item() if isinstance(value, np.generic) else value
        return repr(int(number) if isinstance(number, float) and number.is_integer() and abs(number) < 1e15 else number)
    return getattr(value, "__name__", type(value).__name__)
