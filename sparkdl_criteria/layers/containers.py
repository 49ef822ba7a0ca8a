"""Layers made of layers."""

import textwrap
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.configurable import Part
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.hashing import derive
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, like, offsets_of, values_of
from sparkdl_criteria.core.tables import leaves, map_leaves, shapes_of
from sparkdl_criteria.layers.base import PADDED, ArraySpec, Layer, checked_layer
from sparkdl_criteria.layers.lookup import LookupTable

AnyContainer = TypeVar("AnyContainer", bound="Container")


class _Packing(NamedTuple):
    """Which steps of a batch of ids lie between the first and the last id of their row that is not padding."""

    kept: np.ndarray
    offsets: np.ndarray
    #: Of the ids as they were given: (steps,) for `Sequences` and for one unbatched row, else (batch, time).
    shape: tuple[int, ...]

    @classmethod
    def of(cls, batch: Batch, padding: int) -> "_Packing | None":
        ids = as_sequences(batch if isinstance(batch, Sequences) else np.atleast_2d(batch))
        real = ids.values != padding
        if real.all():
            return None
        seen = offsets_of(real)
        before, in_all = (np.repeat(seen[side], ids.lengths) for side in (ids._offsets[:-1], ids._offsets[1:]))
        kept = (seen[1:] > before) & (seen[:-1] < in_all)
        return cls(np.flatnonzero(kept), offsets_of(kept)[ids._offsets], values_of(batch).shape)

    def pack(self, batch: Batch) -> Sequences:
        values = values_of(batch)
        return Sequences._trusted(values.reshape(-1, *values.shape[len(self.shape) :])[self.kept], self.offsets)

    def unpack(self, batch: Batch, ids: Batch) -> Batch:
        packed = values_of(batch)
        y = np.zeros((values_of(ids).size, *packed.shape[1:]), packed.dtype)
        y[self.kept] = packed
        return like(ids, y.reshape(*self.shape, *packed.shape[1:]))

    def reindex_error(self, error: checks.BadElement, ids: Batch) -> checks.BadElement:
        if len(error.position) < 2:
            return error
        row, step = error.position[:2]
        error = error.at(*map(int, np.unravel_index(self.kept[self.offsets[row] + step], self.shape)))
        return ids._reindex_error(error) if isinstance(ids, Sequences) else error


class Container(Layer):
    """A list of layers. Those that take no table refuse one themselves."""

    def __init__(self) -> None:
        self._layers: list[Layer] = []

    def add(self: AnyContainer, model: Layer) -> AnyContainer:
        """Append a layer, and return this container."""
        if any(member is self for member in checked_layer(self._name, "model", model)._members()):
            raise ValueError(f"{self._name}: a container cannot hold itself; add its layers to a new one")
        self._layers.append(model)
        self._latest = None
        return self

    @property
    def layers(self) -> list[Layer]:
        """The layers, in order."""
        return list(self._layers)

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

    def _check_input(self, x: Any) -> None:
        pass

    def _children(self) -> list[Layer]:
        return self._layers


