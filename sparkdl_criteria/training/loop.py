"""The loop over epochs and steps that every process runs on its replica of the model."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.criteria.engine.totals import Totals
from sparkdl_criteria.training import diagnosis, empty_batch
from sparkdl_criteria.training.balance import Balancer
from sparkdl_criteria.training.batching import BatchSampler
from sparkdl_criteria.training.checkpoints import DATA_ENTRIES, Checkpoints, Position
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.placement import Placement
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.step import Stepper
from sparkdl_criteria.training.stopping import History
from sparkdl_criteria.training.store import Store
from sparkdl_criteria.training.validation import Validation
from sparkdl_criteria.training.workers import VirtualWorkers, Workers

_NOTHING_TO_LEARN = f"fit: no target of the DataFrame counts, so nothing is learnt; {diagnosis.NOTHING_COUNTS}"


class NoRows(Exception):
    """No worker has a row to train on. Only the caller can tell why."""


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
    #: Those whose value is one number.
    validation_metrics: dict[str, float] | None = None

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

    def saved(self, file: str) -> None:
        """A new checkpoint is stored, under this name."""


class Outcome(NamedTuple):
    """A record of each epoch, the steps that came from a checkpoint, and the checkpoints that were damaged."""

    history: History
    resumed_steps: int
    damaged: list[str]
    #: Whether epochs are left, for another group of workers to run from the latest checkpoint.
    paused: bool = False


class Replica:
    """Trains the model and the criterion of `plan` in place, in step with the other members of `group`."""

    def __init__(self, plan: Plan, group: ProcessGroup, store: Store, validation: Store | None) -> None:
        self._plan, self._group = plan, group
        self._workers = workers = (
            VirtualWorkers(group, *plan.trained, plan.virtual_workers)
            if plan.virtual_workers
            else Workers(group, *plan.trained)
        )
        training, held_out = (
            None if rows is None else Placement(group, rows, workers.ranks, workers.size, plan.batch_size)
            for rows in (store, validation)
        )
        if not (training and training.rows):
            raise NoRows
        if held_out and not held_out.rows:
            raise ValueError("fit: validation has no rows; check the filters that made it, or leave it out")
        self._sampler = BatchSampler(training, plan.batch_size, plan.seed)
        if (example := empty_batch.example_row(group, store)).is_blank:
            raise ValueError(_NOTHING_TO_LEARN)
        for rows in filter(None, (store, validation)):
            rows.adopt_step_shapes(example)
        self._balancer = Balancer(plan, group, workers, store, example)
        self._stepper = Stepper(plan, group, workers, example)
        self._validation = Validation(plan, group, workers, held_out, example) if held_out else None
        self._checkpoints = None
        if (settings := plan.checkpointing) is not None:
            texts = [f"{p.rows:,} rows with checksum {p.checksum:016x}" if p else "None" for p in (training, held_out)]
            settings = settings._replace(fingerprint=settings.fingerprint | dict(zip(DATA_ENTRIES, texts, strict=True)))
            self._checkpoints = Checkpoints(settings, plan.trained, plan.optimizer, plan.epochs, group)

    def train(self, listener: Listener, pause: Callable[[], bool] | None = None) -> Outcome:
        """Run all epochs that no checkpoint holds. With `keep_best`, the first worker ends with the best weights.

        Between two epochs the first worker calls `pause`, and if that says so, all return.
        """
        with contextlib.closing(self._workers):
            return self._train(listener, pause)

    def _train(self, listener: Listener, pause: Callable[[], bool] | None) -> Outcome:
        finite = [parameter for parameter in self._plan.parameters() if diagnosis.is_finite(parameter.value)]
        position = self._checkpoints.restore() if self._checkpoints else Position()
        damaged = self._checkpoints.damaged if self._checkpoints else []
        self._workers.start()
        for worker in self._workers.local:
            self._stepper.show_example(worker)
        if self._validation:
            self._validation.try_metrics()
        resumed, speed = position.step, _Speed()
        last, per_epoch = self._plan.stopping.last_epoch(position.history), self._sampler.steps_per_epoch
        if last and last * per_epoch < resumed:
            raise ValueError(
                f"fit: this patience and min_delta end the run after epoch {last}, but checkpoint_dir is past that; "
                "pass those of the earlier call or more patience, or choose another folder to start anew"
            )
        if (
            self._validation is not None
            and position.history
            and self._plan.stopping.best_epoch(position.history) is None
        ):
            # An older release went on after a validation loss that was not finite. This raises the error for it.
            self._validation.run(len(position.history))
        if resumed:
            listener.resumed(resumed)
        while len(position.history) < self._plan.epochs and not self._plan.stopping.last_epoch(position.history):
            if pause and speed.steps and self._agreed(pause):
                return Outcome(position.history, resumed, damaged, paused=True)
            self._epoch(len(position.history) + 1, position, speed, listener)
        for array, value in position.best.items():
            array.value[...] = value
        if not all(diagnosis.is_finite(parameter.value) for parameter in finite):
            raise FloatingPointError(
                f"fit: the weights are not finite after step {position.step}, the last; {diagnosis.ADVICE}"
            )
        return Outcome(position.history, resumed, damaged)

    def _agreed(self, pause: Callable[[], bool]) -> bool:
        return bool(self._group.broadcast({"pause": np.array(self._group.rank == 0 and pause())})["pause"])

    def _epoch(self, epoch: int, at: Position, speed: _Speed, listener: Listener) -> None:
        plan, per_epoch = self._plan, self._sampler.steps_per_epoch
        steps, clock = plan.epochs * per_epoch, time.perf_counter()
        for worker in self._workers.local:
            worker.model.training()
        for shares in self._balancer.steps(self._sampler.epoch(epoch, at.step % per_epoch)):
            name = f"step {at.step + 1} of {steps} (epoch {epoch})"
            batch = self._stepper.step(shares, name)
            before, clock = clock, time.perf_counter()
            at.step, at.totals, at.seconds = at.step + 1, at.totals + batch, at.seconds + clock - before
            speed.add(batch.count, clock - before)
            left, timed = speed.seconds_for(steps - at.step), speed.steps > 1 or at.step == steps
            state = Progress(at.step, steps, epoch, plan.epochs, at.totals.loss, speed.rate, left, timed)
            if state.ends_epoch:
                record = self._finish_epoch(at, state)
                values = {name: record[f"validation_{name}"] for name in plan.metrics}
                numbers = {name: value for name, value in values.items() if isinstance(value, float)}
                state = state._replace(validation_loss=record.get("validation_loss"), validation_metrics=numbers)
            listener.stepped(state)
            if self._checkpoints and self._checkpoints.save_if_due(at, epoch):
                listener.saved(self._checkpoints.latest_file or "")

    def _finish_epoch(self, at: Position, state: Progress) -> dict[str, Any]:
        if at.totals._counts_nothing():
            raise ValueError(_NOTHING_TO_LEARN)
        if warning := self._plan.criterion._loss_warning(state.loss):
            warn(warning)
        record = {"epoch": state.epoch, "step": at.step, "loss": state.loss, "rows": self._sampler.rows}
        record |= {"targets": at.totals.count, "seconds": at.seconds, "targets_per_second": state.targets_per_second}
        record |= {"learning_rate": self._plan.optimizer._rate(at.step - 1), "workers": self._group.size}
        if self._validation is not None:
            record |= self._validation.run(state.epoch)
        at.totals, at.seconds, at.history = Totals(), 0.0, [*at.history, record]
        stopping = self._plan.stopping
        if stopping.keep_best and self._group.rank == 0 and stopping.best_epoch(at.history) == state.epoch:
            at.best.clear()  # Frees the earlier copies before the new ones are made.
            at.best |= {array: array.value.copy() for array in self._plan.state()}
        return record
