"""A fingerprint of all that decides a run's weights. A checkpoint continues only a run with the same one.

It is made of named texts, so that a refusal can say what differs. Checkpoints store them, so they must not change.
"""

import abc
import dataclasses
import decimal
import enum
import fractions
import inspect
import zlib
from collections.abc import Iterator

import numpy as np

from sparkdl_criteria.core.configurable import Configurable, is_built_in, settings_of
from sparkdl_criteria.core.parameter import Buffer, Parameter
from sparkdl_criteria.core.trainable import Trainable
from sparkdl_criteria.io import checksums

Fingerprint = dict[str, str]
_FIRST_VALUES = "the first values of "
_SCALARS = (bool, int, float, str, type(None), np.generic)
_SHOWN_BY_REPR = (enum.Enum, range, slice, bytes, complex, decimal.Decimal, fractions.Fraction)
_COLLECTIONS = (list, tuple, set, frozenset)


def describe(**arguments: object) -> Fingerprint:
    """Entries such as "optimizer.beta1": "0.8"."""
    seen: dict[int, str] = {}
    return dict(entry for name, value in arguments.items() for entry in _entries(name, value, seen, True))


def difference(stored: Fingerprint, given: Fingerprint) -> str | None:
    """The first entry that differs, in words. Those of `other_first_values` do not count."""
    for name in [*given, *stored]:
        if stored.get(name) != given.get(name) and not name.startswith(_FIRST_VALUES):
            absent = "absent" if name.endswith("]") else "the default"
            return f"{name} is {given.get(name, absent)} now, but was {stored.get(name, absent)}"
    return None


def other_first_values(stored: Fingerprint, given: Fingerprint) -> str | None:
    """A layer whose first values differ, where we cannot know whether they were drawn at random."""
    names = (name for name in given if name.startswith(_FIRST_VALUES) and stored.get(name) != given[name])
    return next((name.removeprefix(_FIRST_VALUES) for name in names), None)


def _entries(name: str, value: object, seen: dict[int, str], trained: bool) -> Iterator[tuple[str, str]]:
    """`trained` is false for the layers in a criterion's settings, whose weights no checkpoint replaces."""
    if not isinstance(value, Configurable):
        yield name, _text(value)
        return
    # A layer used twice shares its weights, and a user's criterion may refer to itself.
    tracked = isinstance(value, Trainable) and (value._by_reference or not is_built_in(type(value)))
    if tracked and seen.setdefault(id(value), name) != name:
        yield name, f"the same as {seen[id(value)]}"
        return
    yield name, type(value).__name__
    is_criterion = isinstance(value, Trainable) and not value._by_reference
    for suffix, inner in _contents(value).items():
        yield from _entries(name + suffix, inner, seen, trained and not is_criterion)
    if isinstance(value, Trainable):
        for attribute, layer in value._parameter_holders().items():
            yield from _entries(f"{name}.{attribute}", layer, seen, True)
        if code := value._foreign_code():
            yield f"the code of {name}", f"a module with checksum {zlib.crc32(code.encode()):08x}"
        yield from _state_entries(name, {} if value._parameter_holders() else value._local_state(), trained)


def _state_entries(name: str, state: dict[str, Buffer], trained: bool) -> Iterator[tuple[str, str]]:
    of_unknown_origin = []
    for attribute, array in state.items():
        # A script that is run again draws other first weights, which does no harm where a checkpoint replaces them.
        if trained and array._unseeded is None:
            of_unknown_origin.append((attribute, array.value))
        else:
            any_draw = trained and array._unseeded
            text = f"drawn at random in {array.value.dtype}" if any_draw else _text(array.value)
            yield f"the first {name}.{attribute}", text
        if trained and isinstance(array, Parameter) and (array.frozen or array._rate_scale != 1):
            yield f"the rate of {name}.{attribute}", "frozen" if array.frozen else f"scaled by {array._rate_scale}"
    if of_unknown_origin:
        layout = _text([(attribute, str(value.dtype), value.shape) for attribute, value in of_unknown_origin])
        yield f"the shapes of {name}", f"those with checksum {zlib.crc32(layout.encode()):08x}"
        yield _FIRST_VALUES + name, f"checksum {checksums.of_tensors(of_unknown_origin):08x}"


def _contents(value: Configurable) -> dict[str, object]:
    """The settings that differ from their defaults and the added parts, by the suffix of their entries."""
    settings, classes = settings_of(value), type(value).__mro__
    if user_classes := [cls for cls in reversed(classes) if not is_built_in(cls) and cls not in (object, abc.ABC)]:
        # Arrays that are no argument of the constructor are left out: they may be results of an earlier call.
        attributes = {name: item for holder in (*user_classes, value) for name, item in vars(holder).items()}
        settings |= {name: item for name, item in attributes.items() if name[0] != "_" and _is_plain(item)}
    # Without the defaults, a checkpoint stays valid when a later release adds an option.
    options = inspect.signature(next(filter(is_built_in, classes))).parameters
    unchanged = [name for name in options if name in settings and _text(settings[name]) == _text(options[name].default)]
    contents = {f".{name}": setting for name, setting in settings.items() if name not in unchanged}
    for k, part in enumerate(value._added_parts()):
        contents |= {f"[{k}]": part.member} | {f"[{k}]'s {name}": option for name, option in part.options.items()}
    if isinstance(value, Trainable) and value._by_reference:  # A user's layer may hold others privately or in lists.
        listed = set(map(id, contents.values()))
        contents |= {
            f"'s layer {k}": inner for k, inner in enumerate(value._child_members()) if id(inner) not in listed
        }
    return contents


def _is_plain(value: object) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, _COLLECTIONS) else None
    return (
        isinstance(value, (*_SCALARS, *_SHOWN_BY_REPR, Configurable))
        if members is None
        else all(map(_is_plain, members))
    )


def _text(value: object) -> str:
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, _SHOWN_BY_REPR):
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
    if isinstance(value, _SCALARS):
        number = value.item() if isinstance(value, np.generic) else value
        return repr(int(number) if isinstance(number, float) and number.is_integer() and abs(number) < 1e15 else number)
    return getattr(value, "__name__", type(value).__name__)
