"""Layers that carry a state from step to step."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.gemm import NEGLIGIBLE, aligned_empty, pack
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.parameter import Parameter, uniform
from sparkdl_criteria.core.regularizers import Regularizer, checked_regularizer
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, describe_shape, like, values_of
from sparkdl_criteria.core.tables import map_arrays
from sparkdl_criteria.layers.activations import Sigmoid, Tanh
from sparkdl_criteria.layers.base import ArraySpec, Layer, checked_layer, float_type, float_values
from sparkdl_criteria.layers.branches import CAddTable, added
from sparkdl_criteria.layers.containers import Container
from sparkdl_criteria.layers.dropout import Dropout
from sparkdl_criteria.layers.linear import quietly, weight_slopes
from sparkdl_criteria.layers.recurrent import kernels

# Less work than so many multiplications is not worth waking a thread.
_SMALLEST_PIECE = 1 << 22


class _Walk(NamedTuple):
    """The sequences from the longest to the shortest: the row at which each starts, and the dropout of its state."""

    firsts: np.ndarray
    lengths: np.ndarray
    direction: int
    masks: np.ndarray

    @classmethod
    def of(cls, sequences: Sequences, direction: int, masks: np.ndarray) -> "_Walk":
        order = np.argsort(-sequences.lengths, kind="stable")
        firsts = sequences._offsets[order] if direction > 0 else sequences._offsets[order + 1] - 1
        return cls(firsts, sequences.lengths[order], direction, masks[order] if len(masks) else masks)

    def run(self, task: Callable[[tuple[Any, ...]], None], cost: int) -> None:
        """Give each thread about as many steps. No number depends on the cuts."""
        ends = np.cumsum(self.lengths)
        steps = int(ends[-1]) if len(ends) else 0
        pieces = max(min(parallel.get_num_threads(), steps * cost // _SMALLEST_PIECE), 1)
        cuts = [0, *np.searchsorted(ends, np.arange(1, pieces) * steps / pieces, side="right"), len(ends)]

        def run_chunk(chunk: int, *_: int) -> None:
            part = slice(cuts[chunk], cuts[chunk + 1])
            task((self.firsts[part], self.lengths[part], self.direction, self.masks[part]))

        parallel.parallel_for(run_chunk, pieces, pieces)


class Cell(Layer):
    """Runs over [batch, time, input_size], `Sequences` or one sequence of [time, input_size], from a state of zeros."""

    _mixes_steps = True
    _gates: ClassVar[int]
    _kernels: ClassVar[tuple[kernels.Kernel, kernels.Kernel]]
    #: Whether a gate only adds what the input and the state give it, so that both have one slope.
    _only_adds: ClassVar[bool]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        p: float = 0.0,
        activation: Any = None,
        inner_activation: Any = None,
        wRegularizer: Regularizer = None,
        uRegularizer: Regularizer = None,
        bRegularizer: Regularizer = None,
        *,
        init_weight_ih: Any = None,
        init_weight_hh: Any = None,
        init_bias_ih: Any = None,
        init_bias_hh: Any = None,
    ) -> None:
        owner = self._name
        self.input_size = checks.whole_number(owner, "input_size", input_size)
        self.hidden_size = checks.whole_number(owner, "hidden_size", hidden_size)
        self.p = checks.real_number(owner, "p", p, "[0, 1)")
        self._random = self.p > 0
        for name, given, only in (("activation", activation, Tanh), ("inner_activation", inner_activation, Sigmoid)):
            if not (
                given is None or type(given) is only or (isinstance(given, str) and given == only.__name__.lower())
            ):
                raise ValueError(
                    f"{owner}: {name} is {given!r:.60}, but only {only.__name__}() is built in; leave it out"
                )
        self.activation = self.inner_activation = None
        self.wRegularizer = checked_regularizer(owner, "wRegularizer", wRegularizer)
        self.uRegularizer = checked_regularizer(owner, "uRegularizer", uRegularizer)
        self.bRegularizer = checked_regularizer(owner, "bRegularizer", bRegularizer)
        rows, initialiser = self._gates * self.hidden_size, functools.partial(uniform, 1 / math.sqrt(self.hidden_size))
        self._weights = [
            Parameter(owner, "weight_ih", (rows, self.input_size), initialiser, init_weight_ih),
            Parameter(owner, "weight_hh", (rows, self.hidden_size), initialiser, init_weight_hh),
            Parameter(owner, "bias_ih", (rows,), initialiser, init_bias_ih),
            Parameter(owner, "bias_hh", (rows,), initialiser, init_bias_hh),
        ]
        for own, regularizer in zip(
            self._weights, (wRegularizer, uRegularizer, bRegularizer, bRegularizer), strict=True
        ):
            own.regularizer = regularizer

    def _local_parameters(self) -> list[Parameter]:
        return self._weights

    def _infer_output(self, kind: ArraySpec) -> ArraySpec:
        return ArraySpec(kind.rank, float_type(kind.dtype, self._weights[0].value.dtype))

    def _forward(self, x: Batch, context: Context, direction: int = 1) -> tuple[Batch, Any]:
        values, (breadth, size) = float_values(x, self._weights[0].value.dtype), self._weights[1].shape
        ranks = (2,) if isinstance(x, Sequences) else (3,) if context.batched else (2, 3)
        if values.ndim not in ranks or values.shape[-1] != self.input_size:
            raise checks.BadShape(self._name, describe_shape(x), f"[batch, time, {self.input_size}]")
        sequences, dtype = as_sequences(values[None] if _is_one_sequence(x) else x), values.dtype
        input_masks, state_masks = self._masks(sequences, dtype, context)
        walk, steps = _Walk.of(sequences, direction, state_masks), len(sequences.values)
        with quietly():
            weight_ih, weight_hh, *biases = (own.value.astype(dtype, copy=False) for own in self._weights)
            given = _product(_masked(values.reshape(steps, self.input_size), input_masks), weight_ih.T)
        tape = given, aligned_empty((steps, 2 * size), dtype), aligned_empty((steps, size), dtype)
        y, panels, both = np.empty((steps, size), dtype), pack(weight_hh.T, dtype).ravel(), np.stack(biases)
        step = self._kernels[0]
        walk.run(lambda own: step(own, panels, both, tape, y, _room(dtype, size, breadth)), size * breadth)
        return like(x, y.reshape(*values.shape[:-1], size)), (walk, tape, input_masks) if context.needs_grad else None

    def _backward(self, x: Batch, saved: Any, gradient: Batch, wanted: bool) -> Batch | None:
        (walk, tape, input_masks), size, dy = saved, self.hidden_size, values_of(gradient).reshape(-1, self.hidden_size)
        dtype, (steps, breadth) = dy.dtype, tape[0].shape
        given, fed = (aligned_empty((rows, breadth), dtype) for rows in (steps, 0 if self._only_adds else steps))
        with quietly():
            weight_ih, weight_hh = (own.value.astype(dtype, copy=False) for own in self._weights[:2])
            panels, step, least = pack(weight_hh, dtype).ravel(), self._kernels[1], NEGLIGIBLE[dtype]
            arguments = panels, tape, dy, (given, fed)
            walk.run(lambda own: step(own, *arguments, _room(dtype, size, breadth, size), least), size * breadth)
            if not self._weights[0].frozen:
                rows = _masked(values_of(x).astype(dtype, copy=False).reshape(steps, self.input_size), input_masks)
                self._add_slopes(rows, tape[2], given, given if self._only_adds else fed)
            result = _masked(_product(given, weight_ih), input_masks) if wanted else None
        return None if result is None else like(x, result.reshape(values_of(x).shape))

    def _add_slopes(self, inputs: np.ndarray, states: np.ndarray, given: np.ndarray, fed: np.ndarray) -> None:
        ones = np.ones((len(given), 1), given.dtype)
        sums = _product(given.T, ones)
        slopes = [_product(given.T, inputs, of_slopes=True), _product(fed.T, states, of_slopes=True)]
        for own, slope in zip(
            self._weights, [*slopes, sums, sums if fed is given else _product(fed.T, ones)], strict=True
        ):
            own.grad_values[...] += slope.reshape(own.shape)

    def _masks(self, sequences: Sequences, dtype: np.dtype, context: Context) -> tuple[np.ndarray | None, np.ndarray]:
        """Dropout's factors for each step's input and for each sequence's state."""
        if not (self._training and self.p):
            return None, np.empty((0, self.hidden_size), dtype)
        ones = np.ones((len(sequences), self.input_size + self.hidden_size), dtype)
        of_input, of_state = np.hsplit(Dropout(self.p)._call(ones, context)[0], [self.input_size])
        return np.repeat(of_input, sequences.lengths, axis=0), of_state


