"""The LSTM and the GRU. A cell is a layer that runs over whole sequences."""

import functools
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.gemm import NEGLIGIBLE, aligned_empty, pack
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.parameter import Parameter, uniform
from sparkdl_criteria.core.regularizers import Regularizer, checked_regularizer
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, like, values_of
from sparkdl_criteria.layers.activations import Sigmoid, Tanh
from sparkdl_criteria.layers.arithmetic import allow_nonfinite, weight_grad
from sparkdl_criteria.layers.base import ArraySpec, Layer
from sparkdl_criteria.layers.batches import float_type, float_values
from sparkdl_criteria.layers.dropout import Dropout
from sparkdl_criteria.layers.recurrent import kernels
from sparkdl_criteria.layers.recurrent.loops import GROUP_SIZE, Kernel, Schedule, Trace
from sparkdl_criteria.layers.shapes import check_sequence_input, rank_of

# In multiplications. Less work than this is not worth waking a thread.
_MIN_CHUNK_COST = 1 << 22


class CellSaved(NamedTuple):
    """What a cell saves for its backward pass."""

    schedule: Schedule
    trace: Trace
    #: Dropout's factors for the input of each step.
    input_masks: np.ndarray | None


class Cell(Layer):
    """Runs over [batch, time, input_size], `Sequences` or one sequence of [time, input_size], from a state of zeros."""

    _mixes_steps = True
    _gate_count: ClassVar[int]
    #: Forward and backward.
    _kernels: ClassVar[tuple[Kernel, Kernel]]
    #: Whether every gate sees only the sum of its `ih` and `hh` terms, so that the two have the same gradient.
    _sums_ih_and_hh: ClassVar[bool]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        p: float = 0.0,
        activation: Layer | str | None = None,
        inner_activation: Layer | str | None = None,
        wRegularizer: Regularizer = None,
        uRegularizer: Regularizer = None,
        bRegularizer: Regularizer = None,
        *,
        init_weight_ih: ArrayLike | None = None,
        init_weight_hh: ArrayLike | None = None,
        init_bias_ih: ArrayLike | None = None,
        init_bias_hh: ArrayLike | None = None,
    ) -> None:
        owner = self._name
        self.input_size = checks.whole_number(owner, "input_size", input_size)
        self.hidden_size = checks.whole_number(owner, "hidden_size", hidden_size)
        self.p = checks.real_number(owner, "p", p, "[0, 1)")
        self._random = self.p > 0
        _check_activation(owner, "activation", activation, Tanh)
        _check_activation(owner, "inner_activation", inner_activation, Sigmoid)
        self.activation = self.inner_activation = None
        self.wRegularizer = checked_regularizer(owner, "wRegularizer", wRegularizer)
        self.uRegularizer = checked_regularizer(owner, "uRegularizer", uRegularizer)
        self.bRegularizer = checked_regularizer(owner, "bRegularizer", bRegularizer)
        rows = self._gate_count * self.hidden_size
        initialiser = functools.partial(uniform, 1 / math.sqrt(self.hidden_size))
        self._weight_ih = Parameter._drawn(owner, "weight_ih", (rows, self.input_size), initialiser, init_weight_ih)
        self._weight_hh = Parameter._drawn(owner, "weight_hh", (rows, self.hidden_size), initialiser, init_weight_hh)
        self._bias_ih = Parameter._drawn(owner, "bias_ih", (rows,), initialiser, init_bias_ih)
        self._bias_hh = Parameter._drawn(owner, "bias_hh", (rows,), initialiser, init_bias_hh)
        self._weight_ih._regularizer, self._weight_hh._regularizer = wRegularizer, uRegularizer
        self._bias_ih._regularizer = self._bias_hh._regularizer = bRegularizer

    def _infer_output(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.rank, float_type(spec.dtype, self._weight_ih.value.dtype))

    def _forward(self, x: Batch, context: Context, direction: int = 1) -> tuple[Batch, CellSaved | None]:
        check_sequence_input(self._name, x, context, self.input_size)
        values, (gates_size, size) = float_values(x, self._weight_ih.value.dtype), self._weight_hh.shape
        sequences, dtype = as_sequences(values[None] if rank_of(x) == 2 else x), values.dtype
        input_masks, hidden_masks = self._dropout_masks(sequences, dtype, context)
        schedule, steps = _schedule(sequences, direction, hidden_masks), len(sequences.values)
        with allow_nonfinite():
            parameters = self._weight_ih, self._weight_hh, self._bias_ih, self._bias_hh
            weight_ih, weight_hh, *biases = (parameter.value.astype(dtype, copy=False) for parameter in parameters)
            ih = _matmul(_masked(values.reshape(steps, self.input_size), input_masks), weight_ih.T)
        trace = Trace(ih, aligned_empty((steps, 2 * size), dtype), aligned_empty((steps, size), dtype))
        y = np.empty((steps, size), dtype)
        kernel, args = self._kernels[0], (pack(weight_hh.T, dtype).ravel(), np.stack(biases), trace, y)
        _run(lambda chunk: kernel(chunk, *args, _all_buffers(dtype, size, gates_size)), schedule, size * gates_size)
        saved = CellSaved(schedule, trace, input_masks) if context.needs_grad else None
        return like(x, y.reshape(*values.shape[:-1], size)), saved

    def _backward(self, x: Batch, saved: CellSaved, grad_output: Batch, needs_input_grad: bool) -> Batch | None:
        (schedule, trace, input_masks), size = saved, self.hidden_size
        grad = values_of(grad_output).reshape(-1, size)
        dtype, (steps, gates_size) = grad.dtype, trace.gates.shape
        grad_ih = aligned_empty((steps, gates_size), dtype)
        grad_hh = aligned_empty((0 if self._sums_ih_and_hh else steps, gates_size), dtype)
        with allow_nonfinite():
            kernel, weight_hh = self._kernels[1], self._weight_hh.value.astype(dtype, copy=False)
            args = pack(weight_hh, dtype).ravel(), trace, grad, (grad_ih, grad_hh)
            _run(
                lambda chunk: kernel(chunk, *args, _all_buffers(dtype, size, gates_size, size), NEGLIGIBLE[dtype]),
                schedule,
                size * gates_size,
            )
            if not all(parameter.frozen for parameter in self._local_parameters()):
                inputs = _masked(values_of(x).astype(dtype, copy=False).reshape(steps, self.input_size), input_masks)
                self._add_grads(inputs, trace.hidden_inputs, grad_ih, grad_ih if self._sums_ih_and_hh else grad_hh)
            if not needs_input_grad:
                return None
            grad_input = _masked(_matmul(grad_ih, self._weight_ih.value.astype(dtype, copy=False)), input_masks)
        return like(x, grad_input.reshape(values_of(x).shape))

    def _add_grads(self, inputs: np.ndarray, hidden: np.ndarray, grad_ih: np.ndarray, grad_hh: np.ndarray) -> None:
        """Add to the gradients of the four parameters. Each argument has a row for each step."""
        ones = np.ones((len(grad_ih), 1), grad_ih.dtype)
        grad_bias_ih = _matmul(grad_ih.T, ones)[:, 0]
        self._weight_ih._grad_values[...] += _matmul(grad_ih.T, inputs, is_weight_grad=True)
        self._weight_hh._grad_values[...] += _matmul(grad_hh.T, hidden, is_weight_grad=True)
        self._bias_ih._grad_values[...] += grad_bias_ih
        self._bias_hh._grad_values[...] += grad_bias_ih if grad_hh is grad_ih else _matmul(grad_hh.T, ones)[:, 0]

    def _dropout_masks(
        self, sequences: Sequences, dtype: np.dtype, context: Context
    ) -> tuple[np.ndarray | None, np.ndarray]:
        """Dropout's factors for each step's input and for each sequence's hidden state."""
        if not (self._training and self.p):
            return None, np.empty((0, self.hidden_size), dtype)
        ones = np.ones((len(sequences), self.input_size + self.hidden_size), dtype)
        input_masks, hidden_masks = np.hsplit(Dropout(self.p)._call(ones, context)[0], [self.input_size])
        return np.repeat(input_masks, sequences.lengths, axis=0), hidden_masks


