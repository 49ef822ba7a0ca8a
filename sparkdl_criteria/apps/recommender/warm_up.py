"""Compiling the kernels of `train-recommender` without Spark."""

import math

import numpy as np

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import warming
from sparkdl_criteria.apps.recommender.negatives import by_popularity
from sparkdl_criteria.apps.recommender.network import new_network
from sparkdl_criteria.apps.recommender.top_k import Seen, best_unseen
from sparkdl_criteria.apps.recommender.training import Model, Recipe
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.samples import Roles, Samples

_EVENTS, _NEGATIVES = 32, 16


def warm_up(recipe: Recipe | None = None, with_ratings: bool = True) -> None:
    """Put the kernels that train on ratings, or on events with or without times, and that rank, into the disk cache."""
    ids, ones = np.arange(_EVENTS, dtype=np.int32), np.ones(_EVENTS, np.float32)
    ratings = Samples(Roles(["user", "item"], "label"), [ids, ids, ones], np.arange(_EVENTS))
    events = ratings._replace(columns=[ids, ids, ones.astype(np.int32)])
    timed = Samples(events.roles._replace(weight="weight"), [*events.columns, ones], events.origins)
    recipe = recipe or Recipe()
    hidden = recipe.width if recipe.model == Model.NCF else 0
    for rows in (ratings, timed, events) if with_ratings else (timed, events):
        negatives = by_popularity(0 if rows is ratings else _NEGATIVES, ones)
        network = new_network(_EVENTS, _EVENTS, recipe.width, hidden, negatives, regularization=0.1, seed=0)
        criterion = sdc.MSECriterion() if rows is ratings else sdc.CrossEntropyCriterion()
        # Only several workers add up their rows of the gradient.
        warming.train(Plan(network, criterion, sdc.Adam(), _EVENTS // 2, 1, 0, math.inf, virtual_workers=2), rows)
    best_unseen(network.for_ranking().tile_scores, np.arange(_EVENTS), _EVENTS, Seen(np.arange(_EVENTS + 1), ids), 10)
