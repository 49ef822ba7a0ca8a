"""The step loop that every worker runs on its replica of the model."""

import dataclasses
import math
import time
from typing import NamedTuple, Protocol

import numpy as np

from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.parameter import Buffer, Parameter
from sparkdl_criteria.core.trainable import parameters_of
from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.criteria.engine.totals import Totals
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.training import balance, diagnosis, empty_batch
from sparkdl_criteria.training.batching import BatchSampler
from sparkdl_criteria.training.checkpoints import DATA_ENTRIES, Checkpointing, Checkpoints, Position
from sparkdl_criteria.training.diagnosis import NOTHING_COUNTS
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.optimizers import Optimizer, clip_gradient_norm
from sparkdl_criteria.training.replicas import all_reduce_gradients, all_reduce_totals
from sparkdl_criteria.training.samples import Samples
from sparkdl_criteria.training.stopping import History, Stopping, best_epoch
from sparkdl_criteria.training.store import Store

#: The context of a forward pass without a backward pass, as in validation and prediction.
SCORING = Context(batched=True, replicated=True, needs_grad=False)
_NOTHING_TO_LEARN = f"fit: no target of the DataFrame counts, so nothing is learnt; {NOTHING_COUNTS}"


class NoRows(Exception):
    """No worker has a row to train on. Only the caller can tell why."""


class Plan(NamedTuple):
    """What is to be trained, and how."""

    model: Layer
    criterion: Criterion
    optimizer: Optimizer
    batch_size: int
    epochs: int
    seed: int
    max_grad_norm: float
    checkpointing: Checkpointing | None = None
    stopping: Stopping = Stopping()

    @property
    def trained(self) -> tuple[Layer, Criterion]:
        """The model and the criterion, both of which may have weights."""
        return self.model, self.criterion

    def parameters(self) -> list[Parameter]:
        """Those of the model, then those of the criterion."""
        return parameters_of("fit", self.trained)

    def state(self) -> list[Buffer]:
        """All that training changes: the parameters, then the buffers, each once."""
        return list(dict.fromkeys([*self.parameters(), *self.model._all_buffers(), *self.criterion._all_buffers()]))


class Progress(NamedTuple):
    """Where a run stands after a step. Steps and epochs count from 1, and the loss is that of the epoch so far."""

    step: int
    steps: int
    epoch: int
    epochs: int
    loss: float
    targets_per_second: float
    seconds_left: float
    #: False after an attempt's first step if more follow, since its time says nothing about theirs.
    timed: bool
    validation_loss: float | None = None

    @property
    def ends_epoch(self) -> bool:
        """Whether this step is the last of its epoch."""
        return self.step * self.epochs == self.steps * self.epoch


@dataclasses.dataclass
class _Speed:
    """The throughput so far. Unless it is the only one, the first step is left out: it loads or compiles kernels."""

    steps: int = 0
    targets: float = 0.0
    seconds: float = 0.0

    def add(self, targets: float, seconds: float) -> None:
        if self.steps == 1:
            self.targets = self.seconds = 0.0
        self.steps, self.targets, self.seconds = self.steps + 1, self.targets + targets, self.seconds + seconds

    @property
    def rate(self) -> float:
        return self.targets / self.seconds

    def seconds_for(self, steps: int) -> float:
        return steps * self.seconds / max(self.steps - 1, 1)


class Listener(Protocol):
    """The callbacks of a run."""

    def stepped(self, state: Progress) -> None:
        """A step is done."""

    def resumed(self, step: int) -> None:
        """The steps up to this one came from a checkpoint."""

    def saved(self) -> None:
        """A new checkpoint is stored."""


class Outcome(NamedTuple):
    """A record of each epoch, the steps that came from a checkpoint, and the checkpoints that were damaged."""

    history: History
    resumed_steps: int
    damaged: list[str]


