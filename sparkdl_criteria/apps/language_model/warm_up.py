"""Compiling the kernels of `train-language-model` without Spark."""

import numpy as np

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import warming
from sparkdl_criteria.apps.language_model import job
from sparkdl_criteria.apps.language_model.model import LanguageModel, new_network
from sparkdl_criteria.apps.language_model.words import Lexicon, Tokenizer
from sparkdl_criteria.training.plan import Plan


def warm_up() -> None:
    """Put the kernels that train, validate and score a language model into the disk cache."""
    for words in (2000, 50):  # The last layer has another kernel for few classes.
        _train_and_score(words)


def _train_and_score(words: int) -> None:
    lexicon = Lexicon(list(map(str, range(words))), 0, Tokenizer(lowercase=False, pretokenized=False))
    body, head = new_network(np.ones(lexicon.size), width=128, layers=1, dropout=0.3, seed=0)
    criterion, rows = sdc.TimeDistributedMaskCriterion(head), warming.sentences(lexicon.size, lexicon.size)
    warming.train(Plan(body, criterion, sdc.Adam(), warming.ROWS // 2, 1, 0, job.MAX_GRAD_NORM), rows)
    LanguageModel(body.evaluate(), head, lexicon).score(["1 2 3", "4"])
