"""Data-parallel training: one Spark stage for the whole run."""

import contextlib
import copy
import dataclasses
import io
import json
import math
import os
import warnings
from collections.abc import Sequence

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkdl_criteria.core import checks
from sparkdl_criteria.criteria.engine.base import Criterion, checked_criterion
from sparkdl_criteria.io import fingerprint
from sparkdl_criteria.layers.base import Layer, checked_layer
from sparkdl_criteria.spark import attempts
from sparkdl_criteria.spark.cluster.sessions import is_connect, steady_splits
from sparkdl_criteria.spark.cluster.slots import check_slots
from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.spark.data.batch_size import by_bytes
from sparkdl_criteria.spark.progress import Display
from sparkdl_criteria.spark.tensorboard import Board
from sparkdl_criteria.spark.transport.peers import Timeouts
from sparkdl_criteria.spark.worker import Job
from sparkdl_criteria.training import checkpoints, diagnosis
from sparkdl_criteria.training.batching import SHARD_BITS, SHARDS
from sparkdl_criteria.training.folder import checked_location
from sparkdl_criteria.training.loop import Outcome, Plan
from sparkdl_criteria.training.optimizers import Adam, Optimizer
from sparkdl_criteria.training.stopping import Stopping, best_epoch


@dataclasses.dataclass(frozen=True)
class Run:
    """What `fit` made."""

    #: A trained copy of the model, with dropout switched off.
    model: Layer
    #: For each epoch: epoch, step, loss, rows, targets, seconds, targets_per_second, its last learning_rate, and
    #: perhaps validation_loss.
    history: list[dict[str, float]]
    #: The steps that came from a checkpoint.
    resumed_steps: int
    #: The criterion, or a trained copy if it has weights.
    criterion: Criterion

    @property
    def best_epoch(self) -> int | None:
        """The epoch with the lowest validation loss, counted from 1. With `keep_best` the weights are from there."""
        return best_epoch(self.history)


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
) -> Run:
    """Train a copy of `model` on `df`, a sample to a row, with `optimizer` (by default `Adam()`).

    `batch_size` counts the rows of all workers together. The batches and dropout masks follow from the rows and
    `seed`, and not from their order, the partitions or `num_workers`. `validation` is scored after each epoch.
    `max_grad_norm` clips the norm of each step's whole gradient. A training or validation loss that is not finite, or
    in which no target counts, stops the run. The weights of a `LinearCrossEntropyCriterion` are trained too, and return
    in the result's `criterion`.

    The run ends early after `patience` epochs in a row that did not lower the validation loss by more than `min_delta`.
    `keep_best`, which is on if there is `patience`, returns the weights of the epoch with the lowest validation loss.
    `tensorboard_dir`, a folder on the driver, gets TensorBoard logs.

    `checkpoint_dir`, a path or a URI, gets a checkpoint after each epoch and every `checkpoint_seconds`. The same call,
    with more epochs too, continues from the newest. So does a retry, after a worker has died, has had no heartbeat for
    `heartbeat_timeout` seconds, or has kept the others waiting for `step_timeout`.
    """
    columns.checked_frame("fit", "df", df)
    checked_criterion("fit", criterion)._require_additive("fit")
    if not checked_layer("fit", "model", model)._parameters() and not criterion._parameters():
        raise ValueError(f"fit: this {model._name} has no weights to train; add a layer such as Linear")
    if not isinstance(optimizer := Adam() if optimizer is None else optimizer, Optimizer):
        raise TypeError(f"fit: optimizer is {optimizer!r}, expected an instance such as Adam() or SGD(0.1)")
    plan = Plan(
        # In one copy, since the two may share a layer.
        *(copy.deepcopy((model, criterion)) if criterion._parameters() else (copy.deepcopy(model), criterion)),
        optimizer._fresh(),
        checks.whole_number("fit", "batch_size", batch_size),
        checks.whole_number("fit", "epochs", epochs),
        checks.whole_number("fit", "seed", seed, -(2**63), 2**64),
        math.inf if max_grad_norm is None else checks.real_number("fit", "max_grad_norm", max_grad_norm, "(0, inf]"),
        stopping=Stopping.checked(patience, min_delta, keep_best, validation is not None),
    )
    for parameter in plan.parameters():
        parameter.zero_grad()
    workers = checks.whole_number("fit", "num_workers", num_workers, 1, SHARDS)
    timeouts = Timeouts(
        checks.real_number("fit", "heartbeat_timeout", heartbeat_timeout, "[1, inf]"),
        checks.real_number("fit", "step_timeout", step_timeout, "[1, inf]"),
    )
    seconds = checks.real_number("fit", "checkpoint_seconds", checkpoint_seconds, "[0, inf]")
    spark, shown = df.sparkSession, checks.flag("fit", "progress", progress)

    roles, selected = columns.select_roles("fit", df, input_col, target_col, weight_col)
    model._output_spec(columns.input_specs(roles, selected))  # Refuses a table that the model cannot take.
    rows, sources = _hashed(df, selected, "training", 0), [(df, selected)]
    if weight_col is not None:  # Absent rows must not take places in the batches.
        rows = rows.where(~sql.col(f"training{len(selected) - 1}").cast("double").eqNullSafe(0.0))
    if validation is not None:
        columns.checked_frame("fit", "validation", validation)
        _, selected = columns.select_roles("fit, in validation", validation, input_col, target_col, weight_col)
        rows = rows.unionByName(_hashed(validation, selected, "validation", SHARDS), allowMissingColumns=True)
        sources.append((validation, selected))
    if checkpoint_dir is not None:
        plan = plan._replace(checkpointing=_checkpointing(spark, plan, checked_location(checkpoint_dir), seconds))
    check_slots(spark, workers)

    shards = rows.repartition(workers, "shard")
    display = Display(shown, None if tensorboard_dir is None else Board(tensorboard_dir))
    with contextlib.closing(display), steady_splits(spark), by_bytes(spark, *sources):
        results = attempts.run(spark, shards, Job(plan, roles, validation is not None, workers, timeouts), display)
        if not results:
            if weight_col is not None and not df.isEmpty():
                raise ValueError(f"fit: nothing is left to train on, since {diagnosis.all_weights_zero(weight_col)}")
            raise ValueError("fit: the DataFrame has no rows; check the filters that made it")
        run = _finished(plan, results)
        if display.board:
            display.board.add_epochs(run.history)
        if len(run.history) < plan.epochs:
            display.say(
                f"Stopped after epoch {len(run.history)}; epoch {run.best_epoch} had the lowest validation loss"
            )
    return run