class Sequential(Container):
    """Layers applied one after another.

    If the first is a `LookupTable` with `mask_zero`, and all keep the length of a sequence or one is a `Mean` over
    time, padding at either end of a row of ids is cut off before any work is done, and its output is 0. So no amount
    of padding changes a result.
    """

    @property
    def _takes_tables(self) -> bool:  # type: ignore[override]
        return not self._layers or self._layers[0]._takes_tables

    @property
    def _pools_steps(self) -> bool:  # type: ignore[override]
        others = (layer for layer in self._layers if not _gives_steps(layer))
        return next((layer._pools_steps for layer in others), False)

    def _infer_output(self, kind: Any) -> Any:
        for layer in self._layers:
            kind = layer._output_spec(kind)
        return kind

    def _forward(self, x: Any, context: Context) -> tuple[Any, Any]:
        packing, tape = self._packing(x, context), []
        y = x if packing is None else packing.pack(x)
        try:
            for number, layer in enumerate(self._layers):
                input, (y, saved) = y, layer._call(y, context.branch(number))
                if context.needs_grad:
                    tape.append((layer, input, saved))
        except checks.BadElement as error:
            if error.name == "input" and (source := self._last_weighted(number)):
                error.name = f"the output of {source}"
            raise (error if packing is None else packing.reindex_error(error, x)) from None
        except checks.BadShape as error:
            error.source = error.source or self._last_weighted(number)
            raise
        if packing is not None and self._keeps_steps:
            y = map_leaves(lambda own: packing.unpack(own, x), y)
            context.notes[self] = PADDED
        return y, (packing, tape)

    def _last_weighted(self, number: int) -> str | None:
        """The last layer with weights before this one. Its output is no longer the user's data, to be blamed on it."""
        members = [member for layer in self._layers[:number] for member in layer._members()]
        return next((member._name for member in reversed(members) if member._local_parameters()), None)

    def _backward(self, x: Any, saved: Any, gradient: Any, wanted: bool) -> Any:
        packing, tape = saved
        result = map_leaves(packing.pack, gradient) if packing is not None and self._keeps_steps else gradient
        for number, (layer, input, own_memo) in reversed(list(enumerate(tape))):
            input = x if number == 0 and packing is None else input
            if (result := layer._backward(input, own_memo, result, wanted or number > 0)) is None:
                return None
        return result

    def _packing(self, x: Any, context: Context) -> _Packing | None:
        first: Layer = self
        while isinstance(first, Sequential | TimeDistributed) and first._children():
            first = first._children()[0]
        if not (isinstance(first, LookupTable) and first.mask_zero) or isinstance(x, list):
            return None
        if not (self._keeps_steps or self._pools_steps):
            return None
        # A plain vector may be a batch of single ids, unless the model reads it as a sequence.
        unbatched = not context.batched and self._keeps_steps and any(layer._mixes_steps for layer in self._members())
        ranks = (1,) if isinstance(x, Sequences) else (1, 2) if unbatched else (2,)
        return _Packing.of(x, first.padding_value) if values_of(x).ndim in ranks else None


class TimeDistributed(Layer):
    """Applies `model` to each step of [batch, time, ...] or `Sequences`, all steps as one batch."""

    def __init__(self, model: Layer) -> None:
        self.model = checked_layer(self._name, "model", model)

    @property
    def _takes_tables(self) -> bool:  # type: ignore[override]
        return self.model._takes_tables

    def _children(self) -> list[Layer]:
        return [self.model]

    def _infer_output(self, kind: Any) -> Any:
        of_steps = self.model._output_spec(map_leaves(lambda own: ArraySpec(own.rank - 1, own.dtype), kind))
        return map_leaves(lambda own: ArraySpec(own.rank + 1, own.dtype), of_steps)

    def _forward(self, x: Any, context: Context) -> tuple[Any, Any]:
        if any(isinstance(own, np.ndarray) and own.ndim < 2 for own in leaves(x)):
            raise checks.BadShape(self._name, shapes_of(x), "[batch, time, ...]")
        (sequences, *others), keys = map(as_sequences, leaves(x)), context.keys
        if not all(np.array_equal(other._offsets, sequences._offsets) for other in others):
            raise checks.BadShape(self._name, shapes_of(x), "members with the same number of steps")
        if keys is not None:
            keys = derive(np.repeat(keys, sequences.lengths), sequences._steps())
        weights = None if context.weights is None else np.repeat(context.weights, sequences.lengths)
        try:
            y, saved = self.model._call(_folded(x), context._replace(batched=True, keys=keys, weights=weights))
        except checks.BadElement as error:
            raise sequences._reindex_error(error) from None
        return _unfolded(y, leaves(x)[0]), saved

    def _backward(self, x: Any, saved: Any, gradient: Any, wanted: bool) -> Any:
        return _unfolded(self.model._backward(_folded(x), saved, _folded(gradient), wanted), x)


def _gives_steps(layer: Layer) -> bool:
    """Whether it makes sequences of sequences, perhaps shorter ones."""
    if isinstance(layer, Container):
        return all(map(_gives_steps, layer.layers))
    return layer._keeps_steps or layer._mixes_steps


def _folded(tree: Any) -> Any:
    return map_leaves(lambda batch: as_sequences(batch).values, tree)


def _unfolded(steps: Any, x: Any) -> Any:
    """Steps as the sequences of `x`, or each member as those of its own if `x` is a table."""
    if isinstance(steps, list):
        return [_unfolded(own, x[k] if isinstance(x, list) else x) for k, own in enumerate(steps)]
    if steps is None:
        return None
    return x._with(steps) if isinstance(x, Sequences) else steps.reshape(*x.shape[:2], *steps.shape[1:])
