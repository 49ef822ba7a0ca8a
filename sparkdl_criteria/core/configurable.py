"""How layers, criteria, optimizers, schedules and regularisers describe themselves, for `repr` and for `io`."""

import inspect
from typing import ClassVar, NamedTuple

import numpy as np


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
    #: The name of the class, for messages.
    _name: str

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "_name" not in vars(cls):
            cls._name = cls.__name__

    def _added_parts(self) -> list[Part]:
        return []

    def _repr_shows(self, value: object, default: object) -> bool:
        """Whether `config_repr` shows a setting."""
        if self._repr_shows_defaults or default is None:
            return value is not None
        return isinstance(value, np.ndarray) or value != default

    def _repr_part(self, part: Part) -> str:
        return f".add({', '.join(map(repr, (part.member, *part.options.values())))})"


def is_built_in(definition: object) -> bool:
    """Whether this package defines a class or a function."""
    return definition.__module__.startswith("sparkdl_criteria.")


def settings_of(configurable: Configurable) -> dict[str, object]:
    """The arguments of its constructor, as they stand now."""
    names = inspect.signature(type(configurable)).parameters
    settings = {name: getattr(configurable, name) for name in names if hasattr(configurable, name)}
    if inspect.ismethod(settings.get("name")):  # That is `Layer.name`, and not the argument of a user's layer.
        del settings["name"]
    return settings


def config_repr(configurable: Configurable) -> str:
    """A `__repr__` that shows the call of the constructor and the calls of `add`."""
    parameters = inspect.signature(type(configurable)).parameters
    shown = [
        f"{name}={value!r}"
        for name, value in settings_of(configurable).items()
        if configurable._repr_shows(value, parameters[name].default)
    ]
    parts = "".join(map(configurable._repr_part, configurable._added_parts()))
    return f"{type(configurable).__name__}({', '.join(shown)}){parts}"
