"""Turning what users pass into what kernels take, or into an error that says who, what, which value and what to do."""

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from sparkdl_criteria.core.devices import DeviceArray, is_on_gpu
from sparkdl_criteria.core.remedies import Remedy

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_FLOAT_TYPES = frozenset((FLOAT32, FLOAT64))
KERNEL_TYPES = frozenset(map(np.dtype, (np.uint8, np.int32, np.int64, np.float32, np.float64)))
COPY_TO_HOST = "copy it to the host, as with .cpu(), .get() or .copy_to_host()"


class _Unstated(int):
    """A default that can be told from the same number written by the caller."""

    def __reduce__(self) -> str:
        return "UNSTATED_ZERO"


#: BigDL's default padding, which cannot serve where labels or ids count from 0.
UNSTATED_ZERO = _Unstated(0)


class BadElement(ValueError):
    """A wrong number in an array, or a text about one row. Code that reshaped the array corrects the position."""

    def __init__(self, owner: str, name: str, position: tuple[int, ...], value: Any, expected: str) -> None:
        super().__init__(owner, name, position, value, expected)
        self.owner, self.name, self.position, self.value, self.expected = owner, name, position, value, expected

    def __str__(self) -> str:
        place = f"[{', '.join(str(index) for index in self.position)}]" if self.position else ""
        is_whole = not isinstance(self.value, str) and float(self.value).is_integer() and abs(float(self.value)) < 1e15
        shown = int(self.value) if is_whole else self.value
        return f"{self.owner}: {self.name}{place} is {shown!s}, expected {self.expected}"

    def at(self, *position: int) -> "BadElement":
        """The same error about another position."""
        return BadElement(self.owner, self.name, position, self.value, self.expected)


class NotANumber(TypeError):
    """An element such as None or a string."""

    def __str__(self) -> str:
        return "{}: {} is {!r:.60}, expected {}".format(*self.args)


class BadShapes(ValueError):
    """An input and a target that do not fit a criterion. Code that reshaped them corrects the shapes."""

    def __init__(self, owner: str, input_shape: object, target_shape: object, expected: str, advice: str = "") -> None:
        super().__init__(owner, input_shape, target_shape, expected, advice)
        self.owner, self.shapes, self.expected, self.advice = owner, (input_shape, target_shape), expected, advice

    def __str__(self) -> str:
        return self.naming("input", "target")

    def naming(self, input: str, target: str) -> str:
        """The error, with these names for the two."""
        shapes = f"{input} has shape {self.shapes[0]} and {target} {self.shapes[1]}"
        return f"{self.owner}: {shapes}, expected {self.expected}" + f"; {self.advice}" * bool(self.advice)


class BadShape(ValueError):
    """An input that does not fit a layer."""

    #: The name of an earlier layer whose size the input has, if the input is not the user's.
    source: str | None = None

    def __str__(self) -> str:
        advice = f"; it comes from the {self.source} before, so make the layers' sizes agree" if self.source else ""
        return "{}: input has shape {}, expected {}".format(*self.args) + advice


@contextlib.contextmanager
def reindexing_errors(rows: np.ndarray | None) -> Iterator[None]:
    """Turn a error about `array[rows]` into one about `array`."""
    try:
        yield
    except BadElement as error:
        if rows is None or not error.position:
            raise
        raise error.at(rows[error.position[0]], *error.position[1:]) from None


def expected_for_nan(attempt: Callable[[], object]) -> str:
    """What a missing target should have been. `attempt` binds NaN in its place, so that labels give their range."""
    with contextlib.suppress(ValueError, TypeError):
        try:
            attempt()
        except BadElement as error:
            if error.name == "target" and math.isnan(error.value):
                return error.expected
    return "a number"


def bad_element(owner: str, name: str, array: np.ndarray, flat_index: int, expected: str) -> BadElement:
    """The error about `array.flat[flat_index]`."""
    position = tuple(int(index) for index in np.unravel_index(flat_index, array.shape))
    return BadElement(owner, name, position, array[position], expected)


