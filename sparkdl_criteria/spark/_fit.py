"""Data-parallel training: one Spark stage for as long as the workers stay the same."""

import contextlib
import copy
import dataclasses
import math
import os
import warnings
from collections.abc import Sequence
from typing import IO

from pyspark.sql import DataFrame, SparkSession

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.trainable import parameters_of
from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.criteria.engine.base import Criterion, checked_criterion
from sparkdl_criteria.io import fingerprint
from sparkdl_criteria.layers.base import Layer, checked_layer, untrained_attributes
from sparkdl_criteria.metrics.base import Metrics, named
from sparkdl_criteria.spark import sharding, sparse_training
from sparkdl_criteria.spark.attempts import Attempts, Sizes
from sparkdl_criteria.spark.cluster.sessions import is_connect
from sparkdl_criteria.spark.cluster.shipping import ship
from sparkdl_criteria.spark.cluster.slots import check_slots
from sparkdl_criteria.spark.data import columns, selection
from sparkdl_criteria.spark.data.batch_size import by_bytes
from sparkdl_criteria.spark.progress import Display
from sparkdl_criteria.spark.tensorboard import TensorBoardWriter
from sparkdl_criteria.spark.transport.addresses import Network
from sparkdl_criteria.spark.transport.peers import Timeouts
from sparkdl_criteria.spark.worker import Job
from sparkdl_criteria.training import checkpoints, diagnosis
from sparkdl_criteria.training.folder import checked_location
from sparkdl_criteria.training.loop import Outcome
from sparkdl_criteria.training.optimizers import Adam, Optimizer
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.stopping import History, Stopping
from sparkdl_criteria.training.store import SHARDS


@dataclasses.dataclass(frozen=True)
class Run:
    """The result of `fit`.

    Parameters
    ----------
    model : Layer
        A trained copy of the model, in evaluation mode. For a PyTorch module it is a `TorchModule`.
    history : list of dict
        For each epoch: epoch, step, loss, rows, targets, seconds, targets_per_second, its last learning_rate, the
        number of workers that ended it, and with validation data validation_loss and validation_NAME for each metric.
    resumed_steps : int
        The number of steps that came from a checkpoint.
    criterion : Criterion
        The criterion, or a trained copy if it has weights.

    Examples
    --------
    >>> df = spark.range(8).selectExpr("array(id / 8) as features", "id / 4 as label")
    >>> run = sdc.spark.fit(df, sdc.Linear(1, 1), sdc.MSECriterion(), batch_size=4, epochs=2, progress=False)
    >>> [(record["epoch"], record["step"], record["rows"]) for record in run.history]
    [(1, 2, 8), (2, 4, 8)]
    """

    model: Layer
    history: History
    resumed_steps: int
    criterion: Criterion
    _stopping: Stopping = dataclasses.field(default_factory=Stopping, init=False, repr=False, compare=False)

    @property
    def best_epoch(self) -> int | None:
        """The epoch that was best by `monitor`, counted from 1. With `keep_best` the weights are from there."""
        return self._stopping.best_epoch(self.history)