class LSTM(Cell):
    """Long short-term memory, as one layer of PyTorch's: [batch, time, input_size] to [batch, time, hidden_size].

    The input may also be `Sequences` or one sequence. Each sequence starts from a state of zeros. With the input,
    forget, cell and output gates i, f, g and o, a step computes c = f * c + i * g, and outputs h = o * tanh(c).

    Parameters
    ----------
    input_size, hidden_size : int
        The number of features of a step before and after.
    p : float
        In training, the probability of dropping a unit of the input, or of the h that is fed back. A sequence loses the
        same units at every step.
    activation, inner_activation : Layer or str, optional
        Accepted for BigDL's sake. They can only be tanh and sigmoid.
    wRegularizer, uRegularizer, bRegularizer : L1L2Regularizer, optional
        The regularisers of weight_ih, of weight_hh and of both biases.
    init_weight_ih, init_weight_hh, init_bias_ih, init_bias_hh : array-like, optional
        The first weights. They are PyTorch's four arrays, also in the order of `get_weights`, and each stacks the gates
        i, f, g and o. By default they are drawn uniformly from ±1 / sqrt(hidden_size).

    Examples
    --------
    >>> sdc.Recurrent().add(sdc.LSTM(3, 8)).forward(np.ones((2, 5, 3))).shape
    (2, 5, 8)
    """

    _gate_count = 4
    _kernels = kernels.lstm_forward, kernels.lstm_backward
    _sums_ih_and_hh = True


