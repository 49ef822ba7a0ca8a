"""The loss and the metrics of a whole DataFrame, and of groups of its rows."""

import contextlib
import copy
import os
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkdl_criteria.core.checks import whole_number
from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.criteria.engine.base import Criterion, checked_criterion
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.metrics.base import Metric, Metrics, named
from sparkdl_criteria.metrics.no_loss import NoLoss, criterion_or_shapes
from sparkdl_criteria.spark import data_checks, training_batches
from sparkdl_criteria.spark.cluster import cancelling, gpus, tasks
from sparkdl_criteria.spark.cluster.worker_warnings import Relay
from sparkdl_criteria.spark.data import arrow, columns, row_groups
from sparkdl_criteria.spark.data.batch_size import by_bytes
from sparkdl_criteria.spark.data.chunks import Chunks
from sparkdl_criteria.spark.data.scan import Complete, Scan
from sparkdl_criteria.spark.scorer import Scorer
from sparkdl_criteria.spark.tally import Evaluation, Tally
from sparkdl_criteria.spark.worst_rows import WorstRows
from sparkdl_criteria.training.diagnosis import NOTHING_COUNTS


def evaluate(
    df: DataFrame | str | os.PathLike[str],
    criterion: Criterion | None,
    input_col: str | Sequence[str] | None = None,
    target_col: str | Sequence[str] | None = "label",
    weight_col: str | None = None,
    *,
    by: str | None = None,
    device: str = "cpu",
    model: Layer | None = None,
    metrics: Metrics = None,
    batch_size: int | None = None,
    index_base: int = 1,
    padding_value: float | None = None,
) -> Evaluation:
    """Compute the loss and the metrics of a DataFrame in one pass, with one sample in each row.

    The result is that of all rows as one batch, and does not depend on the partitions. A column may hold numbers,
    nested arrays of numbers or Spark ML vectors. The outermost array may differ in length from row to row.

    Parameters
    ----------
    df : DataFrame, str or Path
        The predictions and targets. A path to Parquet stands for `spark.read.parquet(path)`
        of the active session, and is faster for columns of arrays.
    criterion : Criterion or None
        The loss. With None there are only `metrics`, which then read the columns as `Metric.totals` reads arrays.
    input_col : str or list of str, optional
        The criterion's input, by default "prediction". With `model` it is the model's input, by default "features".
        A table is a list of columns.
    target_col : str, list of str or None
        The target, in the same form. None for a criterion without one.
    weight_col : str, optional
        A weight for each row. A row of weight 2 counts as that row twice.
    by : str, optional
        A column to group by, with at most 100,000 different values. The result's `groups` has those of each.
    device : {"cpu", "cuda"}
        With "cuda", each task computes on the GPU that Spark assigned to it. A model still runs on the CPU.
    model : Layer or torch.nn.Module, optional
        A model whose output is the criterion's input. A copy runs in evaluation mode, in the same pass as the loss, so
        its output never leaves the worker.
    metrics : dict of Metric, or list of Metric, optional
        They see what the criterion sees: its mask and label base, the row weights, and the labels that it decodes. The
        metrics of a list are named after their classes, as in "top1_accuracy".
    batch_size : int, optional
        Needed and read only for a criterion that compares the rows of a batch, as `InfoNCECriterion` does. The rows
        are then shuffled into the batches of the first epoch of `fit` with seed 0, without those of weight 0.
    index_base, padding_value : optional
        Only without a criterion, as in `Metric.totals`.

    Returns
    -------
    Evaluation

    Examples
    --------
    >>> from sparkdl_criteria.spark import evaluate
    >>> rows = [(1.0, 1.0, "north"), (3.0, 1.0, "north"), (5.0, 1.0, "south"), (2.0, 0.0, "south")]
    >>> df = spark.createDataFrame(rows, ["prediction", "label", "region"])
    >>> result = evaluate(df, sdc.MSECriterion(), by="region")
    >>> result.loss
    6.0
    >>> result.groups
    {'south': Evaluation(loss=10.0, rows=2), 'north': Evaluation(loss=2.0, rows=2)}
    >>> evaluate(df, sdc.MSECriterion(), metrics={"mae": sdc.MAE()})
    Evaluation(loss=6.0, rows=4, metrics={'mae': 2.0})
    """
    scan, metrics = Scan.of("evaluate", df), named("evaluate", metrics)
    if not metrics:
        checked_criterion("evaluate", criterion)
    criterion = criterion_or_shapes("evaluate", criterion, index_base, padding_value)
    return evaluated(scan, criterion, input_col, target_col, weight_col, by, metrics, batch_size, device, model)


