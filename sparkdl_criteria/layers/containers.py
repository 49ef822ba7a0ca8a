"""Layers made of layers."""

import textwrap
from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.layers.base import Context, Layer, checked_layer
from sparkdl_criteria.layers.lookup import LookupTable
from sparkdl_criteria.runtime import checks
from sparkdl_criteria.runtime.hashing import derive
from sparkdl_criteria.runtime.sequences import (
    Batch,
    Sequences,
    as_sequences,
    describe_shape,
    like,
    offsets_of,
    values_of,
)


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

    def unpack(self, packed: np.ndarray, ids: Batch) -> Batch:
        y = np.zeros((values_of(ids).size, *packed.shape[1:]), packed.dtype)
        y[self.kept] = packed
        return like(ids, y.reshape(*self.shape, *packed.shape[1:]))

    def restate(self, error: checks.BadElement, ids: Batch) -> checks.BadElement:
        row, step = error.position[:2]
        error = error.at(*map(int, np.unravel_index(self.kept[self.offsets[row] + step], self.shape)))
        return ids._restate(error) if isinstance(ids, Sequences) else error


class Sequential(Layer):
    """Layers applied one after another.

    If the first is a `LookupTable` with `mask_zero` and all keep the length of a sequence, padding at either end of a
    row of ids is cut off before any work is done, and its output is 0. So no amount of padding changes a result.
    """

    def __init__(self) -> None:
        self._layers: list[Layer] = []

    def add(self, model: Layer) -> "Sequential":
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

    def __repr__(self) -> str:
        return "".join(["Sequential()", *(f"\n{textwrap.indent(f'.add({layer!r})', '  ')}" for layer in self._layers)])

    def _children(self) -> list[Layer]:
        return self._layers

    def _output_type(self, rank: int, dtype: np.dtype) -> tuple[int, np.dtype]:
        for layer in self._layers:
            rank, dtype = layer._output_type(rank, dtype)
        return rank, dtype

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Any]:
        packing, tape = self._packing(x, context), []
        y = x if packing is None else packing.pack(x)
        try:
            for number, layer in enumerate(self._layers):
                input, (y, memo) = y, layer._forward(y, context.branch(number))
                if context.remember:
                    tape.append((layer, input, memo))
        except checks.BadElement as error:
            raise (error if packing is None else packing.restate(error, x)) from None
        return (y if packing is None else packing.unpack(values_of(y), x)), (packing, tape)

    def _backward(self, x: Batch, memo: Any, gradient: Batch, wanted: bool) -> Batch | None:
        packing, tape = memo
        result = gradient if packing is None else packing.pack(gradient)
        for number, (layer, input, own_memo) in reversed(list(enumerate(tape))):
            input = x if number == 0 and packing is None else input
            if (result := layer._backward(input, own_memo, result, wanted or number > 0)) is None:
                return None
        return result

    def _packing(self, x: Batch, context: Context) -> _Packing | None:
        members = list(self._members())
        first = next((member for member in members if not member._children()), None)
        if not (isinstance(first, LookupTable) and first.mask_zero and all(layer._keeps_steps for layer in members)):
            return None
        # A plain vector may be a batch of single ids, unless the model reads it as a sequence.
        unbatched = not context.batched and any(layer._mixes_steps for layer in members)
        ranks = (1,) if isinstance(x, Sequences) else (1, 2) if unbatched else (2,)
        return _Packing.of(x, first.padding_value) if values_of(x).ndim in ranks else None


class TimeDistributed(Layer):
    """Applies `model` to each step of [batch, time, ...] or `Sequences`, all steps as one batch."""

    def __init__(self, model: Layer) -> None:
        self.model = checked_layer(self._name, "model", model)

    def _children(self) -> list[Layer]:
        return [self.model]

    def _output_type(self, rank: int, dtype: np.dtype) -> tuple[int, np.dtype]:
        rank, dtype = self.model._output_type(rank - 1, dtype)
        return rank + 1, dtype

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Any]:
        if isinstance(x, np.ndarray) and x.ndim < 2:
            raise checks.BadShape(self._name, describe_shape(x), "[batch, time, ...]")
        sequences, keys = as_sequences(x), context.keys
        if keys is not None:
            keys = derive(np.repeat(keys, sequences.lengths), sequences._steps())
        try:
            y, memo = self.model._forward(sequences.values, context._replace(batched=True, keys=keys))
        except checks.BadElement as error:
            raise sequences._restate(error) from None
        return _unfolded(values_of(y), x), memo

    def _backward(self, x: Batch, memo: Any, gradient: Batch, wanted: bool) -> Batch | None:
        result = self.model._backward(as_sequences(x).values, memo, as_sequences(gradient).values, wanted)
        return None if result is None else _unfolded(values_of(result), x)


def _unfolded(steps: np.ndarray, x: Batch) -> Batch:
    return x._with(steps) if isinstance(x, Sequences) else steps.reshape(*x.shape[:2], *steps.shape[1:])
