"""What pointwise and row-wise criteria share: a formula that is compiled into a loop, and its checked operands."""

import functools
import inspect
import pickle
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import Sequences, values_of
from sparkdl_criteria.core.tables import converted, is_table, leaves, map_arrays, shapes_of
from sparkdl_criteria.criteria.engine.base import BuiltInCriterion
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.domains import Fault
from sparkdl_criteria.criteria.engine.loops import Kernel
from sparkdl_criteria.criteria.engine.plain import is_input, is_target
from sparkdl_criteria.criteria.engine.zero_padding import RealTarget

# Spark sends a class that a script defines with every task, each time with new function objects but equal code.
_KERNELS: dict[tuple[type, Any, bytes], tuple[Kernel, list[inspect.Parameter]]] = {}
_NUMBERS = int, float, np.number


class FormulaCriterion(BuiltInCriterion):
    """A criterion whose static method `formula` takes its operands, then settings named after attributes."""

    size_average = True
    formula: ClassVar[Callable[..., Any]]
    #: What the arrays of the input are, if it is a table.
    _input_names: ClassVar[tuple[str, ...]] = ()
    #: The numbers of arrays that the target may have.
    _target_counts: ClassVar[tuple[int, ...]] = (1,)

    def __init__(self, size_average: bool = True) -> None:
        self.size_average = checks.flag(self._name, "size_average", size_average)

    def _faults(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[Fault]:
        """Where the formula gives NaN on purpose. Asked only after a NaN loss, so good input pays nothing for it."""
        return []

    def _explain_nan(self, inputs: list[np.ndarray], targets: list[np.ndarray], frame: BatchInfo, samples: int) -> None:
        for fault in self._faults(inputs, targets):
            wrong = self._counted(fault.wrong.reshape(samples, -1), targets, frame)
            if wrong.any():
                raise checks.bad_element(self._name, fault.name, fault.array, int(wrong.argmax()), fault.expected)

    def _counted(self, marks: np.ndarray, targets: list[np.ndarray], frame: BatchInfo) -> np.ndarray:
        """Boolean [samples, elements], without the marks on padding and on samples of weight 0."""
        if frame.padding is not None:
            marks = marks & ~frame.is_padding(targets[0]).reshape(marks.shape)
        return marks & (frame.weights > 0)[:, None] if len(frame.weights) else marks

    def _real_targets(self, target: Any) -> list[RealTarget]:
        return [] if self._target_counts == (0,) else [RealTarget(leaves(target)[0], self.elementwise)]

    def _compiled(
        self, loop: Callable[[Kernel, Any], Kernel], operands: int, name: str = "formula"
    ) -> tuple[Kernel, list[Any]]:
        """The kernel that `loop` makes of the formula and the class that defines it, and the settings' values."""
        home = defining_class(type(self), name)
        formula = getattr(home, name)
        if (found := _KERNELS.get(key := (home, formula.__code__, _constants(formula)))) is None:
            found = _KERNELS.setdefault(
                key, (loop(helper(formula), home), list(inspect.signature(formula).parameters.values()))
            )
        kernel, parameters = found
        settings = [getattr(self, setting.name, setting.default) for setting in parameters[operands:]]
        numeric = not settings or all(isinstance(value, _NUMBERS) for value in settings)
        if not numeric or (parameters and parameters[0].name == "self"):
            raise TypeError(
                f"{self._name}: formula takes ({', '.join(own.name for own in parameters)}), expected a static method "
                "of (x, y) whose further parameters name attributes that hold numbers"
            )
        return kernel, settings

    def _plain_input(self, input: Any) -> np.ndarray | None:
        """The first array of an input that `plain` takes."""
        if not self._input_names:
            return input if is_input(input) else None
        if type(input) in (list, tuple) and len(input) == len(self._input_names) == 2 and is_input(x := input[0]):
            return x if is_target(input[1], x.shape) and input[1].dtype == x.dtype else None
        return None

    def _operands(self, input: Any, target: Any, frame: BatchInfo) -> tuple[Any, Any]:
        """The input in one float type, and the target, each an array, `Sequences` or a list of them."""
        owner, names = self._name, self._input_names
        if names:
            if not isinstance(input, list | tuple) or len(input) != len(names):
                raise ValueError(f"{owner}: input has shape {shapes_of(input)}, expected the list [{', '.join(names)}]")
            x = [one_array(owner, "input", member, checks.floats, frame) for member in input]
            if len({values_of(member).dtype for member in x}) > 1:
                x = map_arrays(lambda array: array.astype(np.float64, copy=False), x)
        else:
            x = one_array(owner, "input", input, checks.floats, frame)
        if self._target_counts == (0,):
            return x, converted(owner, "target", target, checks.targets)
        if is_table(target) and len(target) in self._target_counts:
            y = [one_array(owner, "target", member, checks.targets, frame) for member in target]
        else:
            y = [one_array(owner, "target", target, checks.targets, frame)]
        return x, y if len(y) > 1 else y[0]


def _constants(formula: Any) -> bytes:
    """A fingerprint of the outside values that a user's formula reads, which numba fixes when it compiles."""
    if formula.__module__.startswith("sparkdl_criteria."):
        return b""
    outside = inspect.getclosurevars(formula)
    values = [*outside.globals.values(), *outside.nonlocals.values()]
    modules = [vars(value) for value in values if inspect.ismodule(value)]
    values += [module.get(name) for module in modules for name in formula.__code__.co_names]
    return pickle.dumps([value for value in values if isinstance(value, int | float | tuple | np.generic | np.ndarray)])


@functools.cache
def defining_class(kind: type, name: str) -> type:
    """The class from which `kind` has the formula of that name."""
    for home in kind.__mro__:
        if name in vars(home):
            return home
    raise TypeError(f"{kind.__name__}: there is no formula; define a static method formula(x, y)")


def one_array(
    owner: str, name: str, value: Any, convert: Callable[[str, str, Any], np.ndarray], frame: BatchInfo
) -> Any:
    """An array or `Sequences`. A caller's list of rows is stacked, but a table whose members have rows is not."""
    if isinstance(value, np.ndarray):
        return convert(owner, name, value)
    if value is None:
        raise TypeError(f"{owner}: {name} is None, expected an array; on Spark, name its column in {name}_col")
    if frame.batched and is_table(value) and len(value) > 1:
        raise TypeError(
            f"{owner}: {name} is a list of {len(value)} arrays, expected one array; "
            "Sequences.from_list joins a list of sequences"
        )
    if is_table(value) and len(value) == 1 and frame.batched:
        value = value[0]
    return converted(owner, name, value, convert) if isinstance(value, Sequences) else convert(owner, name, value)