class Replica:
    """Trains the model and the criterion of `plan` in place, in step with the other members of `group`."""

    def __init__(self, plan: Plan, group: ProcessGroup, store: Store, validation: Store | None) -> None:
        self._plan, self._group, self._store, self._validation = plan, group, store, validation
        self._parameters = plan.parameters()
        self._buffer_shapes = {array: array.shape for array in plan.state() if not isinstance(array, Parameter)}
        self._needs_keys = plan.model._holds_user_code() or any(layer._random for layer in plan.model._members())
        validation_data = (0, 0) if validation is None else (len(validation), validation.checksum)
        sums = np.append(store.shard_sizes, [len(store), store.checksum, *validation_data])
        group.all_reduce(sums)
        # For the training and the validation data of all workers: the number of rows and their checksum.
        shard_sizes, data = sums[:-4], sums[-4:].reshape(2, 2).tolist()
        self._sampler = BatchSampler(shard_sizes, store.shard_sizes, plan.batch_size, plan.seed)
        if not self._sampler.rows:
            raise NoRows
        if validation is not None and not data[1][0]:
            raise ValueError("fit: validation has no rows; check the filters that made it, or leave it out")
        self._example = empty_batch.example_row(group, store)
        if self._example.is_blank:
            raise ValueError(_NOTHING_TO_LEARN)
        if group.size > 1 and plan.model._holds_user_code():
            # A `TorchModule` fills a batch without rows from a real row, which every worker must have seen by then.
            with self._example.naming_rows():
                plan.model.evaluate()._call(self._example.input, SCORING)
        self._balances = group.size > 1 and balance.is_worthwhile(plan.model, self._example, plan.batch_size)
        self._checkpoints = None
        if (settings := plan.checkpointing) is not None:
            texts = [f"{rows:,} rows with checksum {total % 2**64:016x}" if rows else "None" for rows, total in data]
            settings = settings._replace(fingerprint=settings.fingerprint | dict(zip(DATA_ENTRIES, texts, strict=True)))
            self._checkpoints = Checkpoints(settings, plan.trained, plan.optimizer, plan.epochs, group)

    def train(self, listener: Listener) -> Outcome:
        """Run all epochs that no checkpoint holds. With `keep_best`, the first worker ends with the best weights."""
        finite = [parameter for parameter in self._parameters if np.isfinite(parameter.value).all()]
        position = self._checkpoints.restore() if self._checkpoints else Position()
        resumed, speed = position.step, _Speed()
        last, per_epoch = self._plan.stopping.last_epoch(position.history), self._sampler.steps_per_epoch
        if last and last * per_epoch < resumed:
            raise ValueError(
                f"fit: this patience and min_delta end the run after epoch {last}, but checkpoint_dir is past that; "
                "pass those of the earlier call or more patience, or choose another folder to start anew"
            )
        if self._validation is not None and position.history and best_epoch(position.history) is None:
            # An older release went on after a validation loss that was not finite. This raises the error for it.
            self._validate(self._validation, len(position.history))
        if resumed:
            listener.resumed(resumed)
        while len(position.history) < self._plan.epochs and not self._plan.stopping.last_epoch(position.history):
            self._epoch(len(position.history) + 1, position, speed, listener)
        for array, value in position.best.items():
            array.value[...] = value
        if not all(np.isfinite(parameter.value).all() for parameter in finite):
            raise FloatingPointError(
                f"fit: the weights are not finite after step {position.step}, the last; {diagnosis.ADVICE}"
            )
        return Outcome(position.history, resumed, self._checkpoints.damaged if self._checkpoints else [])

    def _epoch(self, epoch: int, at: Position, speed: _Speed, listener: Listener) -> None:
        plan, per_epoch = self._plan, self._sampler.steps_per_epoch
        steps, clock = plan.epochs * per_epoch, time.perf_counter()
        plan.model.training()
        for rows, keys in self._sampler.epoch(epoch, at.step % per_epoch):
            batch = self._step(rows, keys, f"step {at.step + 1} of {steps} (epoch {epoch})")
            before, clock = clock, time.perf_counter()
            at.step, at.totals, at.seconds = at.step + 1, at.totals + batch, at.seconds + clock - before
            speed.add(batch.count, clock - before)
            left, timed = speed.seconds_for(steps - at.step), speed.steps > 1 or at.step == steps
            state = Progress(at.step, steps, epoch, plan.epochs, at.totals.loss, speed.rate, left, timed)
            if state.ends_epoch:
                state = state._replace(validation_loss=self._finish_epoch(at, state).get("validation_loss"))
            listener.stepped(state)
            if self._checkpoints and self._checkpoints.save_if_due(at, epoch):
                listener.saved()

    def _finish_epoch(self, at: Position, state: Progress) -> dict[str, float]:
        if at.totals._counts_nothing():
            raise ValueError(_NOTHING_TO_LEARN)
        if warning := self._plan.criterion._loss_warning(state.loss):
            warn(warning)
        record = {"epoch": state.epoch, "step": at.step, "loss": state.loss, "rows": self._sampler.rows}
        record |= {"targets": at.totals.count, "seconds": at.seconds, "targets_per_second": state.targets_per_second}
        record["learning_rate"] = self._plan.optimizer._rate(at.step - 1)
        if self._validation is not None:
            record["validation_loss"] = self._validate(self._validation, state.epoch)
        at.totals, at.seconds, at.history = Totals(), 0.0, [*at.history, record]
        if self._plan.stopping.keep_best and self._group.rank == 0 and best_epoch(at.history) == state.epoch:
            at.best.clear()  # Frees the earlier copies before the new ones are made.
            at.best |= {array: array.value.copy() for array in self._plan.state()}
        return record

    def _step(self, rows: np.ndarray, keys: np.ndarray, name: str) -> Totals:
        plan, samples = self._plan, self._store.take(rows)
        if self._balances:
            samples, keys = balance.dealt_out(self._group, samples, keys)
        if samples.is_blank:
            samples, keys = empty_batch.without_rows(self._example), keys[:0]
        for parameter in self._parameters:
            parameter._zero_grad()
        context = Context(
            batched=True,
            replicated=True,
            needs_input_grad=False,
            keys=keys if self._needs_keys else None,
            weights=samples.weights,
            collective=self._group,
        )
        try:
            totals = self._forward_backward(samples, context)
        except ValueError:
            if samples.is_blank:  # If the shapes are wrong, a real row gives an error that shows them and names it.
                self._score(self._example)
            raise
        totals = all_reduce_gradients(self._group, self._parameters, totals)
        if not math.isfinite(totals.loss):
            cause = diagnosis.first_cause(self._group, diagnosis.find_cause(plan.trained, samples, context))
            raise FloatingPointError(f"fit: the loss is {_nan_or_infinite(totals.loss)} at {name}; {cause}")
        plan.model._finish_backward(replicated=True)
        if not math.isfinite(norm := clip_gradient_norm(plan.trained, plan.max_grad_norm)):
            raise FloatingPointError(f"fit: the gradient is {_nan_or_infinite(norm)} at {name}; {diagnosis.ADVICE}")
        plan.optimizer.step(plan.trained)
        for buffer, shape in self._buffer_shapes.items():
            if buffer.shape != shape:
                raise ValueError(
                    f"fit: the buffer {buffer._name} changed its shape from {shape} to {buffer.shape} at {name}; call "
                    "the module once before fit if it then keeps its shape, or else register it with persistent=False"
                )
        return totals

    def _forward_backward(self, samples: Samples, context: Context) -> Totals:
        """Add this worker's part of the gradient. It is scaled by the divisors of the whole batch."""
        model, x = self._plan.model, samples.input
        with samples.naming_rows():
            y, saved = model._call(x, context)
        with samples.naming_rows(after_model=True):
            bound = samples.bind(self._plan.criterion, y, collective=context.collective)
            grad_output = bound.new_grad_input()
            bound.run(all_reduce_totals(self._group, bound.totals)._grad_scales(), grad_output)
        model._call_backward(x, saved, grad_output, False)
        return bound.totals

    def _validate(self, store: Store, epoch: int) -> float:
        # Workers run different numbers of batches here, so layers and criteria keep the single-worker collective.
        self._plan.model.evaluate()
        size, totals, cause, weight = self._plan.batch_size, Totals(), None, np.zeros(1)
        for start in range(0, len(store), size):
            for samples in store.take(np.arange(start, min(start + size, len(store)))).chunks():
                weight += 1 if samples.weights is None else samples.weights.sum()
                if not samples.is_blank:
                    totals += (scored := self._score(samples))
                    if cause is None and not math.isfinite(scored.loss):
                        cause = diagnosis.find_cause(self._plan.trained, samples, SCORING)
        totals = all_reduce_totals(self._group, totals)
        if not math.isfinite(totals.loss):
            reason = diagnosis.first_cause(self._group, cause)
            raise FloatingPointError(
                f"fit: the validation loss is {_nan_or_infinite(totals.loss)} after epoch {epoch}; {reason}"
            )
        if totals._counts_nothing():
            self._group.all_reduce(weight)
            reason = NOTHING_COUNTS if weight[0] else diagnosis.all_weights_zero(store.roles.weight)
            raise ValueError(f"fit: no target of validation counts, so it has no loss; {reason}")
        return totals.loss

    def _score(self, samples: Samples) -> Totals:
        with samples.naming_rows():
            y = self._plan.model._call(samples.input, SCORING)[0]
        with samples.naming_rows(after_model=True):
            bound = samples.bind(self._plan.criterion, y)
            bound.run()
        return bound.totals


def _nan_or_infinite(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinite"
