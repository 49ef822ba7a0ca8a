"""The tagger: a small network of ours or a pretrained encoder, with or without a CRF. `job.py` trains it."""

from sparkdl_criteria.apps.tagger.folder import FILES
from sparkdl_criteria.apps.tagger.job import Settings, count_pairs, run
from sparkdl_criteria.apps.tagger.model import Span, Tagger
from sparkdl_criteria.apps.tagger.networks import EMBEDDING_WIDTH, HIDDEN_WIDTH, WINDOW, Network, new_model
from sparkdl_criteria.apps.tagger.scores import score
from sparkdl_criteria.apps.tagger.training import LEARNING_RATE

__all__ = [
    "EMBEDDING_WIDTH",
    "FILES",
    "HIDDEN_WIDTH",
    "LEARNING_RATE",
    "WINDOW",
    "Network",
    "Settings",
    "Span",
    "Tagger",
    "count_pairs",
    "new_model",
    "run",
    "score",
]
