"""A trained recommender, for one user and on a DataFrame."""

import functools
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession, types

from sparkdl_criteria.apps.recommender import folder as files
from sparkdl_criteria.apps.recommender import ids
from sparkdl_criteria.apps.recommender.catalog import Catalog
from sparkdl_criteria.apps.recommender.network import Network
from sparkdl_criteria.apps.recommender.top_k import NO_ITEM, Ranking, best_unseen
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.files import local_path
from sparkdl_criteria.core.sequences import offsets_of
from sparkdl_criteria.spark.cluster.shipping import ship
from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.spark.data.append import with_columns

MAX_K = 1000
_OWNER = "Recommender"
_ENTRY = types.StructType().add("item", types.StringType()).add("score", types.FloatType())
#: The names of the columns that `transform` adds.
ADDED = ["recommendations", "is_new_user"]
_FIELDS = [types.StructField(ADDED[0], types.ArrayType(_ENTRY)), types.StructField(ADDED[1], types.BooleanType())]
# The recommendations that are held at once, and the pairs of a user and an item that repay a Spark task.
_CHUNK_ENTRIES, _TASK_PAIRS = 1 << 20, 1 << 27
_MAX_TASKS = 10_000


class Recommendation(NamedTuple):
    """An item with its predicted rating, or else with a score that orders one user's items. None for a new user."""

    item: str
    score: float | None


