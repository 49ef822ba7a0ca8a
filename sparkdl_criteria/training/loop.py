"""The step loop that every worker runs on its own replica."""

import dataclasses
import math
import time
from typing import NamedTuple, Protocol

import numpy as np

from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.parameter import Parameter
from sparkdl_criteria.core.trainable import parameters_of
from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.totals import Totals
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.training import diagnosis
from sparkdl_criteria.training.batching import Schedule
from sparkdl_criteria.training.checkpoints import ROWS, Checkpointing, Checkpoints, Position
from sparkdl_criteria.training.diagnosis import NOTHING_COUNTS
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.optimizers import Optimizer, clip_gradient_norm
from sparkdl_criteria.training.replicas import join_gradients, joint_totals
from sparkdl_criteria.training.samples import Samples
from sparkdl_criteria.training.stopping import Stopping, best_epoch
from sparkdl_criteria.training.store import Store

#: How a model is run when nothing is learnt.
SCORING = Context(batched=True, replicated=True, needs_grad=False)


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
        """All that may have weights."""
        return self.model, self.criterion

    def parameters(self) -> list[Parameter]:
        """Those of the model, then those of the criterion."""
        return parameters_of("fit", self.trained)

    def scoring(self, samples: Samples) -> BoundLoss:
        """The criterion's work on the model's output, when nothing is learnt."""
        return samples.bind(self.criterion, self.model._call(samples.input, SCORING)[0])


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
    """Leaves out the first step if there are more, since it loads or compiles the kernels."""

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
    """Whoever follows a run."""

    def stepped(self, state: Progress) -> None:
        """A step is done."""

    def resumed(self, step: int) -> None:
        """The steps up to this one came from a checkpoint."""

    def saved(self) -> None:
        """A new checkpoint is stored."""


class Outcome(NamedTuple):
    """A record of each epoch, the steps that came from a checkpoint, and the checkpoints that were damaged."""

    history: list[dict[str, float]]
    resumed_steps: int
    damaged: list[str]