class LSTM(Cell):
    """Long short-term memory, with PyTorch's formula and its four arrays: weight_ih, weight_hh, bias_ih, bias_hh.

    Each holds the gates i, f, g and o one below the other. c = f * c + i * g, and the output is h = o * tanh(c).
    In training, `p` drops units of the input and of h, the same ones at every step of a sequence.
    """

    _gates, _kernels, _only_adds = 4, (kernels.lstm_forward, kernels.lstm_backward), True


class GRU(Cell):
    """The gated recurrent unit, with PyTorch's formula and its four arrays: weight_ih, weight_hh, bias_ih, bias_hh.

    Each holds the gates r, z and n one below the other. n = tanh(W x + b + r * (U h + c)), and h = (1 - z) * n + z * h.
    BigDL applies r before U instead. `p` is as in `LSTM`.
    """

    _gates, _kernels, _only_adds = 3, (kernels.gru_forward, kernels.gru_backward), False


class _CellHolder(Container):
    """A container of cells."""

    _check_input = Layer._check_input

    def _cells(self) -> list[Any]:
        if not self._layers:
            raise ValueError(f"{self._name}: there is no cell; call add(LSTM(input_size, hidden_size)) first")
        return self._layers

    def _require_cell(self, model: Layer, full: bool) -> None:
        if not isinstance(checked_layer(self._name, "model", model), Cell):
            raise TypeError(
                f"{self._name}: model is {model._name}, expected LSTM or GRU; put other layers in a Sequential"
            )
        if full:
            raise ValueError(f"{self._name}: it has no room for another cell; to stack cells, use a Sequential")