def bad_index(owner: str, name: str, array: np.ndarray, flat_index: int, noun: str, base: int, size: int) -> BadElement:
    """The error about a label or id outside `base .. base + size - 1`, with a hint if it is off by one."""
    value, expected = array.flat[flat_index], f"{noun} in {base}..{base + size - 1}"
    if (base, value) in ((1, 0), (0, size)):
        expected += f"; if yours count from {1 - base}, {Remedy.INDEX_BASE.text(1 - base)}"
    return bad_element(owner, name, array, flat_index, expected)


def numeric(owner: str, name: str, value: Any) -> np.ndarray:
    """`value` as a contiguous array of real numbers, copied only if it has to be."""
    if type(value) is not np.ndarray:
        if type(value) is DeviceArray:
            return value  # type: ignore[return-value]
        if is_on_gpu(value):
            raise TypeError(f"{owner}: {name} is on a GPU, expected an array in host memory; {COPY_TO_HOST}")
        if np.ma.is_masked(value):
            raise TypeError(f"{owner}: {name} is a masked array; call its filled() with the value you mean")
        try:
            value = np.asarray(value)
        except ValueError:
            raise ValueError(
                f"{owner}: the rows of {name} differ in length; pad them, or pass Sequences.from_list({name})"
            ) from None
    if value.dtype.kind not in "fiub":
        for position, element in np.ndenumerate(value):
            if not isinstance(element, numbers.Real):
                place = str(list(position)) if position else ""
                raise NotANumber(owner, name + place, element, "a number")
        value = value.astype(FLOAT64)
    flags = value.flags
    return value if flags.c_contiguous and flags.aligned else value.copy()


def floats(owner: str, name: str, value: object, dtype: np.dtype | None = None) -> np.ndarray:
    """`value` in `dtype`. Without one float32 and float64 stay, float16 becomes float32, and integers float64."""
    if type(value) is np.ndarray and dtype is None and value.dtype in _FLOAT_TYPES and value.flags.carray:
        return value
    array = numeric(owner, name, value)
    if dtype is None:
        dtype = FLOAT32 if array.dtype.kind == "f" and array.dtype.itemsize <= 4 else FLOAT64
    return array if array.dtype == dtype else array.astype(dtype)


def targets(owner: str, name: str, value: object) -> np.ndarray:
    """Targets or ids in one of the few types that kernels are compiled for. Their range is not checked here."""
    if type(value) is np.ndarray and value.dtype in KERNEL_TYPES and value.flags.carray:
        return value
    array = numeric(owner, name, value)
    if array.dtype in KERNEL_TYPES:
        return array
    if array.dtype.kind == "b":
        return array.view(np.uint8)
    return array.astype(np.int64 if np.can_cast(array.dtype, np.int64) else FLOAT64)


def same_squeezed_shape(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether two shapes agree once their axes of length one are dropped."""
    return first == second or [n for n in first if n != 1] == [n for n in second if n != 1]


def whole_number(owner: str, name: str, value: object, lowest: int = 1, highest: float = math.inf) -> int:
    """A setting that must be an integer in `lowest..highest`."""
    expected = f"a whole number {f'of at least {lowest}' if highest == math.inf else f'in {lowest}..{highest}'}"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{owner}: {name} is {value!r}, expected {expected}")
    if not (lowest <= float(value) <= highest and float(value).is_integer()):
        raise ValueError(f"{owner}: {name} is {value}, expected {expected}")
    return int(value)  # type: ignore[call-overload]


def real_number(owner: str, name: str, value: object, interval: str = "(-inf, inf)") -> float:
    """A setting that must lie in an interval, written as in "[0, 1)"."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{owner}: {name} is {value!r}, expected a number in {interval}")
    number, (lowest, highest) = float(value), map(float, interval[1:-1].split(","))
    if not (
        lowest < number < highest or (interval[0], number) == ("[", lowest) or (number, interval[-1]) == (highest, "]")
    ):
        raise ValueError(f"{owner}: {name} is {value}, expected a number in {interval}")
    return number


def flag(owner: str, name: str, value: object) -> bool:
    """A setting that must be true or false. Strings are refused, because "false" is true."""
    if not (isinstance(value, numbers.Integral | np.bool_) and value in (0, 1)):
        raise TypeError(f"{owner}: {name} is {value!r}, expected True or False")
    return bool(value)