class Replica:
    """Trains the model and the criterion of `plan` in place, in step with the other members of `group`."""

    def __init__(self, plan: Plan, group: ProcessGroup, store: Store, validation: Store | None) -> None:
        self._plan, self._group, self._store, self._validation = plan, group, store, validation
        self._parameters = plan.parameters()
        self._needs_keys = any(layer._random for layer in plan.model._members())
        held_out = (0, 0) if validation is None else (len(validation), validation.checksum)
        sums = np.append(store.shard_sizes, [len(store), store.checksum, *held_out])
        group.all_reduce(sums)
        sizes, data = sums[:-4], sums[-4:].reshape(2, 2).tolist()
        self._schedule = Schedule(sizes, store.shard_sizes, plan.batch_size, plan.seed)
        if not self._schedule.rows:
            raise NoRows
        if validation is not None and not data[1][0]:
            raise ValueError("fit: validation has no rows; check the filters that made it, or leave it out")
        self._checkpoints = None
        if (settings := plan.checkpointing) is not None:
            texts = [f"{rows:,} rows with checksum {total % 2**64:016x}" if rows else "None" for rows, total in data]
            settings = settings._replace(identity=settings.identity | dict(zip(ROWS, texts, strict=True)))
            self._checkpoints = Checkpoints(settings, plan.trained, plan.optimizer, plan.epochs, group)

    def train(self, listener: Listener) -> Outcome:
        """Run all epochs that no checkpoint holds. With `keep_best`, the first worker ends with the best weights."""
        finite = [parameter for parameter in self._parameters if np.isfinite(parameter.value).all()]
        position = self._checkpoints.restore() if self._checkpoints else Position()
        resumed, speed = position.step, _Speed()
        last, per_epoch = self._plan.stopping.last_epoch(position.history), self._schedule.steps_per_epoch
        if last and last * per_epoch < resumed:
            raise ValueError(
                f"fit: this patience and min_delta end the run after epoch {last}, but checkpoint_dir is past that; "
                "pass those of the earlier call or more patience, or choose another folder to start anew"
            )
        if self._validation is not None and position.history and best_epoch(position.history) is None:
            self._validate(self._validation, len(position.history))  # An older release went on from such a loss.
        if resumed:
            listener.resumed(resumed)
        while len(position.history) < self._plan.epochs and not self._plan.stopping.last_epoch(position.history):
            self._epoch(len(position.history) + 1, position, speed, listener)
        for parameter, value in position.best.items():
            parameter.value[...] = value
        if not all(np.isfinite(parameter.value).all() for parameter in finite):
            raise FloatingPointError(
                f"fit: the weights are not finite after step {position.step}, the last; {diagnosis.ADVICE}"
            )
        return Outcome(position.history, resumed, self._checkpoints.damaged if self._checkpoints else [])

    def _epoch(self, epoch: int, at: Position, speed: _Speed, listener: Listener) -> None:
        plan, per_epoch = self._plan, self._schedule.steps_per_epoch
        steps, clock = plan.epochs * per_epoch, time.perf_counter()
        plan.model.training()
        for rows, keys in self._schedule.epoch(epoch, at.step % per_epoch):
            batch = self._step(rows, keys, f"step {at.step + 1} of {steps} (epoch {epoch})")
            before, clock = clock, time.perf_counter()
            at.step, at.totals, at.seconds = at.step + 1, at.totals + batch, at.seconds + clock - before
            speed.add(batch.count, clock - before)
            left, timed = speed.seconds_for(steps - at.step), speed.steps > 1 or at.step == steps
            state = Progress(at.step, steps, epoch, plan.epochs, at.totals.loss, speed.rate, left, timed)
            if state.ends_epoch:
                state = state._replace(validation_loss=self._finish_epoch(at, state).get("validation_loss"))
            listener.stepped(state)
            if self._checkpoints and self._checkpoints.offer(at, epoch):
                listener.saved()

    def _finish_epoch(self, at: Position, state: Progress) -> dict[str, float]:
        if at.totals._counts_nothing():
            raise ValueError(f"fit: no target of the DataFrame counts, so nothing is learnt; {NOTHING_COUNTS}")
        if doubt := self._plan.criterion._loss_warning(state.loss):
            warn(doubt)
        record = {"epoch": state.epoch, "step": at.step, "loss": state.loss, "rows": self._schedule.rows}
        record |= {"targets": at.totals.count, "seconds": at.seconds, "targets_per_second": state.targets_per_second}
        record["learning_rate"] = self._plan.optimizer._rate(at.step - 1)
        if self._validation is not None:
            record["validation_loss"] = self._validate(self._validation, state.epoch)
        at.totals, at.seconds, at.history = Totals(), 0.0, [*at.history, record]
        if self._plan.stopping.keep_best and self._group.rank == 0 and best_epoch(at.history) == state.epoch:
            at.best.clear()
            at.best |= {parameter: parameter.value.copy() for parameter in self._parameters}
        return record

    def _step(self, rows: np.ndarray, keys: np.ndarray, name: str) -> Totals:
        plan, samples = self._plan, self._store.take(rows)
        for parameter in self._parameters:
            parameter.zero_grad()
        context = Context(
            batched=True, replicated=True, keys=keys if self._needs_keys else None, weights=samples.weights
        )
        totals = Totals()
        if samples.is_blank:
            joint_totals(self._group, totals)
        else:
            totals = self._differentiate(samples, context)
        totals = join_gradients(self._group, self._parameters, totals)
        if not math.isfinite(totals.loss):
            cause = diagnosis.first(self._group, diagnosis.find(plan.trained, samples, context))
            raise FloatingPointError(f"fit: the loss is {_word(totals.loss)} at {name}; {cause}")
        plan.model._finish_backward(replicated=True)
        if not math.isfinite(norm := clip_gradient_norm(plan.trained, plan.max_grad_norm)):
            raise FloatingPointError(f"fit: the gradient is {_word(norm)} at {name}; {diagnosis.ADVICE}")
        plan.optimizer.step(plan.trained)
        return totals

    def _differentiate(self, samples: Samples, context: Context) -> Totals:
        """Add this worker's part of the gradient. It is scaled by the divisors of the whole batch."""
        model, x = self._plan.model, samples.input
        with samples.naming_rows():
            y, saved = model._call(x, context)
        with samples.naming_rows(after_model=True):
            work = samples.bind(self._plan.criterion, y)
            gradient = work.new_grad_input()
            work.run(joint_totals(self._group, work.totals)._grad_scales(), gradient)
        model._backward(x, saved, gradient, False)
        return work.totals

    def _validate(self, store: Store, epoch: int) -> float:
        self._plan.model.evaluate()
        size, totals, cause, weight = self._plan.batch_size, Totals(), None, np.zeros(1)
        for start in range(0, len(store), size):
            for samples in store.take(np.arange(start, min(start + size, len(store)))).pieces():
                weight += 1 if samples.weights is None else samples.weights.sum()
                if not samples.is_blank:
                    totals += (scored := self._score(samples))
                    if cause is None and not math.isfinite(scored.loss):
                        cause = diagnosis.find(self._plan.trained, samples, SCORING)
        totals = joint_totals(self._group, totals)
        if not math.isfinite(totals.loss):
            reason = diagnosis.first(self._group, cause)
            raise FloatingPointError(f"fit: the validation loss is {_word(totals.loss)} after epoch {epoch}; {reason}")
        if totals._counts_nothing():
            self._group.all_reduce(weight)
            reason = NOTHING_COUNTS if weight[0] else diagnosis.all_weights_zero(store.roles.weight)
            raise ValueError(f"fit: no target of validation counts, so it has no loss; {reason}")
        return totals.loss

    def _score(self, samples: Samples) -> Totals:
        with samples.naming_rows():
            y = self._plan.model._call(samples.input, SCORING)[0]
        with samples.naming_rows(after_model=True):
            work = samples.bind(self._plan.criterion, y)
            work.run()
        return work.totals


def _word(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinite"
