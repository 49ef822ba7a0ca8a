"""BigDL's containers that run a cell over sequences, in one direction or in both."""

import copy
from typing import NamedTuple, cast

from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch
from sparkdl_criteria.core.tables import Activity, map_arrays
from sparkdl_criteria.layers.arithmetic import add_activities
from sparkdl_criteria.layers.base import ArraySpec, Layer, checked_layer
from sparkdl_criteria.layers.containers import Container
from sparkdl_criteria.layers.merge import CAddTable
from sparkdl_criteria.layers.recurrent.cells import Cell, CellSaved
from sparkdl_criteria.layers.shapes import Spec, rank_of


class _CellContainer(Container):
    # Unlike other containers, it refuses a table itself.
    _check_nesting = Layer._check_nesting

    def _cells(self) -> list[Cell]:
        if not self._layers:
            raise ValueError(f"{self._name}: there is no cell; call add(LSTM(input_size, hidden_size)) first")
        return cast("list[Cell]", self._layers)

    def _check_new_cell(self, model: Layer, is_full: bool) -> None:
        if not isinstance(checked_layer(self._name, "model", model), Cell):
            raise TypeError(
                f"{self._name}: model is {model._name}, expected LSTM or GRU; put other layers in a Sequential"
            )
        if model._is_custom:
            raise TypeError(f"{self._name}: {model._name} has its own compute_output; put it in a Sequential")
        if is_full:
            raise ValueError(f"{self._name}: it has no room for another cell; to stack cells, use a Sequential")


class Recurrent(_CellContainer):
    """Runs the one cell given to `add` over each sequence, and gives the output of every step.

    A cell does the same without it. It is here for models written for BigDL.

    Examples
    --------
    >>> sdc.Recurrent().add(sdc.GRU(3, 8)).forward(np.ones((2, 5, 3))).shape
    (2, 5, 8)
    """

    def add(self, model: Layer) -> "Recurrent":
        """Set the cell, and return this container.

        Parameters
        ----------
        model : LSTM or GRU
            The cell.
        """
        self._check_new_cell(model, is_full=bool(self._layers))
        return super().add(model)

    def _infer_output(self, spec: ArraySpec) -> ArraySpec:
        return self._cells()[0]._infer_output(spec)

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, CellSaved | None]:
        return self._cells()[0]._forward(x, context)

    def _backward(self, x: Batch, saved: CellSaved, grad_output: Batch, needs_input_grad: bool) -> Batch | None:
        return self._cells()[0]._backward(x, saved, grad_output, needs_input_grad)


class _Saved(NamedTuple):
    #: What each cell saved.
    cells: list[object]
    merge_input: list[Batch]
    merge: object


class BiRecurrent(_CellContainer):
    """Runs one cell forwards and another backwards from each sequence's last step, and merges their outputs.

    `get_weights` has the forward cell's four arrays and then the backward cell's, as in PyTorch. Padding in an array
    would be read first by the backward cell, so pass `Sequences`, or start from a `LookupTable` with `mask_zero`.

    Parameters
    ----------
    merge : Layer, optional
        A layer that takes the table of the two outputs. By default they are added; `JoinTable(-1)` concatenates them.

    Examples
    --------
    >>> sdc.BiRecurrent(sdc.JoinTable(-1)).add(sdc.LSTM(3, 8)).forward(np.ones((2, 5, 3))).shape
    (2, 5, 16)
    """

    #: Whether the backward cell is a copy, which a second `add` may replace.
    _has_copied_cell = False

    def __init__(self, merge: Layer | None = None) -> None:
        super().__init__()
        self.merge = None if merge is None else checked_layer(self._name, "merge", merge)
        if not self._merge._takes_tables:
            raise TypeError(
                f"{self._name}: merge is {merge!r:.60}, expected a layer that takes a table, as JoinTable(-1)"
            )

    def add(self, model: Layer) -> "BiRecurrent":
        """Set a cell, and return this container.

        Parameters
        ----------
        model : LSTM or GRU
            In the first call the forward cell, of which a copy runs backwards. A second call replaces that copy.
        """
        self._check_new_cell(model, is_full=bool(self._layers) and not self._has_copied_cell)
        self._has_copied_cell = not self._layers
        self._layers[1:] = [model, copy.deepcopy(model)] if self._has_copied_cell else [model]
        self._latest = None
        return self

    @property
    def _merge(self) -> Layer:
        return self.merge or CAddTable()

    @property
    def _keeps_steps(self) -> bool:  # type: ignore[override]
        return self._merge._keeps_steps

    def _inner_layers(self) -> list[Layer]:
        return [*self._layers, self.merge] if self.merge else self._layers

    def _infer_output(self, spec: ArraySpec) -> Spec:
        return self._merge._output_spec([cell._infer_output(spec) for cell in self._cells()])

    def _forward(self, x: Batch, context: Context) -> tuple[Activity, _Saved | None]:
        forward_cell, backward_cell = self._cells()
        forward_y, forward_saved = forward_cell._forward(x, context.branch(0), direction=1)
        backward_y, backward_saved = backward_cell._forward(x, context.branch(1), direction=-1)
        outputs, unbatched = [forward_y, backward_y], rank_of(x) == 2
        if unbatched:  # The merge counts axes as in a batch.
            outputs = map_arrays(lambda array: array[None], outputs)
        y, merge_saved = self._merge._call(outputs, context.branch(2))
        if unbatched:
            y = map_arrays(lambda array: array[0], y)
        return y, _Saved([forward_saved, backward_saved], outputs, merge_saved) if context.needs_grad else None

    def _backward(self, x: Batch, saved: _Saved, grad_output: Activity, needs_input_grad: bool) -> Batch | None:
        if rank_of(x) == 2:
            grad_output = map_arrays(lambda array: array[None], grad_output)
        grads = self._merge._call_backward(saved.merge_input, saved.merge, grad_output, True) or [None, None]
        grad_inputs = [
            None if grad is None else cell._backward(x, cell_saved, grad, needs_input_grad)
            for cell, cell_saved, grad in zip(self._layers, saved.cells, grads, strict=True)
        ]
        return add_activities(*grad_inputs)
