"""What pointwise and row-wise criteria share: a formula that is compiled into a loop, and its checked operands."""

import inspect
import pickle
from collections.abc import Callable
from types import CodeType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.thread_pool import ParallelKernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.core.tables import Activity, ActivityLike, converted, is_table, leaves, map_arrays, shapes_of
from sparkdl_criteria.criteria.engine.base import BuiltInCriterion
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.domains import OutOfDomain
from sparkdl_criteria.criteria.engine.operands import one_array
from sparkdl_criteria.criteria.engine.zero_padding import RealTarget

Formula = Callable[..., Any]
#: Makes the kernel from a compiled formula and the class that defines it.
KernelFactory = Callable[[Formula, type], ParallelKernel]


class _Compiled(NamedTuple):
    kernel: ParallelKernel
    #: The formula's parameters, and their defaults.
    names: list[str]
    defaults: list[object]
    can_warn: bool


# A user's formula is found by its code, since Spark sends a script's class with every task as new function objects.
_COMPILED: dict[tuple[type, str] | tuple[type, CodeType, bytes], _Compiled] = {}
_NUMBERS = int, float, np.number


class FormulaCriterion(BuiltInCriterion):
    """A criterion whose static method `formula` takes its operands, then settings named after attributes."""

    size_average = True
    formula: ClassVar[Formula]
    #: What the arrays of the input are, if it is a table.
    _input_names: tuple[str, ...] = ()
    #: The numbers of arrays that the target may have. With (0,) the formula reads none.
    _target_counts: ClassVar[tuple[int, ...]] = (1,)

    def __init__(self, size_average: bool = True) -> None:
        self.size_average = checks.flag(self._name, "size_average", size_average)

    def _formula_name(self, targets: int) -> str:
        """The static method to compile, given the number of arrays in the target."""
        return "formula"

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        """Where the formula gives NaN on purpose. This is asked only after a NaN loss."""
        return []

    def _check_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray], info: BatchInfo, samples: int) -> None:
        for found in self._out_of_domain(inputs, targets):
            wrong = self._only_counted(found.wrong.reshape(samples, -1), targets, info)
            if wrong.any():
                raise checks.bad_element(self._name, found.name, found.array, int(wrong.argmax()), found.expected)

    def _only_counted(self, marks: np.ndarray, targets: list[np.ndarray], info: BatchInfo) -> np.ndarray:
        """Boolean [samples, elements], without the marks on padding and on samples of weight 0."""
        if info.padding is not None:
            marks = marks & ~info.is_padding(targets[0]).reshape(marks.shape)
        return marks & (info.weights > 0)[:, None] if len(info.weights) else marks

    def _real_targets(self, target: Activity) -> list[RealTarget]:
        return [] if self._target_counts == (0,) else [RealTarget(leaves(target)[0], self.elementwise)]

    def _compiled(
        self, factory: KernelFactory, operands: int, name: str = "formula"
    ) -> tuple[ParallelKernel, list[float], bool]:
        """The kernel of the formula `name`, the values of its parameters after `operands`, and whether it can warn."""
        kernel, names, defaults, can_warn = _COMPILED.get((type(self), name)) or _compile(type(self), name, factory)
        settings: list[Any] = []
        for k in range(operands, len(names)):
            settings.append(getattr(self, names[k], defaults[k]))
        if names[:1] == ["self"] or (settings and not all(isinstance(value, _NUMBERS) for value in settings)):
            raise TypeError(
                f"{self._name}: formula takes ({', '.join(names)}), expected a static method "
                "of (x, y) whose further parameters name attributes that hold numbers"
            )
        return kernel, settings, can_warn

    def _operands(self, owner: str, input: ActivityLike, target: object, batched: bool) -> tuple[Any, Any]:
        """The input in one float type, and the target, each an array, `Sequences` or a list of them."""
        if names := self._input_names:
            if not isinstance(input, (list, tuple)) or len(input) != len(names):
                raise ValueError(f"{owner}: input has shape {shapes_of(input)}, expected the list [{', '.join(names)}]")
            x = [one_array(owner, "input", member, checks.floats, batched) for member in input]
            if len({values_of(member).dtype for member in x}) > 1:
                x = map_arrays(lambda array: array.astype(np.float64, copy=False), x)
        else:
            x = one_array(owner, "input", input, checks.floats, batched)
        if self._target_counts == (0,):
            return x, converted(owner, "target", target, checks.targets)
        if isinstance(target, (list, tuple)) and len(target) in self._target_counts and is_table(target):
            y = [one_array(owner, "target", member, checks.targets, batched) for member in target]
            return x, y if len(y) > 1 else y[0]
        return x, one_array(owner, "target", target, checks.targets, batched)


def _compile(cls: type, name: str, factory: KernelFactory) -> _Compiled:
    """The compiled formula that `cls` defines or inherits. Only the package's own classes are then found by name."""
    base = next((base for base in cls.__mro__ if name in vars(base)), None)
    if base is None:
        raise TypeError(f"{cls.__name__}: there is no formula; define a static method formula(x, y)")
    formula = getattr(base, name)
    if (key := (base, formula.__code__, _constants(formula))) not in _COMPILED:
        parameters = inspect.signature(formula).parameters
        defaults = [parameter.default for parameter in parameters.values()]
        made = _Compiled(factory(helper(formula), base), list(parameters), defaults, "_is_suspect" in vars(base))
        _COMPILED.setdefault(key, made)
    if cls.__module__.startswith("sparkdl_criteria."):
        _COMPILED[cls, name] = _COMPILED[key]
    return _COMPILED[key]


def _constants(formula: Formula) -> bytes:
    """A fingerprint of the outside values that a user's formula reads, which numba freezes when it compiles."""
    if formula.__module__.startswith("sparkdl_criteria."):
        return b""
    outside = inspect.getclosurevars(formula)
    values = [*outside.globals.values(), *outside.nonlocals.values()]
    modules = [vars(value) for value in values if inspect.ismodule(value)]
    values += [module.get(name) for module in modules for name in formula.__code__.co_names]
    return pickle.dumps([value for value in values if isinstance(value, int | float | tuple | np.generic | np.ndarray)])
