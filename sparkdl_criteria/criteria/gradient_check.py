"""A finite-difference test for a custom criterion or layer."""

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.core.tables import Activity, ActivityLike, converted, leaves, map_arrays
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.layers.base import Layer, as_layer
from sparkdl_criteria.layers.gradient_check import check_layer

_OWNER = "check_gradient"
_STEP = 1e-6
_MAX_ELEMENTS = 500


def check_gradient(
    criterion: Criterion | Layer, input: ActivityLike, target: "ActivityLike | None" = None, *, tolerance: float = 1e-5
) -> float:
    """Compare the gradient of a criterion or a layer with central differences, in float64.

    Of a criterion it tests up to 500 elements of each input, and for a NumPy criterion also `size_average`.

    Of a layer it tests the input, unless that is integers, and every parameter that is not frozen: a sample of each
    array, and the element that a search of the whole array finds most suspect. It also tests that gradients add up,
    and that the input is not written to. It runs a copy of the layer in the layer's mode, with one dropout mask.

    Parameters
    ----------
    criterion : Criterion, Layer or torch.nn.Module
        What to test.
    input : array-like, Sequences, or a list of them
        A small batch with a finite result, away from kinks.
    target : array-like, Sequences, or a list of them, optional
        For a criterion.
    tolerance : float, default 1e-5
        The largest difference allowed, as a fraction of the largest derivative.

    Returns
    -------
    float
        The largest difference, as a fraction of the largest derivative.

    Raises
    ------
    ValueError
        If that exceeds `tolerance`, or another of these tests fails. It names the array and the position.

    Examples
    --------
    >>> sdc.check_gradient(sdc.MSECriterion(), [1.0, 3.0], [0.0, 0.0]) < 1e-5
    True
    >>> sdc.check_gradient(sdc.Linear(2, 3), [[1.0, 3.0]]) < 1e-5
    True
    """
    tolerance = checks.real_number(_OWNER, "tolerance", tolerance, "(0, inf)")
    if isinstance(criterion, Criterion):
        return _check_criterion(criterion, input, target, tolerance)
    if (layer := as_layer(criterion)) is None:
        raise TypeError(f"{_OWNER}: criterion is {criterion!r:.80}, expected an instance of a criterion or of a layer")
    if target is not None:
        raise TypeError(f"{_OWNER}: {layer._name} is a layer, which takes no target; pass several inputs as one list")
    return check_layer(layer, input, tolerance)


def _check_criterion(
    criterion: Criterion, input: ActivityLike, target: "ActivityLike | None", tolerance: float
) -> float:
    x = map_arrays(lambda array: array.astype(np.float64), converted(_OWNER, "input", input, checks.floats))
    loss, gradient = criterion.forward_backward(x, target)
    if not np.isfinite(loss):
        raise ValueError(f"{_OWNER}: the loss of {criterion._name} is {loss}; choose an input on which it is finite")
    worst = 0.0
    arrays, grads = map(values_of, leaves(x)), map(values_of, leaves(gradient))
    for number, (array, grad) in enumerate(zip(arrays, grads, strict=True)):
        indices = np.sort(np.random.default_rng(0).choice(array.size, min(array.size, _MAX_ELEMENTS), replace=False))
        expected = np.array([_central_difference(criterion, x, target, array.reshape(-1), index) for index in indices])
        actual, noise = grad.reshape(-1)[indices], 4 * np.spacing(abs(loss)) / _STEP
        errors = (np.abs(actual - expected) - noise).clip(0) / (np.abs([*actual, *expected]).max(initial=0) or 1)
        if not (errors <= tolerance).all():
            k = int(np.argmax(~np.isfinite(actual) if not np.isfinite(actual).all() else errors))
            position = [int(i) for i in np.unravel_index(indices[k], array.shape)]
            name = f"input[{number}]{position}" if isinstance(x, list) else f"input{position}"
            raise ValueError(
                f"{_OWNER}: {criterion._name} gives the derivative {actual[k]:.6g} at {name}, but its loss changes at "
                f"the rate {expected[k]:.6g}; correct the derivative, or move the input off a kink"
            )
        worst = max(worst, float(errors.max(initial=0)))
    if not getattr(criterion, "_built_in", False) and criterion.size_average is not None:
        _check_averaging(criterion, x, converted(_OWNER, "target", target, checks.numeric), loss, tolerance)
    return worst


def _central_difference(
    criterion: Criterion, x: Activity, target: "ActivityLike | None", flat: np.ndarray, index: int
) -> float:
    """The numerical derivative in `flat[index]`, where `flat` is a view of one array of `x`."""
    value, losses = flat[index], []
    if not np.isfinite(value):  # Padding, or a class that is ruled out.
        return 0.0
    step = _STEP * max(abs(value), 1)
    for flat[index] in (value + step, value - step):
        losses.append(float(criterion.forward(x, target)))
    flat[index] = value
    return (losses[0] - losses[1]) / (2 * step)


def _check_averaging(criterion: Criterion, x: Activity, y: "Activity | None", loss: float, tolerance: float) -> None:
    """Repeating the batch must leave a mean as it is, and double a sum."""
    if leaves(x)[0].ndim < (1 if criterion.elementwise else 2):
        return
    repeated = (map_arrays(lambda array: np.concatenate([array] * 2), operand) for operand in (x, y))
    twice = float(criterion.forward(*repeated))
    if abs(twice - loss * (1 if criterion.size_average else 2)) > tolerance * abs(loss):
        raise ValueError(
            f"{_OWNER}: {criterion._name} has size_average={criterion.size_average}, but with every sample twice its "
            f"loss goes from {loss:.6g} to {twice:.6g}; set True for a mean over samples and False for a sum"
        )
