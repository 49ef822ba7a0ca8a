"""The finite-difference test of a layer, which `check_gradient` runs.

The loss is the sum of the output times a fixed random `grad_output`, so one backward pass gives all its derivatives.
"""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.parameter import Parameter
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.core.tables import Activity, ActivityLike, leaves, map_arrays
from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.layers import attributes
from sparkdl_criteria.layers.arithmetic import allow_nonfinite
from sparkdl_criteria.layers.base import Layer, untrained_attributes
from sparkdl_criteria.layers.batches import float_type, with_zeros

_OWNER = "check_gradient"
# Each element costs two forward passes, so the arrays of a model share a budget.
_ELEMENTS, _MIN_PER_ARRAY = 256, 8
# Relative steps, by the float type of the output. The later ones are tried after a mismatch: a shorter step for a
# function that bends sharply, and a longer one for a layer that rounds to float32 inside.
_STEPS = {checks.FLOAT64: (1e-6, 1e-9, 1e-3), checks.FLOAT32: (1e-3,)}
# A derivative that is 0 in exact arithmetic is all rounding, so no array's scale is below this part of the largest.
_MIN_SCALE = 1e-3


class _Variable(NamedTuple):
    """An array of the input or a parameter, with the gradient that the layer gave it."""

    name: str
    value: np.ndarray
    grad: np.ndarray
    parameter: Parameter | None = None
    #: What tells it from others of the same name.
    remark: str = ""


class _Passes:
    """Runs a float64 copy of a layer on one input, each time with the same buffers and random numbers."""

    def __init__(self, layer: Layer, input: ActivityLike) -> None:
        self.layer = copy.deepcopy(layer)
        self.layer.set_weights([weight.astype(np.float64) for weight in self.layer.get_weights()])
        x = layer._checked("input", input, layer._takes_tables)
        self.x = map_arrays(lambda array: array.astype(np.float64 if array.dtype.kind == "f" else array.dtype), x)
        self._buffers = {buffer: buffer.value.copy() for buffer in self.layer._all_buffers()}
        held = [
            generator
            for member in self.layer._members()
            for generator in attributes.find(member, np.random.Generator).values()
        ]
        self._generators = [(generator.bit_generator, generator.bit_generator.state) for generator in held]
        self._global_state = np.random.get_state()
        # As in `fit`, where a pass changes no weight, and regularisers come after it.
        self._context = Context(replicated=True)

    def fix_keys(self) -> None:
        """Give each row a random key, from which PyTorch and users' layers draw, if the input works as a batch."""
        unbatched = self._context
        try:
            keys = np.random.default_rng(0).integers(1 << 64, size=len(leaves(self.x)[0]), dtype=np.uint64)
            self._context = unbatched._replace(batched=True, keys=keys)
            self.forward(map_arrays(np.copy, self.x))
        except (TypeError, ValueError):  # An error that has another cause comes again.
            self._context = unbatched

    def rewind(self) -> None:
        for buffer, value in self._buffers.items():
            buffer.value[...] = value
        for generator, state in self._generators:
            generator.state = state
        np.random.set_state(self._global_state)

    def output(self) -> np.ndarray:
        """All numbers of the output, in one float64 vector."""
        return _joined(self.forward(self.x)[0])

    def forward(self, x: Activity) -> tuple[Activity, object]:
        self.rewind()
        return self.layer._call(x, self._context)

    def backward(self, grad_output: Activity) -> Activity:
        """Add to the gradients of the parameters, and return that of the input."""
        x, grad = map_arrays(np.copy, [self.x, grad_output])
        result = self.layer._call_backward(x, self.forward(x)[1], grad, True)
        for name, used, given in (("input", x, self.x), ("grad_output", grad, grad_output)):
            if not np.array_equal(_joined(used), _joined(given), equal_nan=True):
                raise ValueError(f"{_OWNER}: {self.layer._name} writes to its {name}; work on a copy of it")
        return with_zeros(result, self.x, checks.FLOAT64)


