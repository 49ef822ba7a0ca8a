"""What the commands share: their Spark session, their result folder, and reading their flags."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import typer
from pyspark.sql import SparkSession

from sparkdl_criteria.apps import session, settings_file, warming
from sparkdl_criteria.apps.report import charts
from sparkdl_criteria.apps.results import ResultFolder


@contextlib.contextmanager
def spark_session(
    context: typer.Context, large_model: bool = False, warm_up: Callable[[], None] | None = None
) -> Iterator[SparkSession]:
    """With a `large_model`, a local run has only a task for each worker, and these share the cores.

    `warm_up` compiles the job's kernels while Spark starts and reads the data.
    """
    name, given = (context.command.name or "").replace("-", "_"), context.params
    pairs = settings_file.pairs(context, "conf")
    needed = given.get("min_workers") or given.get("workers", 1)
    local_tasks = given.get("workers", 1) if large_model else None
    modules = charts.MODULES if "epochs" in given else ()  # Each job that trains draws its losses.
    with (
        warming.in_background(warm_up) if warm_up else contextlib.nullcontext(),
        session.started(name, context.obj, given["master"], pairs, needed, local_tasks, modules) as spark,
    ):
        yield spark


def check_workers(workers: int, min_workers: int | None, virtual_workers: int | None) -> None:
    """`fit` would refuse these too, but only once the data has been read."""
    if min_workers and min_workers > workers:
        raise typer.BadParameter(f"--min-workers is {min_workers}, expected at most --workers, which is {workers}")
    if virtual_workers and virtual_workers < workers:
        raise typer.BadParameter(
            f"--virtual-workers is {virtual_workers}, expected at least --workers, which is {workers}"
        )


def check_learning_rate(learning_rate: float | None) -> None:
    """Refuse a rate that cannot train. None stands for the job's default."""
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise typer.BadParameter(f"--learning-rate is {learning_rate}, expected a number above 0")


def values_of(context: typer.Context, names: Sequence[str]) -> dict[str, Any]:
    return {name: context.params[name] for name in names}


def listed_names(listed: str | None) -> list[str] | None:
    return None if listed is None else [name.strip() for name in listed.split(",")]


def result_folder(
    owner: str, out: str, files: Sequence[str], overwrite: bool, train: str | None, valid: str | None
) -> ResultFolder:
    if "" in (train, valid):
        raise ValueError(f"{owner}: {'--train' if train == '' else '--valid'} is empty, expected a path")
    if valid is not None and train is None:
        raise ValueError(f"{owner}: --valid is given without --train; pass both, or --train alone")
    return ResultFolder(owner, out, files, overwrite)
