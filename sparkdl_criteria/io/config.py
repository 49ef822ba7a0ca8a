"""Layers, criteria and optimizers as JSON and named arrays. Only the package's public classes are stored or made."""

import inspect
import sys
from typing import Any

import numpy as np

from sparkdl_criteria.core.checks import UNSTATED_ZERO
from sparkdl_criteria.criteria.base import BuiltInCriterion
from sparkdl_criteria.io import model_file
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.training.optimizers import Optimizer
from sparkdl_criteria.training.schedules import LearningRateSchedule

Arrays = dict[str, np.ndarray]


def public_classes(*bases: type) -> dict[str, Any]:
    """Those that derive from one of `bases` and can be made, by name."""
    return {
        name: kind
        for name, kind in vars(sys.modules["sparkdl_criteria"]).items()
        if isinstance(kind, type) and issubclass(kind, bases) and not inspect.isabstract(kind)
    }


def _classes() -> dict[str, Any]:
    return public_classes(BuiltInCriterion, Optimizer, LearningRateSchedule)


def describe(whole: Any) -> tuple[Any, Arrays]:
    """The recipe and the arrays that it names. An optimizer's state is left out."""
    arrays: Arrays = {}

    def recipe(value: Any) -> Any:
        name = str(len(arrays))
        if isinstance(value, bool | int | float | str | None):
            return value
        if isinstance(value, np.ndarray):
            arrays[name] = np.ascontiguousarray(value)
            return {"array": name}
        if isinstance(value, Layer):
            records, tensors = model_file.contents(value)
            arrays.update({f"{name}/{key}": tensor for key, tensor in tensors.items()})
            return {"layers": records, "arrays": f"{name}/" if tensors else None}
        if _classes().get(type(value).__name__) is not type(value):
            raise TypeError(
                f"save: {type(value).__name__} is not a class of this package, and no code is stored; "
                "save the fitted model, which does not need it, or set it again after loading"
            )
        settings = {name: getattr(value, name, None) for name in inspect.signature(type(value)).parameters}
        if layer := isinstance(value, BuiltInCriterion) and value._own_layer():
            settings |= {f"init_{own.name}": own.value for own in layer._own_parameters()}
        return {
            "class": type(value).__name__,
            "settings": {name: recipe(own) for name, own in settings.items() if own is not UNSTATED_ZERO},
            "parts": [[recipe(part), amount] for part, amount in getattr(value, "_parts", ())],
        }

    return recipe(whole), arrays


def build(recipe: Any, arrays: Arrays) -> Any:
    """What `describe` was given. The constructors check every value.

    Each array is taken out of `arrays`, and no weight is drawn, so a small file cannot ask for much memory.
    """
    if not isinstance(recipe, dict):
        return recipe
    if "array" in recipe:
        return arrays.pop(recipe["array"])
    if "layers" in recipe:
        prefix = recipe["arrays"]
        names = [name for name in arrays if prefix and name.startswith(prefix)]
        return model_file.rebuild(recipe["layers"], {name.removeprefix(prefix): arrays.pop(name) for name in names})
    if (kind := _classes().get(recipe["class"])) is None:
        raise model_file.TooNew(f"the class {recipe['class']!r:.60}")
    settings = {name: build(own, arrays) for name, own in recipe["settings"].items()}
    if "init_weight" in inspect.signature(kind).parameters and settings.get("init_weight") is None:
        raise ValueError(f"the weights of its {kind.__name__} are missing")
    made = kind(**settings)
    for part, amount in recipe["parts"]:
        made.add(build(part, arrays), amount)
    return made