def check_layer(layer: Layer, input: ActivityLike, tolerance: float) -> float:
    """The largest error of a derivative, as a fraction of the largest derivative in its array."""
    for problem in untrained_attributes(layer):
        warn(f"{_OWNER}: {problem}")
    passes = _Passes(layer, input)
    try:
        with allow_nonfinite():
            return _check(passes, tolerance)
    except ValueError as error:
        if "read-only" not in str(error):
            raise
        raise ValueError(
            f"{_OWNER}: {layer._name} writes to its input or to grad_output, which are read-only ({error}); "
            "work on a copy, as with x = x * 2 in place of x *= 2"
        ) from error
    finally:
        passes.rewind()


def _check(passes: _Passes, tolerance: float) -> float:
    name, random = passes.layer._name, np.random.default_rng(0)
    if passes.layer._holds_user_code():
        passes.fix_keys()
    y = passes.forward(map_arrays(np.copy, passes.x))[0]
    if not np.isfinite(output := _joined(y)).any():
        raise ValueError(f"{_OWNER}: the output of {name} has no finite number; choose an input on which it has")

    def drawn(array: np.ndarray) -> np.ndarray:
        """Outputs that are not finite are left out, as padding would be."""
        values = np.where(np.isfinite(array), random.standard_normal(array.shape), 0)
        return values.astype(float_type(array.dtype, checks.FLOAT64))

    grad_output = map_arrays(drawn, y)
    passes.layer.zero_grad_parameters()
    variables = [*_inputs("input", passes.x, passes.backward(grad_output)), *_parameters(passes.layer)]
    if not variables:
        raise ValueError(f"{_OWNER}: {name} has no weight to train and its input holds only integers; pass floats")
    if not np.allclose(passes.output(), output, 1e-12, 0, equal_nan=True):
        raise ValueError(
            f"{_OWNER}: {name} gives another output each time; seed its random numbers with context.keys, "
            "and keep state in a Buffer"
        )
    loss = _Loss(passes, grad_output)
    floor = _MIN_SCALE * max(_largest(variable.grad) for variable in variables)
    count = max(_ELEMENTS // len(variables), _MIN_PER_ARRAY)
    worst = max(_compare(loss, variable, count, floor, tolerance) for variable in variables)
    passes.backward(grad_output)
    for variable in variables:
        _check_sum(variable, floor, tolerance)
    return worst


class _Loss:
    """Central differences of the sum of the output times `grad_output`."""

    def __init__(self, passes: _Passes, grad_output: Activity) -> None:
        self.name, self._passes, self._factors = passes.layer._name, passes, _joined(grad_output)
        dtype = min((values_of(member).dtype for member in leaves(grad_output)), key=lambda dtype: dtype.itemsize)
        self.steps, self._epsilon = _STEPS[dtype], float(np.finfo(dtype).eps)

    def change(self, array: np.ndarray, indices: np.ndarray, steps: np.ndarray) -> tuple[float, float]:
        """Half the change of the loss from `array.flat[indices] - steps` to `+ steps`, and a bound on its rounding."""
        values, outputs = array.flat[indices], []
        try:
            for moved in (values + steps, values - steps):
                array.flat[indices] = moved
                outputs.append(self._passes.output())
        finally:
            array.flat[indices] = values
        changed = (outputs[0] != outputs[1]) & (self._factors != 0)
        above, below, factors = outputs[0][changed], outputs[1][changed], self._factors[changed]
        return float(factors @ (above - below)) / 2, 2 * self._epsilon * float(np.linalg.norm(factors * above))


def _compare(loss: _Loss, variable: _Variable, count: int, floor: float, tolerance: float) -> float:
    """The largest error among `count` elements and the most suspect one."""
    random = np.random.default_rng(1)
    indices, scale = np.flatnonzero(np.isfinite(variable.value)), max(_largest(variable.grad), floor)
    try:
        if len(indices) > count:
            suspect = _most_suspect(loss, variable, indices, random)
            indices = np.union1d(random.choice(indices, count, replace=False), suspect)
        return max((_compare_element(loss, variable, int(k), scale, tolerance) for k in indices), default=0.0)
    except checks.BadElement:
        if variable.parameter is not None or (variable.value % 1).any():
            raise
        return 0.0  # Ids may come as floats, and a layer refuses them once they are moved.


def _compare_element(loss: _Loss, variable: _Variable, index: int, scale: float, tolerance: float) -> float:
    actual, rates = float(variable.grad.flat[index]), []
    for relative in loss.steps:
        step = _steps(variable.value, np.array([index]), relative)
        rate, noise = np.array(loss.change(variable.value, np.array([index]), step)) / step
        rates.append(rate)
        if (error := max(abs(actual - rate) - noise, 0) / (max(scale, abs(rate)) or 1)) <= tolerance:
            return float(error)
    nearest = min(rates, key=lambda rate: abs(actual - rate))
    advice = "correct the derivative, or move the input off a kink"
    if np.ptp(rates) > abs(actual - nearest):
        advice += "; the rate depends on the step, so if the layer rounds to float32 inside, pass a larger tolerance"
    if not variable.grad.any():
        advice = "add to its grad" if variable.parameter else "return the input's gradient"
        advice += " in compute_gradient"
    raise ValueError(
        f"{_OWNER}: {loss.name} gives the derivative {actual:.6g} at {_place(variable, index)}, but its output "
        f"changes at the rate {nearest:.6g}; {advice}"
    )


def _most_suspect(loss: _Loss, variable: _Variable, indices: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Find a wrong derivative that a sample would miss, as in the few rows of an embedding that were looked up.

    All elements move at once, and the half whose change is further from the predicted one is searched on.
    """
    steps = _steps(variable.value, indices, loss.steps[0] * random.uniform(-1, 1, len(indices)))

    def mismatch(part: slice) -> float:
        predicted = variable.grad.flat[indices[part]] @ steps[part]
        return np.nan_to_num(abs(loss.change(variable.value, indices[part], steps[part])[0] - predicted), nan=np.inf)

    while (half := len(indices) // 2) > 0:
        part = max(slice(half), slice(half, None), key=mismatch)
        indices, steps = indices[part], steps[part]
    return indices


def _check_sum(variable: _Variable, floor: float, tolerance: float) -> None:
    """After a second backward pass, a parameter's gradient must be twice what it was."""
    if variable.parameter is None or not variable.grad.size:
        return
    twice = variable.parameter._dense_grad()
    index = int(np.argmax(errors := np.abs(twice - 2 * variable.grad)))
    if not errors.flat[index] <= min(tolerance, 0.1) * max(_largest(variable.grad), floor):
        raise ValueError(
            f"{_OWNER}: the gradient at {_place(variable, index)} is {variable.grad.flat[index]:.6g} after one "
            f"backward pass and {twice.flat[index]:.6g} after two, expected their sum; add to grad with += and do not "
            "overwrite it"
        )


def _inputs(name: str, x: Any, grad: Any) -> Iterator[_Variable]:
    if isinstance(x, list):
        for number, pair in enumerate(zip(x, grad, strict=True)):
            yield from _inputs(f"{name}[{number}]", *pair)
    elif values_of(x).dtype.kind == "f" and grad is not None:
        yield _Variable(name if x is values_of(x) else f"{name}.values", values_of(x), values_of(grad).copy())


def _parameters(layer: Layer) -> Iterator[_Variable]:
    names: dict[object, str] = {}
    for member in layer._members():
        for name, array in member._local_state().items():
            names.setdefault(array, f"{member._name}.{name}")
    for number, parameter in enumerate(layer._parameters()):
        if not parameter.frozen:
            is_unique = list(names.values()).count(name := names[parameter]) == 1
            remark = "" if is_unique else f" (array {number} of get_weights)"
            yield _Variable(name, parameter.value, parameter._dense_grad(), parameter, remark)


def _steps(array: np.ndarray, indices: np.ndarray, relative: float | np.ndarray) -> np.ndarray:
    """Steps that the values can take exactly."""
    values = array.flat[indices]
    return (values + relative * np.maximum(np.abs(values), 1)) - values


def _place(variable: _Variable, index: int) -> str:
    return f"{variable.name}{[int(k) for k in np.unravel_index(index, variable.value.shape)] or ''}{variable.remark}"


def _largest(grad: np.ndarray) -> float:
    return float(np.abs(grad).max(initial=0, where=np.isfinite(grad)))


def _joined(activity: Activity) -> np.ndarray:
    return np.concatenate([values_of(member).ravel() for member in leaves(activity)], dtype=np.float64)
