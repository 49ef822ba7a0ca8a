"""Why a loss is not finite, or why no target counts, in words for the user."""

import math

import numpy as np

from sparkdl_criteria.core.collective import SINGLE_WORKER
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.core.tables import Activity, leaves
from sparkdl_criteria.core.trainable import parameters_of
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.samples import MODEL_OUTPUT, Samples, describe_origin

ADVICE = "look for NaN or infinity in the data, lower the learning rate, or pass max_grad_norm"
NOTHING_COUNTS = (
    "every one is padding, the label -1, or of weight 0, or the sequences are empty; "
    "check the target column, padding_value and the weights"
)
_DIVERGED = "lower the learning rate, pass max_grad_norm, or scale the inputs down"


def all_weights_zero(column: str | None) -> str:
    """The cause and the remedy if all sample weights are 0."""
    return f"every row has the weight 0 in {column}; check that column, or leave weight_col out"


def is_finite(array: np.ndarray) -> bool:
    """Whether all numbers are. It makes no temporary array, which for a large table would be a quarter of its size."""
    return not array.size or bool(np.isfinite([array.min(), array.max()]).all())


def find_cause(trained: tuple[Layer, Criterion], samples: Samples, context: Context) -> str | None:
    """The first of these rows whose loss is not finite, with the value that makes it so and the remedy."""
    model, criterion = trained
    if not all(is_finite(parameter.value) for parameter in parameters_of("fit", trained)):
        return f"the model's weights are not finite; {_DIVERGED}"
    if samples.is_blank:
        return None
    # Not every worker gets here, so the model and the criterion must not wait for the others.
    output = model._call(samples.input, context._replace(collective=SINGLE_WORKER))[0]
    bound = samples.bind(criterion, output, np.arange(len(samples.origins)))
    bound.run()
    if not len(rows := np.flatnonzero(~np.isfinite(bound.totals._group_losses(bound.group_offsets())))):
        return None
    # Batch normalisation spreads one row's NaN to all rows, so a row with such an input goes first.
    rows, names = rows[samples.origins[rows].argsort()].tolist(), leaves(samples.roles.input)
    row = next((row for row in rows if _not_finite(names, samples.input, row)), rows[0])
    origin, fill = describe_origin(samples.origins[row]), "fill it or filter such rows out"
    if value := _not_finite(names, samples.input, row):
        return f"{value} in {origin}; {fill}"
    if value := _not_finite([MODEL_OUTPUT] * len(leaves(output)), output, row):
        return f"{value} for {origin}, whose inputs are finite; {_DIVERGED}"
    masks_nan = criterion._nan_is_padding() and criterion._masks_elements()
    if value := _not_finite(leaves(samples.roles.target), samples.target, row, masks_nan):
        in_array = criterion._masks_elements() and all(np.ndim(array[row]) for array in leaves(samples.target))
        return f"{value} in {origin}; {fill}" + f", or {Remedy.NAN_PADDING.text()}" * (in_array and not masks_nan)
    return f"so is that of {origin} alone, though its values and the model's output are finite; {_DIVERGED}"


def first_cause(group: ProcessGroup, cause: str | None) -> str:
    """The cause that the first worker with one has found, on every worker."""
    messages = group.all_gather({"cause": np.frombuffer((cause or "").encode(), np.uint8)})
    return next(filter(None, (message["cause"].tobytes().decode() for message in messages)), ADVICE)


def _not_finite(names: list[str], batches: Activity, row: int, nan_is_padding: bool = False) -> str | None:
    """The first value of a row that is not finite, in words such as "features[2] is NaN"."""
    for name, batch in zip(names, leaves(batches), strict=True):
        values = np.asarray(batch[row])
        for position in np.argwhere(np.isinf(values) if nan_is_padding else ~np.isfinite(values))[:1].tolist():
            value = float(values[tuple(position)])
            return f"{name}{position or ''} is {'NaN' if math.isnan(value) else value}"
    return None


def nan_or_infinite(value: float) -> str:
    """The word for a value that is not finite."""
    return "NaN" if math.isnan(value) else "infinite"
