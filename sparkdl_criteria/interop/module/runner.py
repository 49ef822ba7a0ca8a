"""The forward and the backward pass of a module over one batch, which may take several calls."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from sparkdl_criteria.core.collective import Collective
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, like, offsets_of, values_of
from sparkdl_criteria.core.tables import Activity, leaves, map_leaves
from sparkdl_criteria.interop.module import batch_norm, groups, replicas, trial
from sparkdl_criteria.interop.module.call import Call, Caller, as_array
from sparkdl_criteria.interop.module.linear import FasterLinear
from sparkdl_criteria.interop.module.state import OWNER
from sparkdl_criteria.interop.torch_threads import task_threads
from sparkdl_criteria.layers.batches import float_type


class _Step(NamedTuple):
    """What replaces parts of the module during a step of `fit`."""

    linear: FasterLinear
    norms: list[torch.nn.Module]
    collective: Collective
    weights: np.ndarray | None

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """The backward pass needs this too, since it computes checkpointed activations again."""
        with self.linear.in_place(), batch_norm.synchronised(self.norms, self.collective, self.weights):
            yield


class Saved(NamedTuple):
    """The calls of a forward pass, with their graphs."""

    calls: list[Call]
    #: Whether the one call ran on a made-up row, only so that its batch norms meet those of the other workers.
    is_stand_in: bool
    #: Only in `fit`.
    step: _Step | None


class Runner:
    """Runs a module for `TorchModule`, and remembers what it has learnt about it."""

    def __init__(self, module: torch.nn.Module, output: object, per_step: bool | None) -> None:
        self.settings = module, output, per_step
        self._module, self._per_step, self._caller = module, per_step, Caller(module, output)
        self._findings: dict[tuple[bool | None, ...], trial.Findings] = {}
        #: The members of the first row that the module has computed.
        self._example: list[np.ndarray] = []
        replicas.warn_of_batch_dependence(module)

    def forward(self, x: Activity, context: Context) -> tuple[Activity, Saved]:
        """The output, and the calls that made it."""
        x = self._with_step_shapes(x) if context.batched else x
        members = leaves(x)
        lead = next((member for member in members if isinstance(member, Sequences)), None)
        has_rows = context.batched or lead is not None
        if has_rows and len({len(member) if values_of(member).ndim else -1 for member in members}) > 1:
            raise ValueError(f"{OWNER}: the members of input differ in their number of rows, expected one batch")
        norms = batch_norm.in_training(self._module) if context.needs_grad else []
        input_grad = context.needs_grad and context.needs_input_grad
        with task_threads(), torch.set_grad_enabled(context.needs_grad), contextlib.ExitStack() as stack:
            findings = trial.Findings([], False) if lead is None else self._findings_for(x, lead)
            planned = self._plan(members, lead, findings, context, one_call=bool(norms))
            if norms and planned and planned[0] is not None and _differ_in_length(members, planned[0]):
                may_pad = findings.may_pad and lead is members[0] and False not in trial.layout(x)
                stack.enter_context(batch_norm.warning_of_padding(norms, len(planned[0]), may_pad))
            stack.enter_context(replicas.seeded(context.keys))
            step = (
                self._start_step(stack, context, norms, planned) if context.needs_grad and context.replicated else None
            )
            calls = [self._caller.checked(x, rows, input_grad, has_rows) for rows in planned]
            if is_stand_in := not calls:
                # Many modules fail on no rows, as `x.view(len(x), -1)` does. So a made-up row shows the shapes.
                with contextlib.nullcontext() if step and norms else self._caller.quietly():
                    calls = [self._caller(self._made_up(x), np.arange(1), input_grad)]
            if step and norms:
                batch_norm.finish(context.collective)
        if has_rows and not is_stand_in and not (self._example and self._example[0].size):
            row = 0 if (rows := planned[-1]) is None else int(rows[-1])
            self._example = [np.array(member[row]) for member in members]
        outputs = (
            self._joined(k, calls, members, lead if self._is_per_step(findings, k) else None, is_stand_in)
            for k in range(len(leaves(calls[0].output)))
        )
        y = map_leaves(lambda _: next(outputs), calls[0].output)
        return y, Saved(calls if context.needs_grad else [], is_stand_in, step)

    def backward(self, x: Activity, saved: Saved, grad_output: Any, needs_input_grad: bool) -> Any:
        """Add to the gradients of the module's parameters, and return that of `x` if it is needed."""
        tensors, grads = [], []
        for call in saved.calls:
            for tensor, grad in _pairs(call.output, grad_output):
                if tensor.requires_grad:
                    tensors.append(tensor)
                    grads.append(torch.zeros_like(tensor) if saved.is_stand_in else _part(grad, call.rows, tensor))
        with task_threads():
            if saved.step:
                with saved.step.in_place():
                    saved.step.linear.backward(tensors, grads)
            else:  # Outside `fit`, `backward` may be called again, as for any layer.
                torch.autograd.backward(tensors, grads, retain_graph=True)
        if not needs_input_grad:
            return None
        results = (_input_grad(k, member, saved) for k, member in enumerate(leaves(x)))
        return map_leaves(lambda _: next(results), x)

    def _with_step_shapes(self, x: Activity) -> Activity:
        """Rows that are all empty arrive as an array that does not tell the shape of a step. Make them `Sequences`."""
        examples = iter(self._example if len(self._example) == len(leaves(x)) else ())

        def restored(batch: Batch) -> Batch:
            example = next(examples, None)
            if isinstance(batch, Sequences) or batch.shape[1:2] != (0,):
                return batch
            step = batch.shape[2:] if example is None else example.shape[1:]
            return Sequences(np.empty((0, *step), batch.dtype), np.zeros(len(batch)))

        return map_leaves(restored, x)

    def _findings_for(self, x: Activity, lead: Sequences) -> trial.Findings:
        """A trial that failed is repeated, since a bad row may have been the cause."""
        layout = trial.layout(x)
        if layout not in self._findings or not self._findings[layout].per_step:
            self._findings[layout] = trial.run(self._caller, x if lead.lengths.any() else self._made_up(x))
        return self._findings[layout]

    def _plan(
        self, members: list[Batch], lead: Sequences | None, findings: trial.Findings, context: Context, one_call: bool
    ) -> list[np.ndarray | None]:
        """The rows of each call. None stands for all rows of arrays."""
        first = members[0]
        if lead is None:
            if values_of(first).shape[:1] == (0,):
                return []
            if context.batched and not context.needs_grad and self._caller.takes_mask and values_of(first).ndim > 1:
                return [*groups.split(np.arange(len(first)), values_of(first).shape[1])]
            return [None]
        per_step = [self._is_per_step(findings, k) for k in range(len(findings.per_step) or 1)]
        rows = np.flatnonzero(lead.lengths) if all(per_step) else np.arange(len(lead))
        if one_call or not len(rows):
            return [rows] if len(rows) else []
        sequences = [member for member in members if isinstance(member, Sequences)]
        lengths = np.array([member.lengths for member in sequences])
        padded = (lengths == lengths[0]).all(axis=1) & (findings.may_pad and lead is first)
        return [rows[group] for group in groups.by_length(lengths[:, rows], padded, context.needs_grad)]

    def _is_per_step(self, findings: trial.Findings, output: int) -> bool:
        return any(findings.per_step[output:][:1]) if self._per_step is None else self._per_step

    def _start_step(
        self,
        stack: contextlib.ExitStack,
        context: Context,
        norms: list[torch.nn.Module],
        planned: list[np.ndarray | None],
    ) -> _Step:
        """Enter what a step of `fit` needs around its calls."""
        if context.collective.size > 1:
            stack.enter_context(replicas.equal_buffers(self._module, context.collective))
            stack.enter_context(replicas.sparse_embeddings(self._module))
        weights = context.weights if planned else np.zeros(1)
        if planned and weights is not None and planned[0] is not None:
            weights = weights[planned[0]]
        step = _Step(FasterLinear(self._module), norms, context.collective, weights)
        stack.enter_context(step.in_place())
        return step

    def _made_up(self, x: Activity) -> Activity:
        """One row in the shapes of `x`, filled from a real row if one has been seen."""
        examples = iter(self._example if len(self._example) == len(leaves(x)) else ())

        def one_row(batch: Batch) -> Batch:
            values, example = values_of(batch), next(examples, np.ones(2))
            if isinstance(batch, np.ndarray):
                return np.resize(example, (1, *values.shape[1:])).astype(values.dtype)
            steps = len(np.atleast_1d(example))
            return Sequences(np.resize(example, (steps, *values.shape[1:])).astype(values.dtype), [steps])

        return map_leaves(one_row, x)

    def _joined(
        self, k: int, calls: list[Call], members: list[Batch], lead: Sequences | None, is_stand_in: bool
    ) -> Batch:
        """Output number `k` of all calls, in the order of the rows and without padding.

        `lead` is given if the output has a row for each of its steps.
        """
        parts = [as_array(leaves(call.output)[k]) for call in calls]
        first = parts[0]
        if calls[0].rows is None:
            return first.copy()
        y: Batch
        if lead is not None:
            position = next(k for k, member in enumerate(members) if member is lead)
            for call, part in zip(calls, parts, strict=True):
                if part.shape[1:2] != call.inputs[position].shape[1:2]:
                    raise ValueError(
                        f"{OWNER}: for an input of {tuple(call.inputs[position].shape)} the module gives {part.shape}, "
                        "which has no row for each step; pass per_step=False"
                    )
            y = lead._with(np.empty((len(lead.values), *first.shape[2:]), first.dtype))
        elif all(part.shape[1:] == first.shape[1:] for part in parts):
            y = np.empty((len(members[0]), *first.shape[1:]), first.dtype)
        elif self._per_step is None and len({part.shape[2:] for part in parts}) == 1:
            lengths = np.zeros(len(members[0]), np.int64)  # It has a stride, or follows another input.
            for call, part in zip(calls, parts, strict=True):
                lengths[call.rows] = part.shape[1]
            y = Sequences._trusted(np.empty((lengths.sum(), *first.shape[2:]), first.dtype), offsets_of(lengths))
        else:
            raise ValueError(
                f"{OWNER}: the module gives the shapes {first.shape[1:]} and {parts[-1].shape[1:]} for rows of "
                "different lengths, expected one shape or a row for each step; leave per_step out, or change output"
            )
        for call, part in () if is_stand_in else zip(calls, parts, strict=True):
            assert call.rows is not None
            groups.put(y, call.rows, part)
        return y