class GRU(Cell):
    """The gated recurrent unit, as one layer of PyTorch's: [batch, time, input_size] to [batch, time, hidden_size].

    The input may also be `Sequences` or one sequence. Each sequence starts from a state of zeros. With the reset and
    update gates r and z, a step computes the candidate n = tanh(W x + b + r * (U h + c)), and outputs
    h = (1 - z) * n + z * h. BigDL applies r before U instead.

    Parameters
    ----------
    input_size, hidden_size : int
        The number of features of a step before and after.
    p : float
        In training, the probability of dropping a unit of the input, or of the h that is fed back. A sequence loses the
        same units at every step.
    activation, inner_activation : Layer or str, optional
        Accepted for BigDL's sake. They can only be tanh and sigmoid.
    wRegularizer, uRegularizer, bRegularizer : L1L2Regularizer, optional
        The regularisers of weight_ih, of weight_hh and of both biases.
    init_weight_ih, init_weight_hh, init_bias_ih, init_bias_hh : array-like, optional
        The first weights. They are PyTorch's four arrays, also in the order of `get_weights`, and each stacks the gates
        r, z and n. By default they are drawn uniformly from ±1 / sqrt(hidden_size).

    Examples
    --------
    >>> states = sdc.GRU(1, 8).forward(sdc.Sequences(np.ones((4, 1)), lengths=[3, 1]))
    >>> [sequence.shape for sequence in states]
    [(3, 8), (1, 8)]
    """

    _gate_count = 3
    _kernels = kernels.gru_forward, kernels.gru_backward
    _sums_ih_and_hh = False


def _check_activation(owner: str, name: str, given: Layer | str | None, built_in: type[Layer]) -> None:
    is_its_name = isinstance(given, str) and given == built_in.__name__.lower()
    if not (given is None or type(given) is built_in or is_its_name):
        raise ValueError(f"{owner}: {name} is {given!r:.60}, but only {built_in.__name__}() is built in; leave it out")


def _schedule(sequences: Sequences, direction: int, masks: np.ndarray) -> Schedule:
    order = np.argsort(-sequences.lengths, kind="stable")
    first_rows = sequences._offsets[order] if direction > 0 else sequences._offsets[order + 1] - 1
    return Schedule(first_rows, sequences.lengths[order], direction, masks[order] if len(masks) else masks)


def _run(task: Callable[[Schedule], None], schedule: Schedule, step_cost: int) -> None:
    """Run `task` on chunks of sequences with about equally many steps. No result depends on where they are cut."""
    ends = np.cumsum(schedule.lengths)
    steps = int(ends[-1]) if len(ends) else 0
    chunks = max(min(parallel.get_num_threads(), steps * step_cost // _MIN_CHUNK_COST), 1)
    cuts = [0, *np.searchsorted(ends, np.arange(1, chunks) * steps / chunks, side="right"), len(ends)]

    def run_chunk(chunk: int, *_: int) -> None:
        part = slice(cuts[chunk], cuts[chunk + 1])
        task(Schedule(schedule.first_rows[part], schedule.lengths[part], schedule.direction, schedule.masks[part]))

    parallel.parallel_for(run_chunk, chunks, chunks)


def _matmul(left: np.ndarray, right: np.ndarray, is_weight_grad: bool = False) -> np.ndarray:
    """`left @ right` on the thread pool. The threads of BLAS would go on spinning while the kernels need the cores."""
    out = aligned_empty((len(left), right.shape[1]), left.dtype)

    def multiply(_: int, start: int, stop: int) -> None:
        with allow_nonfinite():
            if is_weight_grad:
                out[start:stop] = weight_grad(left[start:stop], right)
            else:
                np.matmul(left[start:stop], right, out=out[start:stop])

    with parallel.blas_chunks(len(left), right.size) as chunks:
        parallel.parallel_for(multiply, len(left), chunks)
    return out


def _masked(rows: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    return rows if masks is None else rows * masks


def _all_buffers(dtype: np.dtype, *widths: int) -> tuple[np.ndarray, ...]:
    """One thread's arrays with a row for each sequence of a group."""
    return tuple(aligned_empty((GROUP_SIZE, columns), dtype) for columns in widths)
