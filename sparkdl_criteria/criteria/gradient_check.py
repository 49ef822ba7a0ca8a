"""A finite-difference test for a custom criterion."""

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.core.tables import Activity, ActivityLike, converted, leaves, map_arrays
from sparkdl_criteria.criteria.engine.base import Criterion, checked_criterion

_OWNER = "check_gradient"
_STEP = 1e-6
_MAX_ELEMENTS = 500


def check_gradient(
    criterion: Criterion, input: ActivityLike, target: "ActivityLike | None", *, tolerance: float = 1e-5
) -> float:
    """Compare a criterion's `backward` with central differences of its `forward`.

    It works in float64, on up to 500 elements of each input. For a NumPy criterion it also tests `size_average`.

    Parameters
    ----------
    criterion : Criterion
        The criterion to test.
    input, target : array-like, Sequences, or a list of them
        A batch with a finite loss, away from the loss's kinks.
    tolerance : float, default 1e-5
        The largest difference allowed, as a fraction of the largest derivative.

    Returns
    -------
    float
        The largest difference, as a fraction of the largest derivative.

    Raises
    ------
    ValueError
        If that exceeds `tolerance`, the loss is not finite, or `size_average` does not match the loss.

    Examples
    --------
    >>> sdc.check_gradient(sdc.MSECriterion(), [1.0, 3.0], [0.0, 0.0]) < 1e-5
    True
    """
    checked_criterion(_OWNER, criterion)
    tolerance = checks.real_number(_OWNER, "tolerance", tolerance, "(0, inf)")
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
