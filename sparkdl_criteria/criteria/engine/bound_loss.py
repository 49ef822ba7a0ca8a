"""A criterion bound to one batch: what `bind` returns, and what a caller, a container or a training step runs."""

import abc
from typing import Any

import numpy as np

from sparkdl_criteria.core.sequences import Sequences, describe_shape, same_layout, values_of
from sparkdl_criteria.core.tables import Activity, copy_or_add, is_table, leaves, map_arrays, shapes_of
from sparkdl_criteria.criteria.engine.totals import Totals

#: For each term of the loss and each of its segments, the derivative of the loss in that segment's sum.
GradScales = list[np.ndarray]


class BoundLoss(abc.ABC):
    """A criterion bound to one checked batch.

    Binding fills the divisors and counts of `totals`, and `run` then fills the sums. The steps are apart because a
    gradient is scaled by the divisors, and under `fit` those are first added up over all workers. A gradient
    that depends on the sums too, as with an `OverlapReduction`, has them filled before `run`. On a GPU, where
    a batch always stands alone, `run` also checks the labels and counts, so that a call waits only once.
    """

    #: The input as it will be read, an `Activity`. The gradient has the same form.
    input: Any
    totals: Totals

    @abc.abstractmethod
    def run(
        self, grad_scales: GradScales | None = None, grad_input: "Activity | None" = None, accumulate: bool = False
    ) -> None:
        """Sum the losses. Given `Totals._grad_scales()`, also write to the contiguous `grad_input`, or add to it."""

    def new_grad_input(self) -> Activity:
        """Uninitialised arrays in the form of the input."""
        return map_arrays(np.empty_like, self.input)

    def group_offsets(self) -> list[np.ndarray]:
        """For each term of `totals`, where the segments of each of the caller's groups start, and the last ones end."""
        return [np.arange(sums.shape[1] + 1) for sums in self.totals._sums]

    def loss_and_grad(self, owner: str, target: object, out: "Activity | None") -> tuple[float, Activity]:
        """`run` for a batch that stands alone, so that its own divisors scale the gradient."""
        grad_input = out if out is not None and self.check_out(owner, target, out) else self.new_grad_input()
        self._run_alone(grad_input)
        if out is not None and grad_input is not out:
            copy_or_add(out, grad_input, False)
        return self.totals.loss, grad_input if out is None else out

    def _run_alone(self, grad_input: Activity) -> None:
        self.run(self.totals._grad_scales(), grad_input)

    def check_out(self, owner: str, target: object, out: Activity) -> bool:
        """Refuse a user's `out` that cannot take the gradient, and say whether `run` can write straight into it."""
        outs, inputs = leaves(out), leaves(self.input)
        if len(outs) != len(inputs) or not all(isinstance(array, np.ndarray | Sequences) for array in outs):
            raise TypeError(f"{owner}: out is {out!r:.60}, expected one NumPy array for each input")
        targets = leaves(target) if is_table(target) else [target]
        in_use = [values_of(array) for array in inputs + targets if isinstance(array, np.ndarray | Sequences)]
        for destination, source in zip(outs, inputs, strict=True):
            array, dtype = values_of(destination), values_of(source).dtype
            if not same_layout(destination, source) or array.dtype != dtype:
                raise ValueError(
                    f"{owner}: out is {array.dtype} of shape {describe_shape(destination)}, "
                    f"expected {dtype} of shape {describe_shape(source)} like the input"
                )
            if not array.flags.writeable:
                raise ValueError(f"{owner}: out is read-only; pass a writable array")
            if any(np.may_share_memory(array, other) for other in in_use):
                raise ValueError(f"{owner}: out overlaps the input, the target or itself; pass a separate array")
            in_use.append(array)
        same_nesting = isinstance(out, list | tuple) == isinstance(self.input, list)
        contiguous = all(values_of(array).flags.carray for array in outs)
        return same_nesting and contiguous and shapes_of(out) == shapes_of(self.input)