def _differ_in_length(members: list[Batch], rows: np.ndarray) -> bool:
    return any(np.ptp(member.lengths[rows]) for member in members if isinstance(member, Sequences))


def _pairs(output: Any, grad: Any) -> Iterator[tuple[torch.Tensor, Batch]]:
    """Each tensor of a table with its gradient, unless that is None."""
    if isinstance(output, list) and grad is not None:
        for pair in zip(output, grad, strict=True):
            yield from _pairs(*pair)
    elif grad is not None:
        yield output, grad


def _part(grad: Batch, rows: np.ndarray | None, output: torch.Tensor) -> torch.Tensor:
    """The gradient of one call's output. It is a copy, since autograd may keep it and add to it."""
    return torch.from_numpy(np.array(grad) if rows is None else groups.take(grad, rows)).to(output.dtype)


def _input_grad(k: int, member: Batch, saved: Saved) -> Batch | None:
    """The gradient of member `k` of the input, or None for integers."""
    values = values_of(member)
    if values.dtype.kind != "f":
        return None
    grad = like(member, np.zeros(values.shape, float_type(values.dtype, values.dtype)))
    for call in () if saved.is_stand_in or not values.size else saved.calls:
        part, call.inputs[k].grad = call.inputs[k].grad, None
        if part is not None and call.rows is None:
            values_of(grad)[...] = part.numpy()
        elif part is not None and call.rows is not None:
            groups.put(grad, call.rows, part.numpy())
    return grad
