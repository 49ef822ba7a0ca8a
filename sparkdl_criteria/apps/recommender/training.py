"""How a recommender is trained unless the flags say otherwise."""

import enum
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, types
from pyspark.sql import functions as sql

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.recommender import ids
from sparkdl_criteria.apps.recommender.catalog import OWNER, Catalog
from sparkdl_criteria.apps.recommender.negatives import by_popularity
from sparkdl_criteria.apps.recommender.network import Network, new_network
from sparkdl_criteria.spark import Run, fit
from sparkdl_criteria.spark.cluster.shipping import ship
from sparkdl_criteria.spark.data.append import with_columns

# Every worker holds the weights and Adam's two moments. This many are 2 GiB of each.
_MAX_WEIGHTS = 1 << 29
# A step holds some arrays with so many numbers, for the scores or the hidden layer of all candidates.
_MAX_STEP_NUMBERS = 1 << 28
_STEPS_PER_EPOCH, _MIN_BATCH, _MAX_BATCH = 40, 16, 8192
# An event with n later ones of its user has the weight (1 + n / _RECENT_EVENTS) ** -recency.
_RECENT_EVENTS = 10


class Model(str, enum.Enum):
    """Matrix factorisation, or neural collaborative filtering."""

    MF = "mf"
    NCF = "ncf"


class Recipe(NamedTuple):
    """The flags that decide the weights. `completed` replaces each None by its default."""

    model: Model = Model.MF
    width: int = 64
    negatives: int | None = None
    recency: float | None = None
    regularization: float | None = None
    learning_rate: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    seed: int = 0


# Chosen on MovieLens, on the validation split of benchmarks/recommender.py.
_FOR_RATINGS = {"negatives": 0, "recency": 0.0, "regularization": 0.2, "learning_rate": 0.01, "epochs": 15}
_FOR_EVENTS = {"negatives": 16, "recency": 0.5, "regularization": 0.1, "learning_rate": 0.02, "epochs": 8}


def completed(recipe: Recipe, catalog: Catalog, has_times: bool) -> Recipe:
    """With the defaults for these events."""
    if catalog.scale and recipe.negatives:
        raise ValueError(
            f"{OWNER}: --negatives is {recipe.negatives}, but the events have ratings, which need none; leave it out, "
            "or pass --implicit to learn from the events alone"
        )
    if recipe.recency and not has_times:
        raise ValueError(
            f"{OWNER}: --recency is {recipe.recency:g}, but the events have no times; name their column with "
            "--time-col, or leave --recency out"
        )
    recipe = recipe if has_times else recipe._replace(recency=0.0)
    batch_size = min(max(len(catalog.seen.items) // _STEPS_PER_EPOCH, _MIN_BATCH), _MAX_BATCH)
    defaults: dict[str, Any] = {**(_FOR_RATINGS if catalog.scale else _FOR_EVENTS), "batch_size": batch_size}
    return recipe._replace(**{name: value for name, value in defaults.items() if getattr(recipe, name) is None})


def train(events: DataFrame, catalog: Catalog, recipe: Recipe, validates: bool, **options: Any) -> Run:
    """Fit a completed recipe to a result of `events.split`. The `options` go to `fit`."""
    assert recipe.batch_size
    assert recipe.epochs
    assert recipe.learning_rate
    network, rows = _checked_network(catalog, recipe), _numbered(events, catalog, recipe.recency or 0)
    steps = recipe.epochs * math.ceil(len(catalog.seen.items) / recipe.batch_size)
    is_known = (rows.user != ids.UNKNOWN) & (rows.item != ids.UNKNOWN)
    return fit(
        rows.where(~rows.held_out),
        network,
        sdc.MSECriterion() if catalog.scale else sdc.CrossEntropyCriterion(),
        input_col=["user", "item"],
        weight_col="weight" if recipe.recency else None,
        optimizer=sdc.Adam(recipe.learning_rate, learning_rate_schedule=sdc.Cosine(steps)),
        batch_size=recipe.batch_size,
        epochs=recipe.epochs,
        seed=recipe.seed,
        validation=rows.where(rows.held_out & is_known) if validates else None,
        **options,
    )


def _checked_network(catalog: Catalog, recipe: Recipe) -> Network:
    n_users, n_items, negatives = len(catalog.users), len(catalog.items), recipe.negatives or 0
    hidden = recipe.width if recipe.model == Model.NCF else 0
    if n_items < 2:
        raise ValueError(
            f"{OWNER}: every event to train on has the item {catalog.items[0].as_py()!r:.60}, expected two or more "
            "items; choose their column with --item-col"
        )
    if (weights := (n_users + n_items) * (recipe.width + hidden + 1)) > _MAX_WEIGHTS:
        raise ValueError(
            f"{OWNER}: {n_users:,} users and {n_items:,} items need {weights:,} weights at a --width of "
            f"{recipe.width}, expected at most {_MAX_WEIGHTS:,}; lower it, or drop the rarest users and items"
        )
    batch_size = min(recipe.batch_size or 1, len(catalog.seen.items))
    if batch_size > (most := _MAX_STEP_NUMBERS // ((1 + negatives) * (hidden + 4))):
        raise ValueError(
            f"{OWNER}: a step of {batch_size:,} events with {negatives:,} negatives each would take several GB at this "
            f"--width; pass a --batch-size of at most {most}"
        )
    drawn = by_popularity(negatives, catalog.counts)
    return new_network(n_users, n_items, recipe.width, hidden, drawn, recipe.regularization or 0, recipe.seed)


def _numbered(events: DataFrame, catalog: Catalog, recency: float) -> DataFrame:
    """The numbers of `user` and `item`, `held_out`, `weight` and `label`. Among candidates, the true item is first."""
    shipped, scale = ship(events, (catalog.users, catalog.items)), catalog.scale

    def compute(_: int, given: list[pa.Array]) -> Iterator[list[pa.Array]]:
        yield [pa.array(ids.numbers(*pair).astype(np.int32)) for pair in zip(shipped.value, given, strict=True)]

    label = ((events.rating - scale.mean) / scale.deviation).cast("float") if scale else sql.lit(1)
    weight = ((1 + events.later / _RECENT_EVENTS) ** -recency).cast("float") if recency else sql.lit(1)
    rows = events.withColumns({"label": label, "weight": weight}).selectExpr(
        "user as user_id", "item as item_id", "held_out", "weight", "label"
    )
    added = [types.StructField(name, types.IntegerType()) for name in ("user", "item")]
    return with_columns(OWNER, rows, [rows.user_id, rows.item_id], added, compute)
