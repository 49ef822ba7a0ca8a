"""Each user's best items among those not seen yet, from one tile of scores at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend.jit import kernel

#: Fills the list of a user who has fewer than k items left.
NO_ITEM = -1
# A tile of 2 MB stays in the cache between its product and its scan.
_TILE_USERS, _TILE_ITEMS = 512, 1024


class Seen(NamedTuple):
    """The items of user u are `items[offsets[u] : offsets[u + 1]]`, in ascending order."""

    offsets: np.ndarray
    items: np.ndarray


class Ranking(NamedTuple):
    """For each user the numbers of k items and their scores, the best first."""

    items: np.ndarray
    scores: np.ndarray


@kernel
def _keep_best(
    scores: np.ndarray, first: int, seen: np.ndarray, cursors: np.ndarray, ends: np.ndarray, best: Ranking
) -> None:
    """Merge a tile that starts at the item `first` into `best`. Each user's cursor moves past the tile in `seen`."""
    last = best.items.shape[1] - 1
    for user in range(len(scores)):
        row, kept_items, kept_scores = scores[user], best.items[user], best.scores[user]
        while cursors[user] < ends[user] and seen[cursors[user]] < first + len(row):
            row[seen[cursors[user]] - first] = -np.inf
            cursors[user] += 1
        lowest = kept_scores[last]
        for c in range(len(row)):
            if row[c] > lowest:
                place = last
                while place and kept_scores[place - 1] < row[c]:
                    kept_items[place], kept_scores[place] = kept_items[place - 1], kept_scores[place - 1]
                    place -= 1
                kept_items[place], kept_scores[place] = first + c, row[c]
                lowest = kept_scores[last]


def best_unseen(
    tile_scores: Callable[[np.ndarray, slice], np.ndarray], users: np.ndarray, n_items: int, seen: Seen, k: int
) -> Ranking:
    """The top k of each user. `tile_scores` gives a new float32 array. Among equal scores the lower item leads."""
    items, scores = np.full((len(users), k), NO_ITEM), np.full((len(users), k), -np.inf, np.float32)
    for start in range(0, len(users), _TILE_USERS):
        tile = users[rows := slice(start, start + _TILE_USERS)]
        cursors, ends, best = seen.offsets[tile], seen.offsets[tile + 1], Ranking(items[rows], scores[rows])
        for first in range(0, n_items, _TILE_ITEMS):
            _keep_best(tile_scores(tile, slice(first, first + _TILE_ITEMS)), first, seen.items, cursors, ends, best)
    return Ranking(items, scores)