class Recommender:
    """A trained recommender, which gives a user the best items that the user has not had yet.

    Get one with `Recommender.load` from the folder that ``sparkdl-criteria train-recommender`` wrote. Only `transform`
    and `recommend_all` need a Spark session. Ids are strings. A new user gets the items with the most events, and an
    item that training did not have is never recommended.

    Parameters
    ----------
    network : Layer
        Scores pairs of a user and an item.
    catalog : Catalog
        The users and items that it was trained with, and who has seen what.

    Examples
    --------
    After ``sparkdl-criteria train-recommender --out demo``, which makes up its own events:

    >>> from sparkdl_criteria.apps.recommender import Recommender
    >>> recommender = Recommender.load("demo")  # doctest: +SKIP
    >>> [item[:6] for item, score in recommender.recommend("user7", k=2)]  # doctest: +SKIP
    ['genre7', 'genre7']
    """

    def __init__(self, network: Network, catalog: Catalog) -> None:
        self._network, self._catalog = network, catalog

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Recommender":
        """Read a recommender that the training job saved.

        Parameters
        ----------
        folder : str or path-like
            The job's ``--out``.
        """
        return cls(*files.load(local_path(_OWNER, folder)))

    def recommend(self, user: str, k: int = 10) -> list[Recommendation]:
        """The best items for one user.

        Parameters
        ----------
        user : str
            The id as the training file had it.
        k : int
            How many items, at most 1,000. There are fewer if the user has seen nearly all.

        Returns
        -------
        list of Recommendation
            Named tuples of `item` and `score`, the best first. Among equal scores the id that sorts first leads.
        """
        numbers = ids.numbers(self._catalog.users, _checked_ids("user", [user]))
        ((lists, _),) = self._columns(numbers, self._checked_k(k))
        return [Recommendation(**entry) for entry in lists[0].as_py()]

    def score(self, user: str, items: Iterable[str]) -> np.ndarray:
        """Score given items for one user, whether seen or not.

        Parameters
        ----------
        user : str
            As for `recommend`.
        items : iterable of str
            Their ids.

        Returns
        -------
        array
            A predicted rating for each item, in which a new user or item counts as average. A model without ratings
            gives the scores of `recommend`, and NaN if the user or the item is new.
        """
        if isinstance(items, str):
            raise TypeError(f"{_OWNER}: items is {items!r:.60}, expected a list of ids; put it in brackets")
        numbers = ids.numbers(self._catalog.items, _checked_ids("an item", list(items)))
        users = ids.numbers(self._catalog.users, _checked_ids("user", [user]))
        return self._pair_scores(users.repeat(len(numbers)), numbers)

    def transform(self, df: DataFrame, user_col: str = "user", k: int = 10) -> DataFrame:
        """Add `recommendations`, an array of structs of `item` and `score`, and `is_new_user` to each row.

        Parameters
        ----------
        df : DataFrame
            A row for each user. It may be a stream.
        user_col : str
            A column of strings, or of integers that stand for their digits. A null is a new user.
        k : int
            As for `recommend`.
        """
        column, field = columns.find(_OWNER, columns.checked_frame(_OWNER, "df", df), "user_col", user_col)
        if not isinstance(field.dataType, types.StringType | types.IntegralType):
            raise TypeError(
                f"{_OWNER}: column {user_col!r} is {field.dataType.simpleString():.60}, expected strings or integers; "
                "cast it to the ids of training"
            )
        shipped, k = ship(df, self), self._checked_k(k)

        def compute(_: int, given: list[pa.Array]) -> Iterator[list[pa.Array]]:
            return shipped.value._columns(ids.numbers(shipped.value._catalog.users, given[0]), k)

        return with_columns(_OWNER, df, [column.cast("string")], _FIELDS, compute)

    def recommend_all(self, spark: SparkSession, k: int = 10) -> DataFrame:
        """A row for each user of training, with `user` and the columns of `transform`.

        Parameters
        ----------
        spark : SparkSession
            The session to run in.
        k : int
            As for `recommend`.
        """
        n_users, k = len(self._catalog.users), self._checked_k(k)
        numbers = spark.range(0, n_users, 1, self._tasks_for(n_users))
        shipped = ship(numbers, self)

        def compute(_: int, given: list[pa.Array]) -> Iterator[list[pa.Array]]:
            users, done = shipped.value._catalog.users.take(given[0]).cast(pa.string()), 0
            for added in shipped.value._columns(given[0].to_numpy(), k):
                yield [users.slice(done, len(added[0])), *added]
                done += len(added[0])

        fields = [types.StructField("user", types.StringType()), *_FIELDS]
        return with_columns(_OWNER, numbers, [numbers.id], fields, compute).drop("id")

    def _tasks_for(self, users: int) -> int:
        """Into how many Spark tasks to cut the ranking for so many users."""
        cost = users * len(self._catalog.items) * (32 if self._network.tower else 1)
        return max(min(math.ceil(cost / _TASK_PAIRS), users, _MAX_TASKS), 1)

    def _checked_k(self, k: int) -> int:
        return min(checks.whole_number(_OWNER, "k", k, 1, MAX_K), len(self._catalog.items))

    @functools.cached_property
    def _most_popular(self) -> np.ndarray:
        return np.argsort(-self._catalog.counts, kind="stable")[:MAX_K]

    def _ranking(self, users: np.ndarray, k: int, by_popularity: bool = False) -> Ranking:
        """The top k for these numbers of users. Those of an unknown user have NaN scores."""
        catalog, is_known = self._catalog, users != ids.UNKNOWN

        def popularity(users: np.ndarray, items: slice) -> np.ndarray:
            return np.tile(catalog.counts[items].astype(np.float32), (len(users), 1))

        tile_scores = popularity if by_popularity else self._network.tile_scores
        best = best_unseen(tile_scores, users[is_known], len(catalog.items), catalog.seen, k)
        if is_known.all():
            return best
        items, scores = np.tile(self._most_popular[:k], (len(users), 1)), np.full((len(users), k), np.nan, np.float32)
        items[is_known], scores[is_known] = best
        return Ranking(items, scores)

    def _columns(self, users: np.ndarray, k: int) -> Iterator[list[pa.Array]]:
        """The columns of `transform`, for consecutive chunks of these numbers of users."""
        scale = self._catalog.scale
        for start in range(0, len(users), step := _CHUNK_ENTRIES // k):
            items, scores = self._ranking(chunk := users[start : start + step], k)
            is_item = items != NO_ITEM
            values = scores[is_item] if scale is None else scale.ratings(scores[is_item]).astype(np.float32)
            fields = self._catalog.items.take(items[is_item]).cast(pa.string()), pa.array(values, mask=np.isnan(values))
            offsets = pa.array(offsets_of(is_item.sum(axis=1)), pa.int32())
            lists = pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(fields, Recommendation._fields))
            yield [lists, pa.array(chunk == ids.UNKNOWN)]

    def _pair_scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """As `score`, for pairs of numbers."""
        network, scale = self._network, self._catalog.scale
        has_user, has_item = users != ids.UNKNOWN, items != ids.UNKNOWN
        if scale is None:
            scores = np.full(len(users), np.nan)
        else:
            scores = has_user * network.users.weight[users, -1] + has_item * network.items.weight[items, -1]
        both = has_user & has_item
        scores[both] = network.pair_scores(users[both], items[both])
        return scores if scale is None else scale.ratings(scores)

    def _save(self, folder: Path) -> None:
        files.save(folder, self._network, self._catalog)


def _checked_ids(name: str, values: list[str]) -> pa.Array:
    for value in values:
        if not isinstance(value, str):
            raise TypeError(f"{_OWNER}: {name} is {value!r:.60}, expected a string; ids are text, such as '7' or '007'")
    return pa.array(values, pa.string())