def fit(
    df: DataFrame,
    model: Layer,
    criterion: Criterion,
    input_col: str | Sequence[str] = "features",
    target_col: str | Sequence[str] | None = "label",
    optimizer: Optimizer | None = None,
    batch_size: int = 128,
    epochs: int = 4,
    num_workers: int = 1,
    seed: int = 0,
    validation: DataFrame | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    *,
    weight_col: str | None = None,
    max_grad_norm: float | None = None,
    patience: int | None = None,
    min_delta: float = 0.0,
    keep_best: bool | None = None,
    progress: bool = True,
    tensorboard_dir: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 300.0,
    heartbeat_timeout: float = 60.0,
    step_timeout: float = 1800.0,
    min_workers: int | None = None,
    virtual_workers: int | None = None,
    start_timeout: float | None = None,
    metrics: Metrics = None,
    monitor: str | None = None,
) -> Run:
    """Train a copy of a model on a DataFrame, data-parallel, in one Spark stage.

    The batches and dropout masks follow from the rows and `seed`, and not from the rows' order, the partitions or
    `num_workers`, except that dropout inside a PyTorch module follows the number of workers too, or that of
    `virtual_workers`. A training or validation loss that is not finite, or in which no target counts, stops the run.

    Parameters
    ----------
    df : DataFrame
        The training data, one sample in each row.
    model : Layer or torch.nn.Module
        The model with its initial weights. It is not changed.
    criterion : Criterion
        The loss. If it has weights, as `LinearCrossEntropyCriterion` does, a copy of it is trained too.
    input_col, target_col : str or list of str
        Columns of numbers, arrays or vectors. A list of names gives a table, or one array if they are single numbers
        and their layer takes no table. `target_col` is None for a loss without a target.
    optimizer : Optimizer, optional
        By default `Adam()`. Only its settings are used, not its state.
    batch_size : int
        The rows of one step, on all workers together.
    epochs : int
        The number of passes over `df`.
    num_workers : int
        The number of tasks that train together, each in a task slot. Dynamic allocation adds executors for them.
    seed : int
        Decides the order of the rows and the dropout masks, but not the initial weights.
    validation : DataFrame, optional
        Rows with the same columns, which are scored after each epoch.
    checkpoint_dir : str or path-like, optional
        A path or a URI that gets a checkpoint after each epoch and every `checkpoint_seconds`. The same call, also
        with more epochs, continues from the newest. So does the automatic retry after a worker has failed.
    weight_col : str, optional
        A column of sample weights. A row of weight 2 counts as that row twice, and one of weight 0 is left out.
    max_grad_norm : float, optional
        Clips the L2 norm of each step's whole gradient.
    patience : int, optional
        Ends the run after this many epochs in a row that did not improve `monitor` by more than `min_delta`.
    min_delta : float
        See `patience`.
    keep_best : bool, optional
        Whether to return the weights of the epoch that was best by `monitor`. By default, if there is `patience`.
    progress : bool
        Whether to show the progress on standard error.
    tensorboard_dir : str or path-like, optional
        A folder on the driver for TensorBoard logs.
    checkpoint_seconds : float
        The time between two checkpoints within an epoch.
    heartbeat_timeout : float
        A worker has failed if it has died, or has had no heartbeat for this many seconds.
    step_timeout : float
        A worker has also failed if it has kept the others waiting for this many seconds.
    min_workers : int, optional
        Lets the run start, and go on after a loss, with as few workers as this. It takes more after an epoch when they
        come, up to `num_workers`. By default it needs them all.
    virtual_workers : int, optional
        Cuts each batch into this many parts, each computed alone, so that any `num_workers` up to it gives the same
        bits on one kind of processor.
    start_timeout : float, optional
        The seconds to wait for the workers' task slots. By default 600, or `step_timeout` if that is less, but at
        least 60; a single worker has no limit. Time spent behind another `fit` of this process does not count.
    metrics : dict of Metric, or list of Metric, optional
        Counted on `validation` in the pass of its loss. Each record of the history gets validation_NAME, as JSON would
        hold it. The metrics of a list are named after their classes, as in "top1_accuracy".
    monitor : str, optional
        The name of the metric that `patience`, `keep_best` and `best_epoch` go by. By default the validation loss.

    Returns
    -------
    Run
        The trained model and criterion, and a record of each epoch.

    Examples
    --------
    >>> df = spark.range(-8, 9).selectExpr("id / 8 as features", "2 * id / 8 + 1 as label")
    >>> model, criterion = sdc.Linear(1, 1), sdc.MSECriterion()
    >>> run = sdc.spark.fit(df, model, criterion, optimizer=sdc.SGD(0.5), epochs=30, progress=False)
    >>> run.model.weight.round(2).tolist(), run.model.bias.round(2).tolist()
    ([[2.0]], [1.0])
    """
    columns.checked_frame("fit", "df", df)
    checked_criterion("fit", criterion)._require_additive("fit")
    _check_trainable(model := checked_layer("fit", "model", model), criterion)
    if not isinstance(optimizer := Adam() if optimizer is None else optimizer, Optimizer):
        shown = " ".join(repr(optimizer).split())
        raise TypeError(
            f"fit: optimizer is {shown:.60}, expected an instance such as Adam() or SGD(0.1), from sparkdl_criteria"
        )
    metrics = named("fit", metrics)
    trains_criterion = criterion._parameters() or criterion._all_buffers()
    plan = Plan(
        # In one copy, since the two may share a layer.
        *(copy.deepcopy((model, criterion)) if trains_criterion else (copy.deepcopy(model), criterion)),
        optimizer._fresh(),
        checks.whole_number("fit", "batch_size", batch_size),
        checks.whole_number("fit", "epochs", epochs),
        checks.whole_number("fit", "seed", seed, -(2**63), 2**64),
        math.inf if max_grad_norm is None else checks.real_number("fit", "max_grad_norm", max_grad_norm, "(0, inf]"),
        stopping=Stopping.checked(patience, min_delta, keep_best, validation is not None, metrics, monitor),
        metrics=metrics,
    )
    for parameter in plan.parameters():
        parameter._zero_grad()
    workers = checks.whole_number("fit", "num_workers", num_workers, 1, SHARDS)
    fewest = workers if min_workers is None else checks.whole_number("fit", "min_workers", min_workers, 1, SHARDS)
    if fewest > workers:
        raise ValueError(f"fit: min_workers is {fewest}, expected at most num_workers, which is {workers}")
    if virtual_workers is not None:
        plan = plan._replace(virtual_workers=checks.whole_number("fit", "virtual_workers", virtual_workers, 1, SHARDS))
        if virtual_workers < workers:
            raise ValueError(
                f"fit: virtual_workers is {virtual_workers}, expected at least num_workers, which is {workers}; "
                "make it the most workers that you will ever use for this run"
            )
    if start_timeout is not None:
        start_timeout = checks.real_number("fit", "start_timeout", start_timeout, "[1, inf]")
    timeouts = Timeouts(
        checks.real_number("fit", "heartbeat_timeout", heartbeat_timeout, "[1, inf]"),
        checks.real_number("fit", "step_timeout", step_timeout, "[1, inf]"),
    )
    seconds = checks.real_number("fit", "checkpoint_seconds", checkpoint_seconds, "[0, inf]")
    spark, progress = df.sparkSession, checks.flag("fit", "progress", progress)

    location = None if checkpoint_dir is None else checked_location(checkpoint_dir)
    names = input_col, target_col, weight_col
    chosen = selection.select("fit", df, plan.model, *names)
    model._check_input(chosen.input_specs)
    optional = sparse_training.optional_columns(plan.model, chosen)
    if dense := _dense_columns(df, chosen, optional, location):
        chosen = selection.select("fit", df, plan.model, *names, dense)
    (roles, selected), changed = chosen, sparse_training.use_sparse_gradients(plan, chosen)
    # Rows of weight 0 must not take up places in the batches.
    rows, sources = sharding.with_hashes(df, selected, "training", 0, weight_col is not None), [(df, selected)]
    if validation is not None:
        columns.checked_frame("fit", "validation", validation)
        selected = selection.select_like("fit, in validation", validation, plan.model, roles, *names).sources
        skips_absent = weight_col is not None and criterion._needs_batches()
        held_out = sharding.with_hashes(validation, selected, "validation", SHARDS, skips_absent)
        rows = rows.unionByName(held_out, allowMissingColumns=True)
        sources.append((validation, selected))
    if location is not None:
        plan = plan._replace(checkpointing=_checkpointing(spark, plan, location, seconds, len(optional) - len(dense)))
    sizes = Sizes(workers, fewest, check_slots(spark, workers, fewest), start_timeout)

    job = Job(ship(df, plan, lazy=False), roles, validation is not None, Network.of(spark), timeouts)
    display = Display(progress, None if tensorboard_dir is None else TensorBoardWriter(tensorboard_dir))
    attempts = Attempts(rows, job, plan, sizes, seconds, display)
    with contextlib.closing(display), contextlib.closing(attempts), by_bytes(spark, *sources):
        if not (result := attempts.run()):
            if weight_col is not None and not df.isEmpty():
                raise ValueError(f"fit: nothing is left to train on, since {diagnosis.all_weights_zero(weight_col)}")
            raise ValueError("fit: the DataFrame has no rows; check the filters that made it")
        sparse_training.use_dense_gradients(changed)
        run = _finished(plan, *result)
        if display.tensorboard:
            display.tensorboard.add_epochs(run.history)
        if len(run.history) < plan.epochs:
            best = "lowest validation loss" if monitor in (None, "loss") else f"best validation {monitor}"
            display.say(f"Stopped after epoch {len(run.history)}; epoch {run.best_epoch} had the {best}")
    return run


