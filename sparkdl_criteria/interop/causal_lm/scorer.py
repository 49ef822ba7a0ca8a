"""A pretrained model with its tokenizer, which gives each text its summed loss and its number of tokens."""

import os
import sys
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, activations

from sparkdl_criteria.backend.parallel import get_num_threads
from sparkdl_criteria.core import checks
from sparkdl_criteria.interop.causal_lm import heads, loading
from sparkdl_criteria.interop.causal_lm.tokens import TextTokenizer
from sparkdl_criteria.interop.causal_lm.windows import Window, batches, sliding_windows
from sparkdl_criteria.interop.pretrained.files import ModelFiles, first_line
from sparkdl_criteria.interop.pretrained.loading import read_tokenizer
from sparkdl_criteria.interop.torch_threads import task_threads

# Some models allow a million tokens, whose activations no worker could hold. Others state no limit.
_MAX_DEFAULT_WINDOW, _UNSTATED_CONTEXT_WINDOW = 8192, 2048
_CONTEXT_KEYS = "max_position_embeddings", "max_seq_len", "max_target_positions"
_TRIAL_TOKENS = 4


class TextScorer:
    """Load it on the driver, where all that is wrong with a model is reported. It pickles with its weights."""

    def __init__(
        self, owner: str, model: str | os.PathLike[str], window: int | None = None, stride: int | None = None
    ) -> None:
        files = ModelFiles(owner, model)
        config = loading.read_config(files)
        tokenizer, text_config = read_tokenizer(files), config.get_text_config()
        self._model = loading.read_model(files, config)
        _fuse_gelu(self._model)
        context = _context(self._model, text_config)
        if window is None:
            window = min(context or _UNSTATED_CONTEXT_WINDOW, _MAX_DEFAULT_WINDOW)
        self.window = checks.whole_number(owner, "window", window, 2, context or 2**31)
        self.stride = checks.whole_number(owner, "stride", window // 2 if stride is None else stride, 1, window - 1)
        self._long_rope_above = _long_rope_above(text_config)
        self._token_losses, vocabulary_size = self._trial(files.subject)
        self._tokenizer = TextTokenizer(files.subject, tokenizer, text_config, vocabulary_size)

    def score(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """For each text, the sum of -log p over its tokens, and their number."""
        encoded = [self._tokenizer.encode(text) for text in texts]
        windows = [
            window
            for text, ids in enumerate(encoded)
            for window in sliding_windows(text, ids, self.window, self.stride)
        ]
        losses = np.zeros(len(texts))
        with task_threads(), torch.inference_mode():
            for batch in batches(windows, get_num_threads(), self._long_rope_above):
                owners = np.repeat([window.text for window in batch], [len(w.ids) - w.context for w in batch])
                np.add.at(losses, owners, self._losses(batch))
        return losses, np.array([len(ids) - 1 for ids in encoded], np.int64)

    def _losses(self, batch: list[Window]) -> np.ndarray:
        """The loss of each token that these windows score, in order."""
        longest = len(batch[0].ids)
        ids, scored = (
            np.full((len(batch), longest), self._tokenizer.begin, np.int64),
            np.zeros((len(batch), longest), bool),
        )
        for row, window in enumerate(batch):
            ids[row, : len(window.ids)] = window.ids
            scored[row, window.context - 1 : len(window.ids) - 1] = True
        targets = ids[:, 1:][scored[:, :-1]]
        # The last token predicts nothing, so it is left out, unless the length itself changes the result.
        steps = longest if longest > self._long_rope_above else longest - 1
        arrays = ids[:, :steps].copy(), scored[:, :steps], targets
        return self._token_losses(self._model, *map(torch.from_numpy, arrays))

    def _trial(self, subject: str) -> tuple[heads.TokenLosses, int]:
        """Check that the model is causal. Returns how to get its losses, and how many ids it can read and predict."""
        embedded = len(self._model.get_input_embeddings().weight)
        # Two rows that differ only in their last token.
        ids = (torch.arange(min(_TRIAL_TOKENS, self.window)) + embedded // 2).repeat(2, 1)
        ids[1, -1] += 1
        ids %= embedded
        try:
            with task_threads(), torch.inference_mode():
                logits, token_losses = heads.logits_of(self._model, ids), heads.choose(self._model, ids)
        except Exception as error:
            raise ValueError(
                f"{subject} fails on token ids alone ({first_line(error)}), {loading.NOT_CAUSAL}"
            ) from error
        if logits.isnan().any():
            raise ValueError(f"{subject} gives NaN as its logits; check its weights")
        earlier, last = ((logits[0, at] - logits[1, at]).nan_to_num().abs().max() for at in (slice(-1), -1))
        if earlier > 1e-3 * last:
            raise ValueError(f"{subject} lets a token see those after it, {loading.NOT_CAUSAL}")
        return token_losses, min(embedded, logits.shape[-1])


def _context(model: PreTrainedModel, config: PreTrainedConfig) -> int | None:
    """The most tokens that the model takes at once, if it has a limit."""
    limits = (getattr(config, key, None) for key in _CONTEXT_KEYS)
    if (limit := next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)) is None:
        return None
    # RoBERTa and its kin number their positions from above the padding id.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    return limit if (padding := getattr(table, "padding_idx", None)) is None else limit - padding - 1


def _long_rope_above(config: PreTrainedConfig) -> int:
    """With LongRoPE, as in Phi-3, a batch longer than this turns all its positions by other angles."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else sys.maxsize


class _TanhGELU(nn.Module):
    """x (1 + tanh(u)) / 2 with u = sqrt(2 / pi) (x + 0.044715 x³), written as x sigmoid(2u) on one buffer.

    It takes a tenth of the time of GPT-2's own, which makes eight temporaries, and half that of PyTorch's.
    """

    def forward(self, x: Tensor) -> Tensor:
        scale = (8 / np.pi) ** 0.5
        return torch.addcmul(x.new_tensor(scale), x, x, value=0.044715 * scale).mul_(x).sigmoid_().mul_(x)


def _fuse_gelu(model: nn.Module) -> None:
    same_formula = activations.NewGELUActivation, activations.FastGELUActivation, activations.GELUTanh
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if type(module) in same_formula:
            model.set_submodule(name, _TanhGELU())
