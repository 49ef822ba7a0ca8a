"""The loss and the metrics of the held-out rows after an epoch, on all workers of this process."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from sparkdl_criteria.core.collective import SINGLE_WORKER, Collective
from sparkdl_criteria.core.context import SCORING
from sparkdl_criteria.core.tables import Activity
from sparkdl_criteria.criteria.engine.totals import Totals
from sparkdl_criteria.metrics.base import MetricTotals, as_json
from sparkdl_criteria.training import diagnosis, empty_batch
from sparkdl_criteria.training.batching import SCORING_EPOCH, SCORING_SEED, BatchSampler
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.placement import Placement
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.samples import Samples
from sparkdl_criteria.training.workers import Worker, Workers


class Validation:
    """Scores `rows` with the model and the criterion of `plan`. `example` is a training row that every process has."""

    def __init__(self, plan: Plan, group: ProcessGroup, workers: Workers, rows: Placement, example: Samples) -> None:
        self._plan, self._group, self._workers, self._example = plan, group, workers, example
        self._store, self._sampler = rows.store, BatchSampler(rows, plan.batch_size, SCORING_SEED)

    def try_metrics(self) -> None:
        """Raise before the first epoch if a metric cannot read what the criterion reads."""
        if self._plan.metrics:
            (worker := self._workers.local[0]).model.evaluate()
            self._count(worker, self._example, score(worker, self._example)[0])

    def run(self, epoch: int) -> dict[str, Any]:
        """The entries of the epoch's record. It leaves the models in evaluation mode."""
        local, metrics, cause, weight = self._workers.local, self._plan.metrics, None, np.zeros(1)
        sums = [Totals() for _ in local]
        counts = [list(map(MetricTotals, metrics.values())) for _ in local]
        for worker in local:
            worker.model.evaluate()
        for k, samples, scored in self._whole_batches() if self._plan.criterion._needs_batches() else self._chunks():
            weight += len(samples.origins) if samples.weights is None else samples.weights.sum()
            if scored is None:
                continue
            output, totals = scored
            sums[k] += totals
            counts[k] = list(map(MetricTotals.__add__, counts[k], self._count(local[k], samples, output)))
            if cause is None and not math.isfinite(totals.loss):
                cause = diagnosis.find_cause(self._plan.trained, samples, SCORING)
        totals = self._workers.sum_totals(sums)
        if not math.isfinite(totals.loss):
            reason = diagnosis.first_cause(self._group, cause)
            raise FloatingPointError(
                f"fit: the validation loss is {diagnosis.nan_or_infinite(totals.loss)} after epoch {epoch}; {reason}"
            )
        if totals._counts_nothing():
            self._group.all_reduce(weight)
            reason = diagnosis.NOTHING_COUNTS if weight[0] else diagnosis.all_weights_zero(self._store.roles.weight)
            raise ValueError(f"fit: no target of validation counts, so it has no loss; {reason}")
        return {f"validation_{name}": value for name, value in ({"loss": totals.loss} | self._values(counts)).items()}

    def _chunks(self) -> Iterator[tuple[int, Samples, tuple[Activity, Totals] | None]]:
        """Workers run different numbers of these, so layers and criteria keep the single-worker collective."""
        for k, rows in self._sampler.in_order():
            for samples in self._store.take(rows).chunks():
                yield k, samples, None if samples.is_blank else score(self._workers.local[k], samples)

    def _whole_batches(self) -> Iterator[tuple[int, Samples, tuple[Activity, Totals] | None]]:
        """All workers score each batch together, as they would train on it."""
        local = self._workers.local
        for shares in self._sampler.epoch(SCORING_EPOCH):
            taken = [self._store.take(rows) for rows, _ in shares]
            parts = [empty_batch.without_rows(self._example) if part.is_blank else part for part in taken]
            scored = self._workers.run(lambda k: score(local[k], parts[k], local[k].collective))  # noqa: B023
            yield from zip(range(len(local)), parts, scored, strict=True)

    def _count(self, worker: Worker, samples: Samples, output: Activity) -> list[MetricTotals]:
        if not (metrics := self._plan.metrics.values()):
            return []
        with samples.naming_rows(after_model=True):
            predictions = samples.predictions(worker.criterion, output)
            return [metric._totals(predictions) for metric in metrics]

    def _values(self, counts: list[list[MetricTotals]]) -> dict[str, Any]:
        """Each metric over all workers, added in the order of their ranks, and as a checkpoint would give it back."""
        if not (metrics := self._plan.metrics):
            return {}
        sent = [{str(k): totals._encode() for k, totals in enumerate(of_worker)} for of_worker in counts]
        messages, values = self._group.all_gather_many(sent), {}
        for k, (name, metric) in enumerate(metrics.items()):
            parts = (MetricTotals._decode(metric, message[str(k)]) for message in messages)
            values[name] = as_json(sum(parts, MetricTotals(metric)).value)
        monitor = self._plan.stopping.monitor
        if monitor in values and not (isinstance(value := values[monitor], int | float) and math.isfinite(value)):
            raise ValueError(
                f"fit: the monitored metric {monitor!r} is {value!r:.60} on validation, expected a finite number; give "
                "validation the rows that it needs, such as both classes for AUC"
            )
        return values


def score(worker: Worker, samples: Samples, collective: Collective = SINGLE_WORKER) -> tuple[Activity, Totals]:
    """The model's output for some rows, and their loss."""
    with samples.naming_rows():
        output = worker.model._call(samples.input, SCORING)[0]
    with samples.naming_rows(after_model=True):
        bound = samples.bind(worker.criterion, output, collective=collective)
        bound.run()
    return output, bound.totals