def _check_trainable(model: Layer, criterion: Criterion) -> None:
    parameters, missed = parameters_of("fit", [model, criterion]), untrained_attributes(model)
    if not parameters:
        remedy = missed[0] if missed else "add a layer such as Linear"
        raise ValueError(f"fit: this {model._name} has no weights to train; {remedy}")
    if all(parameter.frozen for parameter in parameters):
        raise ValueError(f"fit: all weights of this {model._name} are frozen; unfreeze some, or add a layer to train")
    for problem in missed:
        warn(f"fit: {problem}")


def _dense_columns(df: DataFrame, chosen: selection.Selection, optional: list[int], location: str | None) -> list[int]:
    """Those of the `optional` columns that hold no sparse vector, or all if the run was begun with them dense."""
    if optional and location is not None and not is_connect(df.sparkSession):
        stored = checkpoints.stored_fingerprint(location)
        if stored and sparse_training.FINGERPRINT_ENTRY not in stored:
            return optional
    return [k for k in optional if not sparse_training.has_sparse_row(df, chosen, k)]


def _checkpointing(
    spark: SparkSession, plan: Plan, location: str, seconds: float, sparse_columns: int
) -> checkpoints.Checkpointing:
    """An unusable folder is refused before any Spark job. A client of Spark Connect leaves that to the workers."""
    arguments = ("model", "criterion", "optimizer", "batch_size", "seed", "max_grad_norm")
    described = fingerprint.describe(**{name: getattr(plan, name) for name in arguments})
    described |= fingerprint.describe(keep_best=True) if plan.stopping.keep_best else {}
    if (monitor := plan.stopping.monitor) in plan.metrics:  # The stored history and best weights go by it.
        described |= fingerprint.describe(monitor=monitor, metric=plan.metrics[monitor])
    if sparse_columns:
        described[sparse_training.FINGERPRINT_ENTRY] = str(sparse_columns)
    settings = checkpoints.Checkpointing(location, seconds, described, prepared=not is_connect(spark))
    if settings.prepared:
        checkpoints.prepare(settings, plan.epochs)
    return settings


def _finished(plan: Plan, outcome: Outcome, weights: IO[bytes]) -> Run:
    """Read what the first worker has sent into the model and the criterion of `plan`."""
    for array in plan.state():
        if weights.readinto(array.value.data) != array.value.nbytes:  # type: ignore[attr-defined]
            raise RuntimeError("fit: a worker sent weights that do not fit the model; give all executors one version")
    for parameter in plan.parameters():
        parameter._mark_changed()
    for file in outcome.damaged:
        warnings.warn(f"fit: {file} was damaged, so the run went on from step {outcome.resumed_steps}", stacklevel=3)
    run = Run(plan.model.evaluate(), outcome.history, outcome.resumed_steps, plan.criterion)
    object.__setattr__(run, "_stopping", plan.stopping)
    return run
