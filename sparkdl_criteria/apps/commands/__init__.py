"""The commands and their flags."""

from sparkdl_criteria.apps.commands.checking import doctor
from sparkdl_criteria.apps.commands.compiling import compile
from sparkdl_criteria.apps.commands.evaluating import evaluate
from sparkdl_criteria.apps.commands.language import score_text, train_language_model
from sparkdl_criteria.apps.commands.predicting import predict
from sparkdl_criteria.apps.commands.recommending import train_recommender
from sparkdl_criteria.apps.commands.segmenting import train_segmenter
from sparkdl_criteria.apps.commands.tagging import train_tagger

__all__ = [
    "compile",
    "doctor",
    "evaluate",
    "predict",
    "score_text",
    "train_language_model",
    "train_recommender",
    "train_segmenter",
    "train_tagger",
]

#: The subcommands of `sparkdl-criteria`. `score_text` is left out, since `predict` covers it.
ALL = train_tagger, train_segmenter, train_language_model, train_recommender, predict, evaluate, compile, doctor