def _checkpointing(spark: SparkSession, plan: Plan, location: str, seconds: float) -> checkpoints.Checkpointing:
    """A folder that cannot serve is refused before any job. A client of Spark Connect leaves that to the workers."""
    decisive = ("model", "criterion", "optimizer", "batch_size", "seed", "max_grad_norm")
    described = fingerprint.describe(**{name: getattr(plan, name) for name in decisive})
    described |= fingerprint.describe(keep_best=True) if plan.stopping.keep_best else {}
    settings = checkpoints.Checkpointing(location, seconds, described, prepared=not is_connect(spark))
    if settings.prepared:
        checkpoints.prepare(settings, plan.epochs)
    return settings


def _finished(plan: Plan, results: list[bytes]) -> Run:
    outcome, weights = Outcome(*json.loads(results[0])), io.BytesIO(b"".join(results[1:]))
    for parameter in plan.parameters():
        weights.readinto(parameter.value.data)
        parameter.unseeded = False
    for file in outcome.damaged:
        warnings.warn(f"fit: {file} was damaged, so the run went on from step {outcome.resumed_steps}", stacklevel=3)
    return Run(plan.model.evaluate(), outcome.history, outcome.resumed_steps, plan.criterion)


def _hashed(df: DataFrame, selected: list[columns.Numeric], prefix: str, first_shard: int) -> DataFrame:
    """Rows with a shard and a hash that follow from their content alone, and their origin for error messages."""
    data = [own.column for own in selected]
    # Spark's hash runs the elements of neighbouring arrays together, so their lengths go in too.
    content = sql.xxhash64(*data, *(sql.size(own.column) for own in selected if own.depth))
    return df.select(
        (sql.shiftrightunsigned(content, 64 - SHARD_BITS) + first_shard).alias("shard"),
        sql.monotonically_increasing_id().alias("origin"),
        content.alias("hash"),
        *(column.alias(f"{prefix}{k}") for k, column in enumerate(data)),
    )
