"""The loss of each token, without the logits of a whole batch.

Architectures differ in what lies before and after their last linear layer, the head. So the model's own `forward`
always runs, and hooks on the head stop it there or give it other input. A trial shows which way suits a model.
"""

import inspect
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sparkdl_criteria.criteria.engine.linear_softmax import ChunkSoftmax, Projection

#: From a model, ids of [batch, time], a mask of the positions to score and the next token at each: their losses.
TokenLosses = Callable[[PreTrainedModel, Tensor, Tensor, Tensor], np.ndarray]

# Each chunk of tokens reads the whole weight once. With 50,257 classes, 512 tokens are 5% faster than 128.
_CHUNK_TOKENS = 512
_CHUNK_LOGITS = 1 << 24


class _ReachedHead(Exception):
    """Ends a forward pass. Its argument is the head's input."""


def logits_of(model: PreTrainedModel, ids: Tensor) -> Tensor:
    """The model's output for ids of [batch, time].

    Padding on the right needs no mask, as no token attends to a later one. A mask of ones lets attention take its
    causal fast path, and keeps transformers from warning that there is none.
    """
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    mask = {"attention_mask": torch.ones_like(ids)} if takes_mask else {}
    return model(input_ids=ids, use_cache=False, **mask).logits


def choose(model: PreTrainedModel, ids: Tensor) -> TokenLosses:
    """The cheapest way that gives this model's own losses, found by a trial on `ids`."""
    if not isinstance(head := model.get_output_embeddings(), nn.Module):
        return whole_logits
    expected, states = logits_of(model, ids), _head_input(model, ids)
    if states is None or states.shape[:-1] != ids.shape:
        return whole_logits
    if not torch.allclose(_logits_from(model, states.flatten(0, 1)), expected.flatten(0, 1), 1e-4, 1e-4):
        return whole_logits
    if type(head) is not nn.Linear:
        return chunked_logits
    # Soft-capping leaves small logits almost as they are, so the head's output is replaced by huge ones.
    huge = torch.linspace(-1e6, 1e6, ids.numel() * head.out_features).reshape(*ids.shape, -1)
    with head.register_forward_hook(lambda *_: huge.clone()):
        return fused_softmax if torch.equal(logits_of(model, ids), huge) else chunked_logits


def fused_softmax(model: PreTrainedModel, ids: Tensor, scored: Tensor, targets: Tensor) -> np.ndarray:
    """For logits that are the output of a plain linear head. They never leave the processor's cache."""
    head, states, classes = model.get_output_embeddings(), _scored_states(model, ids, scored).numpy(), targets.numpy()
    bias = np.zeros(head.out_features, np.float32) if head.bias is None else head.bias.numpy()
    projection = Projection(head.weight.numpy().ravel(), bias, np.empty(0, np.float32))
    chunks = (slice(first, first + _CHUNK_TOKENS) for first in range(0, len(classes), _CHUNK_TOKENS))
    with np.errstate(all="ignore"):
        return np.concatenate([ChunkSoftmax(projection, states[at]).forward(classes[at], None)[0] for at in chunks])


def chunked_logits(model: PreTrainedModel, ids: Tensor, scored: Tensor, targets: Tensor) -> np.ndarray:
    """For a model that caps or scales its head's output. It makes the logits of a few tokens at a time."""
    size = max(_CHUNK_LOGITS // len(model.get_input_embeddings().weight), 1)
    chunks = zip(_scored_states(model, ids, scored).split(size), targets.split(size), strict=True)
    return np.concatenate([_losses(_logits_from(model, states), classes) for states, classes in chunks])


def whole_logits(model: PreTrainedModel, ids: Tensor, scored: Tensor, targets: Tensor) -> np.ndarray:
    """For a model whose head cannot be run apart. It holds the logits of one batch."""
    return _losses(logits_of(model, ids)[scored], targets)


def _losses(logits: Tensor, targets: Tensor) -> np.ndarray:
    return nn.functional.cross_entropy(logits, targets, reduction="none").numpy()


def _head_input(model: PreTrainedModel, ids: Tensor) -> Tensor | None:
    """The hidden states that the head would get, or None if the model does not call it."""

    def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        raise _ReachedHead(inputs[0])

    try:
        with model.get_output_embeddings().register_forward_pre_hook(stop):
            logits_of(model, ids)
    except _ReachedHead as reached:
        return reached.args[0]
    return None


def _scored_states(model: PreTrainedModel, ids: Tensor, scored: Tensor) -> Tensor:
    states = _head_input(model, ids)
    assert states is not None
    return states[scored]


def _logits_from(model: PreTrainedModel, states: Tensor) -> Tensor:
    """The logits for states of [tokens, features]: the model runs on one token, and its head gets these instead."""
    with model.get_output_embeddings().register_forward_pre_hook(lambda *_: states[None]):
        return logits_of(model, torch.zeros(1, 1, dtype=torch.int64))[0]
