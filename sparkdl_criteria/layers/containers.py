"""The base of layers that hold a list of layers, and `Sequential`."""

import textwrap
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.configurable import Part
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, values_of
from sparkdl_criteria.core.sparse import SparseRows
from sparkdl_criteria.core.tables import Activity, leaves, map_leaves
from sparkdl_criteria.layers.base import PADDED, Layer, checked_layer
from sparkdl_criteria.layers.lookup import LookupTable
from sparkdl_criteria.layers.packing import Packing
from sparkdl_criteria.layers.shapes import Spec
from sparkdl_criteria.layers.time_distributed import TimeDistributed

AnyContainer = TypeVar("AnyContainer", bound="Container")


class Container(Layer):
    """A list of layers."""

    _takes_sparse = True

    def __init__(self) -> None:
        self._layers: list[Layer] = []

    def add(self: AnyContainer, model: Layer) -> AnyContainer:
        """Append a layer, and return this container.

        Parameters
        ----------
        model : Layer or torch.nn.Module
            The layer. One that is added in two places shares its weights between them.
        """
        model = checked_layer(self._name, "model", model)
        if any(member is self for member in model._members()):
            raise ValueError(f"{self._name}: a container cannot hold itself; add its layers to a new one")
        self._layers.append(model)
        self._latest = None
        return self

    @property
    def layers(self) -> list[Layer]:
        """The layers, in order."""
        return list(self._layers)

    def _inner_layers(self) -> list[Layer]:
        return self._layers

    def _added_parts(self) -> list[Part]:
        return [Part(layer, {}) for layer in self._layers]

    def _repr_part(self, part: Part) -> str:
        return "\n" + textwrap.indent(super()._repr_part(part), "  ")

    @property
    def _keeps_steps(self) -> bool:  # type: ignore[override]
        return all(layer._keeps_steps for layer in self._layers)

    @property
    def _pools_steps(self) -> bool:  # type: ignore[override]
        return all(layer._pools_steps for layer in self._layers)

    def _check_nesting(self, x: "Activity | Spec") -> None:
        """Accept anything. A layer inside that takes no table refuses it itself."""


class _Call(NamedTuple):
    """The forward pass of one layer."""

    layer: Layer
    input: Activity
    saved: object


class _Saved(NamedTuple):
    calls: list[_Call]
    packing: Packing | None
    #: For each member of the output, whether it was unpacked. None if none was.
    unpacked: object


class Sequential(Container):
    """Applies the layers given to `add` one after another.

    If the first is a `LookupTable` with `mask_zero`, and all keep the length of a sequence or one is a `Mean`, `Sum`,
    `Max` or `Select` over time, padding at either end of a row of ids is cut off before any work is done, and its
    output is 0. So no amount of padding changes a result.

    Examples
    --------
    >>> model = sdc.Sequential().add(sdc.Linear(3, 8)).add(sdc.ReLU()).add(sdc.Linear(8, 2))
    >>> model.forward(np.ones((5, 3))).shape
    (5, 2)
    """

    @property
    def _takes_tables(self) -> bool:
        return not self._layers or self._layers[0]._takes_tables

    @property
    def _pools_steps(self) -> bool:  # type: ignore[override]
        return next((layer._pools_steps for layer in self._layers if not _outputs_sequences(layer)), False)

    def _infer_output(self, spec: Spec) -> Spec:
        for layer in self._layers:
            spec = layer._output_spec(spec)
        return spec

    def _forward(self, x: Activity, context: Context) -> tuple[Activity, _Saved]:
        packing, calls = self._packing(x, context), []
        y = x if packing is None else packing.pack(packing.ids)
        try:
            for number, layer in enumerate(self._layers):
                if number == 1:
                    context = context._replace(needs_input_grad=True)
                input, (y, saved) = y, layer._call(y, context.branch(number))
                if context.needs_grad:
                    calls.append(_Call(layer, input, saved))
        except checks.BadElement as error:
            if error.name == "input" and (source := self._last_with_weights(number)):
                error.name = f"the output of {source}"
            raise (error if packing is None else packing.reindex_error(error)) from None
        except checks.BadShape as error:
            error.source = error.source or self._last_with_weights(number)
            raise
        # Only its output tells whether a user's layer has kept the steps.
        unpacked = None
        if packing is not None and self._keeps_steps and any(leaves(kept := map_leaves(packing.has_steps, y))):
            y, unpacked = map_leaves(lambda batch, steps: packing.unpack(batch) if steps else batch, y, kept), kept
            context.notes[self] = PADDED
        return y, _Saved(calls, packing, unpacked)

    def _backward(
        self,
        x: Activity,
        saved: _Saved,
        grad_output: Activity,
        needs_input_grad: bool,
        before_layer: Callable[[int], None] | None = None,
    ) -> "Activity | None":
        (calls, packing, unpacked), grad = saved, grad_output
        if packing is not None and unpacked is not None:
            grad = map_leaves(lambda batch, steps: packing.pack(batch) if steps else batch, grad, unpacked)
        for number, call in reversed(list(enumerate(calls))):
            if before_layer:
                before_layer(number)
            input = x if number == 0 and packing is None else call.input
            grad = call.layer._call_backward(input, call.saved, grad, needs_input_grad or number > 0)
            if grad is None:
                return None
        return grad

    def _last_with_weights(self, number: int) -> str | None:
        """The name of the last layer with weights before layer `number`. Errors blame it rather than the data."""
        members = [member for layer in self._layers[:number] for member in layer._members()]
        return next((member._name for member in reversed(members) if member._local_parameters()), None)

    def _packing(self, x: Activity, context: Context) -> Packing | None:
        """How to cut the padding off `x`, or None if there is none or this model cannot do without it."""
        first: Layer = self
        while isinstance(first, Sequential | TimeDistributed) and first._child_members():
            first = first._child_members()[0]
        if not (isinstance(first, LookupTable) and first.mask_zero and isinstance(x, Batch)):
            return None
        if isinstance(x, SparseRows) or not (self._keeps_steps or self._pools_steps):
            return None
        # A plain vector may be a batch of single ids, unless the model reads it as a sequence.
        unbatched = not context.batched and self._keeps_steps and any(layer._mixes_steps for layer in self._members())
        ranks = (1,) if isinstance(x, Sequences) else (1, 2) if unbatched else (2,)
        return Packing.of(x, first.padding_value) if values_of(x).ndim in ranks else None


def _outputs_sequences(layer: Layer) -> bool:
    """Whether it turns sequences into sequences, perhaps shorter ones."""
    if isinstance(layer, Container):
        return all(map(_outputs_sequences, layer.layers))
    return layer._keeps_steps or layer._mixes_steps
