"""How layers, criteria, optimizers, schedules and regularisers describe themselves, for `repr` and for `io`."""

import inspect
from typing import ClassVar, NamedTuple

from sparkdl_criteria.core.checks import UNSTATED_ZERO


class Part(NamedTuple):
    """One call of a container's `add`: the member, and the other arguments by name."""

    member: "Configurable"
    options: dict[str, float]


class Configurable:
    """An object that its constructor's arguments and its calls of `add` define.

    A subclass keeps each argument in an attribute of the same name. Arguments that give the first value of a
    parameter, such as `init_weight`, are not kept.
    """

    #: Whether it matters that two places hold the same object, as it does for layers, which then share their weights.
    _by_reference: ClassVar[bool] = False
    #: Whether `repr` also shows the settings that have their default value.
    _repr_shows_defaults: ClassVar[bool] = False

    def __repr__(self) -> str:
        parameters = inspect.signature(type(self)).parameters
        shown = [
            f"{name}={value!r}"
            for name, value in settings_of(self).items()
            if (value is not None if self._repr_shows_defaults else not _is_default(value, parameters[name].default))
        ]
        return f"{self._name}({', '.join(shown)})" + "".join(map(self._repr_part, self._added_parts()))

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _added_parts(self) -> list[Part]:
        return []

    def _repr_part(self, part: Part) -> str:
        return f".add({', '.join(map(repr, (part.member, *part.options.values())))})"


def settings_of(configurable: Configurable) -> dict[str, object]:
    """The arguments of its constructor, as they stand now."""
    names = inspect.signature(type(configurable)).parameters
    return {name: getattr(configurable, name) for name in names if hasattr(configurable, name)}


def _is_default(value: object, default: object) -> bool:
    comparable = isinstance(value, int | float | str) and default is not UNSTATED_ZERO
    return value is default or (comparable and value == default)
