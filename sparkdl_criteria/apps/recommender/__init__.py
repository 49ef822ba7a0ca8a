"""The recommender: matrix factorisation or neural collaborative filtering. `job.py` trains it."""

from sparkdl_criteria.apps.recommender.model import Recommendation, Recommender

__all__ = ["Recommendation", "Recommender"]
