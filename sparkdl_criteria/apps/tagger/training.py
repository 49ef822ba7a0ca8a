"""How the tagger's networks are trained unless the flags say otherwise."""

import math
from typing import TYPE_CHECKING, NamedTuple

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.tagger import networks

if TYPE_CHECKING:
    from sparkdl_criteria.interop.word_encoder.checkpoint import Checkpoint

LEARNING_RATE, EPOCHS = 3e-3, 4
# A small corpus needs smaller batches, so that an epoch has at least so many steps.
_STEPS_PER_EPOCH = 80

# Encoders that are wider than BERT's base model tend to diverge at its rate.
_BASE_WIDTH, _BASE_RATE, _LARGE_RATE = 768, 1e-4, 3e-5
# The head and the CRF start from nothing, and would hardly move in a few hundred steps at the encoder's rate.
_HEAD_RATE, _CRF_RATE = 1e-3, 1e-2
_FINE_TUNING_STEPS, _WARM_UP, _WEIGHT_DECAY = 200, 0.1, 0.01
# A base model keeps about 1 MB for each piece until the backward pass. Batches aim at the first number of words, and
# activations are computed again if a worker's part of one may exceed the second.
_BATCH_WORDS, _MAX_KEPT_WORDS = 1024, 3072


class Corpus(NamedTuple):
    """The size of the training data."""

    sentences: int
    words: int
    #: The words of the longest sentence.
    longest: int


class Recipe(NamedTuple):
    """Arguments of `fit`."""

    optimizer: sdc.Optimizer
    batch_size: int
    epochs: int
    max_grad_norm: float | None = None


def from_scratch(corpus: Corpus, batch_size: int | None, epochs: int | None, rate: float | None) -> Recipe:
    """For our own networks."""
    return Recipe(sdc.Adam(rate or LEARNING_RATE), batch_size or _batch_size(corpus, 128), epochs or EPOCHS)


def fine_tuning(corpus: Corpus, width: int, batch_size: int | None, epochs: int | None, rate: float | None) -> Recipe:
    """For a pretrained encoder of this width: the rate rises for a tenth of the steps, and then falls to 0."""
    batch_size = batch_size or min(_batch_size(corpus, 32), max(_BATCH_WORDS * corpus.sentences // corpus.words, 1))
    per_epoch = math.ceil(corpus.sentences / batch_size)
    epochs = epochs or min(max(math.ceil(_FINE_TUNING_STEPS / per_epoch), 2), 20)
    rising = math.ceil(_WARM_UP * epochs * per_epoch)
    falling = max(epochs * per_epoch - rising, 1)
    schedule = sdc.SequentialSchedule().add(sdc.Warmup(steps=rising), rising).add(sdc.Cosine(falling), falling)
    rate = rate or (_BASE_RATE if width <= _BASE_WIDTH else _LARGE_RATE)
    return Recipe(sdc.AdamW(rate, weight_decay=_WEIGHT_DECAY, learning_rate_schedule=schedule), batch_size, epochs, 1.0)


def prepare_encoder(
    encoder: "Checkpoint", n_tags: int, corpus: Corpus, recipe: Recipe, workers: int, seed: int
) -> sdc.Sequential:
    """The network to fine-tune."""
    # A corpus has few of the pieces, so training would move those away from the rest. They are also a third of a base
    # model's weights, and two thirds of a multilingual one's.
    encoder.freeze_embeddings()
    rows = math.ceil(min(recipe.batch_size, corpus.sentences) / workers)
    if corpus.longest + (rows - 1) * corpus.words / corpus.sentences > _MAX_KEPT_WORDS:
        encoder.recompute_activations()
    head = sdc.Linear(encoder.width, n_tags).reset(seed=seed)
    return networks.with_head(encoder, head.scale_learning_rate(_scale(_HEAD_RATE, recipe)))


def speed_up(crf: sdc.CRFCriterion, recipe: Recipe) -> None:
    """Give the CRF's weights a learning rate of their own."""
    for parameter in crf._parameters():
        parameter._rate_scale = _scale(_CRF_RATE, recipe)


def _scale(at_least: float, recipe: Recipe) -> float:
    return max(at_least / recipe.optimizer.learning_rate, 1.0)


def _batch_size(corpus: Corpus, most: int) -> int:
    return min(max(corpus.sentences // _STEPS_PER_EPOCH, 4), most)
