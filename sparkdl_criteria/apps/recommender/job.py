"""The job that trains a recommender."""

import time
from pathlib import Path
from typing import Any, NamedTuple, cast

from pyspark.sql import DataFrame, SparkSession

from sparkdl_criteria.apps.data import event_files
from sparkdl_criteria.apps.recommender import events, scores, training
from sparkdl_criteria.apps.recommender.catalog import OWNER, Survey, survey
from sparkdl_criteria.apps.recommender.model import Recommender
from sparkdl_criteria.apps.recommender.network import Network
from sparkdl_criteria.apps.results import ResultFolder
from sparkdl_criteria.spark.cluster.sessions import cached, uncache
from sparkdl_criteria.spark.cluster.slots import check_slots

#: The driver gets 12 bytes for each, which stays below the default of spark.driver.maxResultSize.
MAX_EVENTS = 50_000_000
_SHOWN_ITEMS = 20


class Settings(NamedTuple):
    """The command's flags, apart from those of the files and of the `Recipe`."""

    top_k: int = 10
    train_on_all: bool = False
    workers: int = 1
    min_workers: int | None = None
    virtual_workers: int | None = None
    start_timeout: float | None = None
    checkpoint_dir: str | None = None
    tensorboard_dir: str | None = None


class Files(NamedTuple):
    """The events to read. Without `train`, the job makes some up."""

    train: str | None
    valid: str | None
    layout: event_files.Layout


def run(spark: SparkSession, files: Files, folder: ResultFolder, recipe: training.Recipe, settings: Settings) -> None:
    """Read, train, score and write."""
    check_slots(spark, settings.workers, settings.min_workers)
    recommender, figures = train(*_read(spark, files), recipe, settings)
    figures["settings"] = {"train": files.train, "valid": files.valid} | figures["settings"]
    folder.write(recommender._save, figures)
    print(_summary(figures, folder.path), flush=True)


def train(
    given: DataFrame, valid: DataFrame | None, recipe: training.Recipe, settings: Settings
) -> tuple[Recommender, dict[str, Any]]:
    """The recommender for a result of `event_files.read`, and the contents of its metrics.json."""
    rows = cached(events.split(given, valid, hold_out=not settings.train_on_all))
    try:
        if (count := rows.count()) > MAX_EVENTS:
            raise ValueError(
                f"{OWNER}: there are {count:,} different pairs of a user and an item, expected at most "
                f"{MAX_EVENTS:,}; train on the latest events, or on some of the users"
            )
        found = survey(rows)
        recipe = training.completed(recipe, found.catalog, "time" in given.columns)
        _check_held_out(found, valid is not None, settings.train_on_all)
        print(_introduction(found, "rating" in rows.columns), flush=True)
        return _trained(rows, found, recipe, settings)
    finally:
        uncache(rows)


def _trained(
    rows: DataFrame, found: Survey, recipe: training.Recipe, settings: Settings
) -> tuple[Recommender, dict[str, Any]]:
    catalog, started = found.catalog, time.perf_counter()
    trained = training.train(
        rows,
        catalog,
        recipe,
        validates=found.known_held_out > 0,
        num_workers=settings.workers,
        min_workers=settings.min_workers,
        virtual_workers=settings.virtual_workers,
        start_timeout=settings.start_timeout,
        checkpoint_dir=settings.checkpoint_dir,
        tensorboard_dir=settings.tensorboard_dir,
    )
    seconds, network = time.perf_counter() - started, cast(Network, trained.model).for_ranking()
    recommender, last = Recommender(network, catalog), trained.history[-1]
    popular = recommender._most_popular[:_SHOWN_ITEMS]
    # A checkpoint's URI may hold a password.
    shown = {name: value for name, value in settings._asdict().items() if not name.endswith("_dir")}
    figures = {
        **(scores.score(rows.where("held_out"), recommender, found, settings.top_k) if found.held_out else {}),
        "train_events": len(catalog.seen.items),
        "valid_events": found.held_out,
        "valid_unknown_events": found.held_out - found.known_held_out,
        "repeated_events": found.repeats,
        "users": len(catalog.users),
        "items": len(catalog.items),
        "events_per_second": last["targets_per_second"] * last["rows"] / last["targets"],  # Targets are weighted.
        "fit_seconds": seconds,
        "popular_items": [{"item": catalog.items[k].as_py(), "count": int(catalog.counts[k])} for k in popular],
        "settings": recipe._asdict() | {"model": recipe.model.value, "implicit": catalog.scale is None} | shown,
        "history": trained.history,
    }
    # The users have had their held-out items too, so these are not recommended from now on.
    return Recommender(network, catalog._replace(seen=found.all_seen)), figures