class Recurrent(_CellHolder):
    """Runs the one `LSTM` or `GRU` that `add` gives it over each sequence, and gives the output of every step."""

    def add(self, model: Layer) -> "Recurrent":
        """Set the cell, and return this container."""
        self._require_cell(model, bool(self._layers))
        return super().add(model)

    def _infer_output(self, kind: ArraySpec) -> ArraySpec:
        return self._cells()[0]._infer_output(kind)

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Any]:
        return self._cells()[0]._forward(x, context)

    def _backward(self, x: Batch, saved: Any, gradient: Batch, wanted: bool) -> Batch | None:
        return self._cells()[0]._backward(x, saved, gradient, wanted)


class BiRecurrent(_CellHolder):
    """Runs one cell forwards and another backwards from each sequence's own end, and merges their outputs step by step.

    `merge` is a layer that takes a table of two. By default they are added; `JoinTable(-1)` puts them side by side.
    """

    #: Whether the backward cell is a copy that a second `add` may replace.
    _open = False

    def __init__(self, merge: Layer | None = None) -> None:
        super().__init__()
        self.merge = None if merge is None else checked_layer(self._name, "merge", merge)
        if not self._merge._takes_tables:
            raise TypeError(
                f"{self._name}: merge is {merge!r:.60}, expected a layer that takes a table, as JoinTable(-1)"
            )

    def add(self, model: Layer) -> "BiRecurrent":
        """Set the forward cell, and a copy of it as the backward one. A second call replaces that copy."""
        self._require_cell(model, bool(self._layers) and not self._open)
        self._open = not self._layers
        self._layers[1:] = [model, copy.deepcopy(model)] if self._open else [model]
        self._latest = None
        return self

    @property
    def _merge(self) -> Layer:
        return self.merge or CAddTable()

    @property
    def _keeps_steps(self) -> bool:  # type: ignore[override]
        return self._merge._keeps_steps

    def _children(self) -> list[Layer]:
        return [*self._layers, self.merge] if self.merge else self._layers

    def _infer_output(self, kind: ArraySpec) -> Any:
        return self._merge._output_spec([cell._infer_output(kind) for cell in self._cells()])

    def _forward(self, x: Batch, context: Context) -> tuple[Any, Any]:
        passes = [cell._forward(x, context.branch(k), 1 - 2 * k) for k, cell in enumerate(self._cells())]
        # The merge counts axes as for a batch.
        both = [own[None] if _is_one_sequence(x) else own for own, _ in passes]
        y, saved = self._merge._call(both, context.branch(2))
        y = map_arrays(lambda own: own[0], y) if _is_one_sequence(x) else y
        return y, ([own for _, own in passes], both, saved) if context.needs_grad else None

    def _backward(self, x: Batch, saved: Any, gradient: Any, wanted: bool) -> Batch | None:
        memos, both, own_memo = saved
        gradient = map_arrays(lambda own: own[None], gradient) if _is_one_sequence(x) else gradient
        slopes = self._merge._backward(both, own_memo, gradient, True) or [None, None]
        passes = zip(self._layers, memos, slopes, strict=True)
        return added(*(None if slope is None else cell._backward(x, own, slope, wanted) for cell, own, slope in passes))


def _is_one_sequence(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.ndim == 2


def _product(left: np.ndarray, right: np.ndarray, of_slopes: bool = False) -> np.ndarray:
    """On the pool's threads. Those of BLAS would go on spinning while the kernels need the cores."""
    out = aligned_empty((len(left), right.shape[1]), left.dtype)

    def multiply(_: int, start: int, stop: int) -> None:
        with quietly():
            if of_slopes:
                out[start:stop] = weight_slopes(left[start:stop], right)
            else:
                np.matmul(left[start:stop], right, out=out[start:stop])

    with parallel.blas_chunks(len(left), right.size) as chunks:
        parallel.parallel_for(multiply, len(left), chunks)
    return out


def _masked(rows: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    return rows if masks is None else rows * masks


def _room(dtype: np.dtype, *widths: int) -> tuple[np.ndarray, ...]:
    return tuple(aligned_empty((kernels.GROUP, columns), dtype) for columns in widths)