def evaluated(
    scan: Scan,
    criterion: Criterion,
    input_col: str | Sequence[str] | None,
    target_col: str | Sequence[str] | None,
    weight_col: str | None,
    by: str | None,
    metrics: dict[str, Metric],
    batch_size: int | None,
    device: str = "cpu",
    model: Layer | None = None,
    worst: WorstRows | None = None,
) -> Evaluation:
    """`evaluate`, which in the same pass may fill `worst`. That needs a criterion that gives a row alone a loss."""
    df = scan.df
    criterion._require_additive("evaluate")
    batch_size = _checked_batch_size(criterion, batch_size)
    task_gpu = gpus.chooser("evaluate", df.sparkSession, criterion, device)
    scorer, selected = Scorer.of("evaluate", df, criterion, model, input_col, target_col, weight_col, lazy=False)
    roles, width = scorer.roles, len(selected)
    key = [] if by is None else [columns.key("evaluate", df, "by", by)]
    shown = [] if worst is None else [sql.col(columns.quoted(name)) for name in worst.shown]

    def new_checks(criterion: Criterion) -> list[data_checks.Check]:
        scores = roles.input if scorer.model is None else None
        return [data_checks.TrueZeros(criterion), data_checks.of_scores(criterion, scores)]

    def add_up(batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
        """Yields the state of each check, the partition's worst rows, and then its totals."""
        criterion, chunks, gpu = scorer.criterion.value, Chunks(), task_gpu()
        tally, checks, highest = Tally(by, metrics), new_checks(criterion), copy.copy(worst)
        for batch, origins in training_batches.of_task(batches) if batch_size else _with_origins(batches):
            samples = arrow.to_samples("evaluate", roles, batch.columns[:width], origins, scorer.bind, criterion)
            start = 0
            for chunk in [samples] if scorer.model is None or batch_size else chunks.of(samples):
                keys = None if by is None else batch.column(width).slice(start, len(chunk.origins))
                tally.score(scorer, chunk, keys, chunks, gpu)
                start += len(chunk.origins)
            for check in [] if samples.is_blank else checks:
                check.add(samples)
            if highest:
                highest.score(scorer, batch.columns[:width], batch.columns[-len(highest.shown) :], origins)
        for check in checks:
            yield check.maxima.tobytes()
        yield highest.encode() if highest else b""
        yield tally.encode()

    joined, checks, relay = Tally(by, metrics), new_checks(criterion), Relay()
    if batch_size:
        with by_bytes(df.sparkSession, (df, selected)), cancelling.cancellable(df.sparkSession):
            rows = training_batches.shuffled(df, selected, key, weight_col is not None, batch_size)
            results = iter(_collect(rows, iter, add_up, relay))
    else:
        results = iter(_collect_scan(scan, selected, key + shown, add_up, relay))
    for *maxima, highest, tally in zip(*[results] * (len(checks) + 2), strict=True):
        joined.add_encoded(tally)
        if worst:
            worst.add_encoded(highest)
        for check, data in zip(checks, maxima, strict=True):
            check.merge(np.frombuffer(data))
    result = joined.result(has_loss := not isinstance(criterion, NoLoss))
    for warning in filter(None, (check.warning() for check in checks)):
        relay.warn(warning)
    if has_loss and result.rows and result.totals._counts_nothing():
        relay.warn(f"evaluate: no target counts, so the loss of 0 says nothing; {NOTHING_COUNTS}")
    return result


def _checked_batch_size(criterion: Criterion, batch_size: int | None) -> int | None:
    """None unless the criterion needs batches."""
    if batch_size is not None:
        batch_size = whole_number("evaluate", "batch_size", batch_size)
    elif criterion._needs_batches():
        raise ValueError(
            f"evaluate: this {criterion._name} compares the rows of a batch, so it has no loss without one; "
            f"{Remedy.BATCH_SIZE.text()}, as for training"
        )
    return batch_size if criterion._needs_batches() else None


def _with_origins(batches: Iterator[pa.RecordBatch]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    rows = 0
    for batch in batches:
        yield batch, arrow.origins(tasks.context().partitionId(), rows, len(batch))
        rows += len(batch)


def _collect_scan(
    scan: Scan, selected: list[columns.Numeric], others: list[Column], task: tasks.Task, relay: Relay
) -> list[bytes]:
    """If a worker cannot read a file, all results are dropped and Spark reads every file."""
    df, names = scan.df, [*(source.name for source in selected), *[None] * len(others)]
    if not scan.is_local:  # Under other settings than Spark's, a URI may lead to another file.
        scan = scan.checked("evaluate", names)
    if runs := scan.select_in_runs(names):
        # After an error the rows are read again in their own partitions, so that the message names the right one.
        with contextlib.suppress(ValueError, OSError), cancelling.cancellable(df.sparkSession):
            return _collect(*runs, task, relay)
    rows, complete = scan.select([*(source.column for source in selected), *others], names)
    sent = [source for source in selected if not scan.reads(source.name)]
    try:
        with by_bytes(df.sparkSession, (df, sent)), cancelling.cancellable(df.sparkSession):
            return _collect(rows, complete, task, relay)
    except OSError as error:
        if len(sent) == len(selected) or not str(error).startswith(row_groups.UNREADABLE):
            raise
    return _collect_scan(Scan.through_spark(df), selected, others, task, relay)


def _collect(rows: DataFrame, complete: Complete, task: tasks.Task, relay: Relay) -> list[bytes]:
    try:
        return tasks.collect("evaluate", rows, lambda batches: task(complete(batches)), relay=relay)
    except tasks.SPARK_ERRORS as error:
        if "spark.driver.maxResultSize" not in str(error):
            raise
        raise MemoryError(
            "evaluate: the counts of all partitions together are more than spark.driver.maxResultSize, since each "
            "sends its groups and up to 2 MB for a curve such as AUC; coalesce the DataFrame, or raise that setting"
        ) from None
