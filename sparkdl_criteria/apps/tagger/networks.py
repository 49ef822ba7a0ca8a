"""The tagger's networks, each of which ends in a linear layer with a score for each word and tag."""

import enum
import os
from typing import TYPE_CHECKING

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.vocabulary import Vocabulary
from sparkdl_criteria.interop.api import require

if TYPE_CHECKING:
    from sparkdl_criteria.interop.word_encoder.checkpoint import Checkpoint

EMBEDDING_WIDTH, WINDOW, HIDDEN_WIDTH = 64, 3, 128
# A rare word's embedding gets few updates, so its random initial values must be small beside them.
EMBEDDING_INIT_SCALE = 0.02
_ENCODER_DROPOUT = 0.1


class Network(str, enum.Enum):
    """The layer that gives each word its context."""

    CONVOLUTION = "convolution"
    LSTM = "lstm"


def new_model(vocabulary: Vocabulary, seed: int, network: Network = Network.CONVOLUTION) -> sdc.Sequential:
    """The untrained network: an embedding, and a convolution over three words or a bidirectional LSTM."""
    embedding = sdc.LookupTable(vocabulary.size, EMBEDDING_WIDTH)
    model = sdc.Sequential().add(embedding)
    if network == Network.LSTM:
        model.add(sdc.BiRecurrent(sdc.JoinTable(-1)).add(sdc.LSTM(EMBEDDING_WIDTH, HIDDEN_WIDTH // 2)))
    else:
        model.add(sdc.TemporalConvolution(EMBEDDING_WIDTH, HIDDEN_WIDTH, WINDOW, same_length=True)).add(sdc.ReLU())
    model.add(sdc.Linear(HIDDEN_WIDTH, len(vocabulary.tags))).reset(seed=seed)
    embedding.weight[...] *= EMBEDDING_INIT_SCALE
    return model


def load_encoder(owner: str, name: str | os.PathLike[str], **limits: int) -> "Checkpoint":
    """A pretrained encoder. `limits` are those of `Checkpoint.load`."""
    require(owner, "transformers")
    require(owner, "torch")
    from sparkdl_criteria.interop.word_encoder.checkpoint import Checkpoint

    return Checkpoint.load(owner, name, **limits)


def with_head(encoder: "Checkpoint", head: sdc.Layer) -> sdc.Sequential:
    """The network around a pretrained encoder."""
    return sdc.Sequential().add(encoder.layer).add(sdc.Dropout(_ENCODER_DROPOUT)).add(head)
