"""Loading and saving a pretrained encoder with its tokenizer."""

import inspect
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from sparkdl_criteria.interop.module.layer import TorchModule
from sparkdl_criteria.interop.pretrained import loading
from sparkdl_criteria.interop.pretrained.files import CONFIG, ModelFiles, first_line
from sparkdl_criteria.interop.word_encoder.layer import WordEncoder
from sparkdl_criteria.interop.word_encoder.pieces import WordPieces
from sparkdl_criteria.layers.base import Layer

# Attention costs the square of a window, and an entity seldom depends on words that are further away.
MAX_WINDOW = 512
# Links and hashes have dozens of pieces, which cost time and say nothing more.
MAX_PIECES = 6
_NOT_AN_ENCODER = "expected an encoder of text, such as hf://FacebookAI/roberta-base"


class Checkpoint(NamedTuple):
    """A pretrained encoder, ready to be a part of a model."""

    layer: WordEncoder
    pieces: WordPieces
    #: The size of a word's vector.
    width: int
    #: The contents of the tokenizer's files, by their names.
    tokenizer_files: dict[str, bytes]

    @classmethod
    def load(
        cls, owner: str, model: str | os.PathLike[str], max_window: int = MAX_WINDOW, max_pieces: int = MAX_PIECES
    ) -> "Checkpoint":
        """Fetch, load and try out hf://OWNER/NAME or a folder."""
        files = ModelFiles(owner, model)
        config = loading.read_config(files)
        if config.is_encoder_decoder or type(config) not in transformers.MODEL_MAPPING:
            raise ValueError(f"{files.subject} is a {config.model_type} model, {_NOT_AN_ENCODER}")
        tokenizer, module = loading.read_tokenizer(files), _read_module(files, config)
        pieces = WordPieces.of(files.subject, tokenizer, _vocabulary_size(files, module), max_pieces)
        window = min(_context_size(module, tokenizer), max_window)
        if window <= (added := sum(map(len, pieces.frame))):
            raise ValueError(f"{files.subject} takes {window} tokens, expected more than its {added} special ones")
        layer = WordEncoder(TorchModule(module, "last_hidden_state", per_step=True), window, pieces.frame)
        contents = {path.name: path.read_bytes() for path in files.tokenizer()}
        return cls(layer, pieces, _width(files, module, pieces), contents)

    def freeze_embeddings(self) -> None:
        """Keep the vectors of the pieces as they are."""
        self.layer.encoder.module.get_input_embeddings().requires_grad_(False)

    def recompute_activations(self) -> None:
        """If the model can, keep only each block's input for the backward pass. That costs a second forward pass."""
        if (module := self.layer.encoder.module).supports_gradient_checkpointing:
            # The second name is that of the first releases of transformers 5.
            enable = getattr(module, "activation_checkpointing_enable", None) or module.gradient_checkpointing_enable
            enable({"use_reentrant": False})
            module.disable_input_require_grads()  # Only the reentrant kind needs this hook.

    def save(self, folder: Path, trained: Layer) -> None:
        """Fill a new folder that `load` and transformers can read. `trained` is a copy of `layer`."""
        assert isinstance(trained, WordEncoder)
        with loading.quietly():
            trained.encoder.module.save_pretrained(folder)
        for weights in folder.glob("*.safetensors"):  # safetensors would let only their owner read them.
            shutil.copymode(folder / CONFIG, weights)
        for name, data in self.tokenizer_files.items():
            (folder / name).write_bytes(data)


def _read_module(files: ModelFiles, config: PreTrainedConfig) -> PreTrainedModel:
    """The model without a head. BERT's pooler serves only whole texts, and many checkpoints lack its weights."""
    if hasattr(config, "use_cache"):
        config.use_cache = False
    model_class = transformers.MODEL_MAPPING[type(config)]
    can_drop_pooler = inspect.isclass(model_class) and "add_pooling_layer" in inspect.signature(model_class).parameters
    options = {"add_pooling_layer": False} if can_drop_pooler else {}
    # A pooler that stays gets the same weights each time, as a run that continues from a checkpoint expects.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return loading.read_model(files, config, transformers.AutoModel, ("pooler.",), **options)


def _vocabulary_size(files: ModelFiles, module: PreTrainedModel) -> int:
    try:
        return int(module.get_input_embeddings().num_embeddings)
    except (NotImplementedError, AttributeError):
        raise ValueError(f"{files.subject} has no embedding of tokens, {_NOT_AN_ENCODER}") from None


def _context_size(module: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int:
    """The most pieces that the model takes. A tokenizer often states no limit, and some models have none."""
    limits = [tokenizer.model_max_length, getattr(module.config, "max_position_embeddings", None)]
    for name, part in module.named_modules():
        # RoBERTa and its relatives number the positions from after the padding id.
        if name.endswith("position_embeddings") and getattr(part, "padding_idx", None) is not None:
            limits.append(len(part.weight) - part.padding_idx - 1)
    return int(min(limit for limit in limits if limit and limit > 0))


def _width(files: ModelFiles, module: PreTrainedModel, pieces: WordPieces) -> int:
    """Found by a trial, which also shows that the model needs nothing but ids and has an output for each."""
    ids = torch.tensor([[*pieces.frame[0], pieces.unknown, *pieces.frame[1]]])
    try:
        with torch.no_grad(), loading.quietly():
            states = module(ids, attention_mask=torch.ones_like(ids)).last_hidden_state
    except Exception as error:  # Each model fails in its own way.
        raise ValueError(f"{files.subject} fails on token ids alone ({first_line(error)}), {_NOT_AN_ENCODER}") from None
    if states.shape[:-1] != ids.shape:
        raise ValueError(f"{files.subject} gives no vector for each token, {_NOT_AN_ENCODER}")
    return int(states.shape[-1])
