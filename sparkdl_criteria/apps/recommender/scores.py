"""How well a recommender and the baseline of popularity do on the held-out events."""

import json
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from sparkdl_criteria.apps.recommender import ids
from sparkdl_criteria.apps.recommender.catalog import OWNER, Survey
from sparkdl_criteria.apps.recommender.model import Recommender
from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.cluster.shipping import ship


def score(held_out: DataFrame, recommender: Recommender, survey: Survey, k: int) -> dict[str, float]:
    """The `hit_ratio`, `ndcg` and with ratings `rmse`, each also with the prefix `baseline_`, from one Spark job.

    An event is a hit if `recommend` lists its item, so it competes with all items that its user has not seen.
    """
    shipped, k = ship(held_out, (recommender, survey.item_means)), recommender._checked_k(k)

    def task(batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
        return (json.dumps(_sums(*shipped.value, batch, k)).encode() for batch in filter(len, batches))

    count = recommender._tasks_for(min(survey.held_out, len(survey.catalog.users)))
    spread = held_out.repartition(count, "user").sortWithinPartitions("user", "item")
    parts = list(map(json.loads, tasks.collect(OWNER, spread, task)))
    means = {name: sum(part[name] for part in parts) / survey.held_out for name in parts[0]}
    return {name: mean**0.5 if name.endswith("rmse") else mean for name, mean in means.items()}


def _sums(recommender: Recommender, item_means: np.ndarray | None, events: pa.RecordBatch, k: int) -> dict[str, float]:
    """Each figure's sum over some events. That of an RMSE is the sum of the squared errors."""
    catalog, sums = recommender._catalog, {}
    users, items = ids.numbers(catalog.users, events["user"]), ids.numbers(catalog.items, events["item"])
    if item_means is not None:
        for name, predicted in (("rmse", recommender._pair_scores(users, items)), ("baseline_rmse", item_means[items])):
            sums[name] = float(np.square(predicted - events["rating"].to_numpy()).sum())
    # An unknown item is a miss.
    (users, of_event), items = np.unique(users[items != ids.UNKNOWN], return_inverse=True), items[items != ids.UNKNOWN]
    gains = 1 / np.log2(np.arange(k) + 2)
    for prefix, by_popularity in (("", False), ("baseline_", True)):
        hits = (recommender._ranking(users, k, by_popularity).items[of_event] == items[:, None]).sum(axis=0)
        sums |= {f"{prefix}hit_ratio": float(hits.sum()), f"{prefix}ndcg": float(hits @ gains)}
    return sums