def _read(spark: SparkSession, files: Files) -> tuple[DataFrame, DataFrame | None]:
    if files.train is None:
        print("No --train given: making up the events of users who each prefer one genre", flush=True)
        return events.example(spark), None
    given = event_files.read(spark, OWNER, files.train, files.layout)
    if files.valid is None:
        return given, None
    chosen = {role: name for role, name in files.layout.chosen.items() if role in given.columns}
    valid = event_files.read(spark, OWNER, files.valid, files.layout._replace(chosen=chosen))
    if "rating" in given.columns and "rating" not in valid.columns:
        raise ValueError(
            f"{OWNER}: {files.train} has ratings and {files.valid} has none; add them, or pass --implicit to learn "
            "from the events alone"
        )
    return given, valid


def _check_held_out(found: Survey, has_valid: bool, train_on_all: bool) -> None:
    """Reject data on which the scores would be meaningless."""
    if has_valid and not found.held_out:
        raise ValueError(
            f"{OWNER}: every pair of a user and an item in --valid is in --train too; pass other events, or leave "
            "--valid out to hold out each user's last event"
        )
    if has_valid and not found.known_held_out:
        user, item = found.catalog.users[0].as_py(), found.catalog.items[0].as_py()
        raise ValueError(
            f"{OWNER}: no event of --valid has both a user and an item of training, such as {user!r:.60} and "
            f"{item!r:.60}; pass a --valid whose ids are spelt alike"
        )
    if not (found.held_out or train_on_all):
        raise ValueError(
            f"{OWNER}: no user has two items, so none can be held out; check --user-col, or pass --train-on-all"
        )


def _introduction(found: Survey, has_ratings: bool) -> str:
    catalog, lines = found.catalog, []
    if found.repeats:
        lines.append(f"Skipping {found.repeats:,} rows that repeat the user and the item of another")
    if has_ratings and catalog.scale is None:
        lines.append("All ratings are equal, so the job learns from the events alone")
    lines.append(
        f"Training on {len(catalog.seen.items):,} {'ratings' if catalog.scale else 'events'} of "
        f"{len(catalog.users):,} users and {len(catalog.items):,} items"
    )
    return "\n".join(lines)


def _summary(metrics: dict[str, Any], folder: Path) -> str:
    lines = []
    if "rmse" in metrics:
        lines.append(f"RMSE       {metrics['rmse']:#.4g} (each item's mean rating: {metrics['baseline_rmse']:#.4g})")
    if "ndcg" in metrics:
        lines += [
            f"Hit ratio  {metrics['hit_ratio']:.2%} in the top {metrics['settings']['top_k']} "
            f"(the most popular items: {metrics['baseline_hit_ratio']:.2%})",
            f"NDCG       {metrics['ndcg']:.4f} (the most popular items: {metrics['baseline_ndcg']:.4f})",
            f"Held out   {metrics['valid_events']:,} events, of which {metrics['valid_unknown_events']:,} have a user "
            "or an item that training lacks",
        ]
    lines += [f"Speed      {metrics['events_per_second']:,.0f} events a second", f"Result     {folder}"]
    if "rmse" in metrics and metrics["ndcg"] < metrics["baseline_ndcg"]:
        lines.append("This model predicts how a user would rate an item. For what a user takes next, pass --implicit")
    return "\n".join(lines)
