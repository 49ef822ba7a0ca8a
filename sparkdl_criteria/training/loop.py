"""The step loop that every worker runs on its own replica."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.criteria.base import Criterion
from sparkdl_criteria.criteria.totals import Totals
from sparkdl_criteria.criteria.work import Work
from sparkdl_criteria.layers.base import Context, Layer
from sparkdl_criteria.training.batching import Schedule
from sparkdl_criteria.training.optimizers import Optimizer, clip_gradient_norm
from sparkdl_criteria.training.replicas import Group, join_gradients, joint_totals
from sparkdl_criteria.training.samples import Samples
from sparkdl_criteria.training.store import Store

#: How a model is run when nothing is learnt.
SCORING = Context(batched=True, replicated=True, remember=False)
NO_ROWS = "fit: the DataFrame has no rows; check the filters that made it"
_ADVICE = "look for NaN or infinity in the data, lower the learning rate, or pass max_grad_norm"


class Plan(NamedTuple):
    """What is to be trained, and how."""

    model: Layer
    criterion: Criterion
    optimizer: Optimizer
    batch_size: int
    epochs: int
    seed: int
    max_grad_norm: float

    def scoring(self, samples: Samples) -> Work:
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
    validation_loss: float | None = None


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


class Replica:
    """Trains `plan.model` in place, in step with the other members of `group`."""

    def __init__(
        self, plan: Plan, group: Group, store: Store, shard_sizes: np.ndarray, validation: Store | None
    ) -> None:
        self._plan, self._group, self._store, self._validation = plan, group, store, validation
        self._parameters = plan.model._parameters()
        self._needs_keys = any(layer._random for layer in plan.model._members())
        sizes = group.all_gather({"shards": shard_sizes, "validation": np.array([len(validation or ())])})
        self._schedule = Schedule(np.sum([own["shards"] for own in sizes], 0), shard_sizes, plan.batch_size, plan.seed)
        if not self._schedule.rows:
            raise ValueError(NO_ROWS)
        if validation is not None and not any(own["validation"].item() for own in sizes):
            raise ValueError("fit: validation has no rows; check the filters that made it, or leave it out")

    def train(self, report: Callable[[Progress], None]) -> list[dict[str, float]]:
        """Run all epochs, and return a record of each."""
        plan, per_epoch = self._plan, self._schedule.steps_per_epoch
        steps, speed, history = plan.epochs * per_epoch, _Speed(), []
        finite = [parameter for parameter in self._parameters if np.isfinite(parameter.value).all()]
        for epoch in range(1, plan.epochs + 1):
            plan.model.training()
            totals, started = Totals(), time.perf_counter()
            clock = started
            for rows, keys in self._schedule.epoch(epoch):
                step = speed.steps + 1
                batch = self._step(rows, keys, f"step {step} of {steps} (epoch {epoch})")
                before, clock = clock, time.perf_counter()
                totals += batch
                speed.add(batch.count, clock - before)
                state = Progress(
                    step, steps, epoch, plan.epochs, totals.loss, speed.rate, speed.seconds_for(steps - step)
                )
                if step % per_epoch:
                    report(state)
            record = {"epoch": epoch, "step": step, "loss": totals.loss, "rows": self._schedule.rows}
            record |= {"targets": totals.count, "seconds": clock - started, "targets_per_second": speed.rate}
            if self._validation is not None:
                record["validation_loss"] = self._validate(self._validation)
            report(state._replace(validation_loss=record.get("validation_loss")))
            history.append(record)
        if not all(np.isfinite(parameter.value).all() for parameter in finite):
            raise FloatingPointError(f"fit: the weights are not finite after step {steps}, the last; {_ADVICE}")
        return history

    def _step(self, rows: np.ndarray, keys: np.ndarray, name: str) -> Totals:
        plan, samples = self._plan, self._store.take(rows)
        for parameter in self._parameters:
            parameter.zero_gradient()
        totals = Totals()
        if samples.is_blank:
            joint_totals(self._group, totals)
        else:
            with samples.naming_rows():
                totals = self._differentiate(samples, keys)
        totals = join_gradients(self._group, self._parameters, totals)
        if not math.isfinite(totals.loss):
            raise FloatingPointError(f"fit: the loss is {_word(totals.loss)} at {name}; {_ADVICE}")
        plan.model._finish_backward(replicated=True)
        if not math.isfinite(norm := clip_gradient_norm(plan.model, plan.max_grad_norm)):
            raise FloatingPointError(f"fit: the gradient is {_word(norm)} at {name}; {_ADVICE}")
        plan.optimizer.step(plan.model)
        return totals

    def _differentiate(self, samples: Samples, keys: np.ndarray) -> Totals:
        """Add this worker's part of the gradient. It is scaled by the divisors of the whole batch."""
        model, x = self._plan.model, samples.input
        y, memo = model._call(x, Context(batched=True, replicated=True, keys=keys if self._needs_keys else None))
        work = samples.bind(self._plan.criterion, y)
        gradient = work.new_gradient()
        work.run(joint_totals(self._group, work.totals)._coefficients(), gradient)
        model._backward(x, memo, gradient, False)
        return work.totals

    def _validate(self, store: Store) -> float:
        self._plan.model.evaluate()
        size, totals = self._plan.batch_size, Totals()
        for start in range(0, len(store), size):
            for samples in store.take(np.arange(start, min(start + size, len(store)))).pieces():
                if not samples.is_blank:
                    with samples.naming_rows():
                        work = self._plan.scoring(samples)
                        work.run()
                    totals += work.totals
        return joint_totals(self._group, totals).loss


def _word(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinite"
