"""A test for a criterion of one's own."""

from typing import Any

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.core.tables import converted, leaves, map_arrays
from sparkdl_criteria.criteria.engine.base import Criterion, checked_criterion

_OWNER = "check_gradient"
_STEP = 1e-6
_MOST_ELEMENTS = 500


def check_gradient(criterion: Criterion, input: Any, target: Any, *, tolerance: float = 1e-5) -> float:
    """Compare `backward` with central differences of `forward`, in float64, on up to 500 elements of each input.

    Returns the largest difference as a fraction of the largest derivative, or raises `ValueError` if that exceeds
    `tolerance`. Choose an input away from the loss's kinks. For a NumPy criterion it also tests `size_average`.
    """
    checked_criterion(_OWNER, criterion)
    tolerance = checks.real_number(_OWNER, "tolerance", tolerance, "(0, inf)")
    x = map_arrays(lambda array: array.astype(np.float64), converted(_OWNER, "input", input, checks.floats))
    loss, gradient = criterion.forward_backward(x, target)
    if not np.isfinite(loss):
        raise ValueError(f"{_OWNER}: the loss of {criterion._name} is {loss}; choose an input on which it is finite")
    worst = 0.0
    for number, (array, slopes) in enumerate(
        zip(map(values_of, leaves(x)), map(values_of, leaves(gradient)), strict=True)
    ):
        places = np.sort(np.random.default_rng(0).choice(array.size, min(array.size, _MOST_ELEMENTS), replace=False))
        expected = np.array([_difference(criterion, x, target, array.reshape(-1), place) for place in places])
        given, noise = slopes.reshape(-1)[places], 4 * np.spacing(abs(loss)) / _STEP
        errors = (np.abs(given - expected) - noise).clip(0) / (np.abs([*given, *expected]).max(initial=0) or 1)
        if not (errors <= tolerance).all():
            k = int(np.argmax(~np.isfinite(given) if not np.isfinite(given).all() else errors))
            position = [int(index) for index in np.unravel_index(places[k], array.shape)]
            name = f"input[{number}]{position}" if isinstance(x, list) else f"input{position}"
            raise ValueError(
                f"{_OWNER}: {criterion._name} gives the derivative {given[k]:.6g} at {name}, but its loss changes at "
                f"the rate {expected[k]:.6g}; correct the derivative, or move the input off a kink"
            )
        worst = max(worst, float(errors.max(initial=0)))
    if not getattr(criterion, "_built_in", False) and criterion.size_average is not None:
        _check_averaging(criterion, x, converted(_OWNER, "target", target, checks.numeric), loss, tolerance)
    return worst


def _difference(criterion: Criterion, x: Any, target: Any, flat: np.ndarray, place: int) -> float:
    value, losses = flat[place], []
    if not np.isfinite(value):  # Padding, or a class that is ruled out.
        return 0.0
    step = _STEP * max(abs(value), 1)
    for flat[place] in (value + step, value - step):
        losses.append(float(criterion.forward(x, target)))
    flat[place] = value
    return (losses[0] - losses[1]) / (2 * step)


def _check_averaging(criterion: Criterion, x: Any, y: Any, loss: float, tolerance: float) -> None:
    """Every sample twice must leave a mean as it is, and double a sum."""
    if leaves(x)[0].ndim < (1 if criterion.elementwise else 2):
        return
    twice = float(criterion.forward(*(map_arrays(lambda array: np.concatenate([array] * 2), side) for side in (x, y))))
    if abs(twice - loss * (1 if criterion.size_average else 2)) > tolerance * abs(loss):
        raise ValueError(
            f"{_OWNER}: {criterion._name} has size_average={criterion.size_average}, but with every sample twice its "
            f"loss goes from {loss:.6g} to {twice:.6g}; set True for a mean over samples and False for a sum"
        )
