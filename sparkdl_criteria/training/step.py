"""One step of training, on all workers of this process."""

import math
from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.core.context import SCORING, Context
from sparkdl_criteria.core.parameter import Parameter
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.totals import Totals
from sparkdl_criteria.training import diagnosis, empty_batch
from sparkdl_criteria.training.balance import Shares
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.optimizers import clip_parameters
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.samples import Samples
from sparkdl_criteria.training.validation import score
from sparkdl_criteria.training.workers import Worker, Workers


class _Forward(NamedTuple):
    """One worker's forward pass."""

    samples: Samples
    context: Context
    input: Any
    saved: Any
    loss: BoundLoss


class Stepper:
    """Steps the model and the criterion of `plan` in place. `example` is a real row that every process has."""

    def __init__(self, plan: Plan, group: ProcessGroup, workers: Workers, example: Samples) -> None:
        self._plan, self._group, self._workers, self._example = plan, group, workers, example
        self._buffer_shapes = {array: array.shape for array in plan.state() if not isinstance(array, Parameter)}
        self._needs_keys = plan.model._holds_user_code() or any(layer._random for layer in plan.model._members())

    def show_example(self, worker: Worker) -> None:
        """A `TorchModule` fills a batch without rows from a real row, which every worker must have seen by then."""
        if self._workers.size > 1 and worker.model._holds_user_code():
            with self._example.naming_rows():
                worker.model.evaluate()._call(self._example.input, SCORING)

    def step(self, shares: Shares, name: str) -> Totals:
        """Train on the rows and random keys of each local worker, and return the totals of the whole batch."""
        plan, workers = self._plan, self._workers
        passes = workers.run(lambda k: self._forward(workers.local[k], *shares[k]))
        # Each worker's part of the gradient is scaled by the divisors of the whole batch.
        scales = workers.sum_totals([forward.loss.totals for forward in passes])._grad_scales()
        totals = workers.sum_gradients(workers.run(lambda k: self._backward(workers.local[k], passes[k], scales)))
        if not math.isfinite(totals.loss):
            causes = (diagnosis.find_cause(plan.trained, forward.samples, forward.context) for forward in passes)
            cause = diagnosis.first_cause(self._group, next(filter(None, causes), None))
            raise FloatingPointError(f"fit: the loss is {diagnosis.nan_or_infinite(totals.loss)} at {name}; {cause}")
        plan.model._finish_backward(replicated=True)
        if not math.isfinite(norm := clip_parameters(workers.local[0].parameters, plan.max_grad_norm)):
            raise FloatingPointError(
                f"fit: the gradient is {diagnosis.nan_or_infinite(norm)} at {name}; {diagnosis.ADVICE}"
            )
        plan.optimizer.step(plan.trained)
        for buffer, shape in self._buffer_shapes.items():
            if buffer.shape != shape:
                raise ValueError(
                    f"fit: the buffer {buffer._name} changed its shape from {shape} to {buffer.shape} at {name}; call "
                    "the module once before fit if it then keeps its shape, or else register it with persistent=False"
                )
        return totals

    def _forward(self, worker: Worker, samples: Samples, keys: np.ndarray) -> _Forward:
        if samples.is_blank:
            samples, keys = empty_batch.without_rows(self._example), keys[:0]
        for parameter in worker.parameters:
            parameter._zero_grad()
        context = Context(
            batched=True,
            replicated=True,
            needs_input_grad=False,
            keys=keys if self._needs_keys else None,
            weights=samples.weights,
            collective=worker.collective,
        )
        try:
            with samples.naming_rows():
                y, saved = worker.model._call(x := samples.input, context)
            with samples.naming_rows(after_model=True):
                return _Forward(
                    samples, context, x, saved, samples.bind(worker.criterion, y, collective=worker.collective)
                )
        except ValueError:
            if samples.is_blank:  # If the shapes are wrong, a real row gives an error that shows them and names it.
                score(worker, self._example)
            raise

    def _backward(self, worker: Worker, forward: _Forward, scales: list[np.ndarray]) -> Totals:
        with forward.samples.naming_rows(after_model=True):
            forward.loss.run(scales, grad_output := forward.loss.new_grad_input())
        self._workers.backward(worker.model, forward.input, forward.saved, grad_output)
        return forward.loss.totals
