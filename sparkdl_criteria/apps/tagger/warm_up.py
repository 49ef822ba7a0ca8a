"""Compiling the kernels of `train-tagger` without Spark."""

import math

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import warming
from sparkdl_criteria.apps.tagger import networks, scores, training
from sparkdl_criteria.apps.tagger.networks import Network
from sparkdl_criteria.apps.vocabulary import UNKNOWN_TAG, Vocabulary
from sparkdl_criteria.training.plan import Plan


def warm_up(network: Network = Network.CONVOLUTION, crf: bool = False, n_tags: int = 10) -> None:
    """Put the kernels that train, validate and score such a tagger into the disk cache.

    Parameters
    ----------
    network : Network
        The job's ``--model``.
    crf : bool
        The job's ``--crf``.
    n_tags : int
        The number of tags. Cross entropy has one kernel for few classes and one for many.

    Examples
    --------
    >>> from sparkdl_criteria.apps.tagger.warm_up import warm_up
    >>> warm_up()  # doctest: +SKIP
    """
    vocabulary = Vocabulary(list(map(str, range(100))), [], list(map(str, range(n_tags))))
    criterion = sdc.CRFCriterion(n_tags, padding_value=UNKNOWN_TAG) if crf else scores.cross_entropy()
    model, optimizer = networks.new_model(vocabulary, 0, network), sdc.Adam(training.LEARNING_RATE)
    metrics: dict[str, sdc.Metric] = {"f1": sdc.F1(), "accuracy": sdc.Top1Accuracy()}
    plan = Plan(model, criterion, optimizer, warming.ROWS // 2, 1, 0, math.inf, metrics=metrics)
    warming.train(plan, warming.sentences(vocabulary.size, n_tags))
