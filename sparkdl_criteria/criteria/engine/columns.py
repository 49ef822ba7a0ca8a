"""One array of [..., 2] in place of a table of two, for a model with one output that predicts two parameters."""

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import Batch, like, values_of
from sparkdl_criteria.core.tables import Activity, leaves
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss, GradScales


def split_columns(x: Batch) -> list[Batch]:
    """A contiguous copy of each column of the last axis."""
    values = values_of(x)
    return [like(x, values[..., k].copy()) for k in range(values.shape[-1])]


class ColumnsLoss(BoundLoss):
    """A criterion that is bound to `split_columns(input)`, with the gradient in the form of `input`.

    Only the last column may have values that the criterion refuses.
    """

    def __init__(self, input: Batch, inner: BoundLoss) -> None:
        self.input, self.totals, self._inner = input, inner.totals, inner

    def run(
        self, grad_scales: GradScales | None = None, grad_input: "Activity | None" = None, accumulate: bool = False
    ) -> None:
        columns = None if grad_input is None else self._inner.new_grad_input()
        try:
            self._inner.run(grad_scales, columns)
        except checks.BadElement as error:
            last = len(self._inner.input) - 1
            raise (error.at(*error.position, last) if error.name == "input" else error) from None
        for k, column in enumerate(leaves(columns)):
            grad: np.ndarray = values_of(leaves(grad_input)[0])[..., k]
            grad[...] = grad + values_of(column) if accumulate else values_of(column)
