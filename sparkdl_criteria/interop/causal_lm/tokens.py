"""Turning texts of any length into token ids."""

import json
from collections.abc import Iterator

import numpy as np
import tokenizers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

# The tokenizers library needs over 100 bytes for each character, so a longer text is encoded in pieces.
_PIECE = 1 << 17
# Pieces overlap by four margins, and are joined where they agree on the two in the middle.
_MARGIN = 1 << 9


class TextTokenizer:
    """Gives the begin token and then a text's tokens, all of them below `vocabulary_size`."""

    def __init__(
        self, subject: str, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, vocabulary_size: int
    ) -> None:
        description = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        # A padding token is often added without an embedding. In a text it is then ordinary characters.
        description["added_tokens"] = [token for token in description["added_tokens"] if token["id"] < vocabulary_size]
        if "dropout" in description["model"]:
            description["model"]["dropout"] = None
        self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
        self._splits_special_tokens = bool(tokenizer.split_special_tokens)
        if (highest := max(self._tokenizer.get_vocab().values(), default=0)) >= vocabulary_size:
            raise ValueError(
                f"{subject} has a tokenizer with ids up to {highest:,}, but a model for {vocabulary_size:,} tokens; "
                "save the tokenizer that the model was trained with beside it"
            )
        known = (token for token in self._begin_tokens(tokenizer, config) if token in range(vocabulary_size))
        if (begin := next(known, None)) is None:
            raise ValueError(
                f"{subject} has no token that begins or ends a text; name one as bos_token in tokenizer_config.json"
            )
        self.begin: int = begin

    def encode(self, text: str) -> np.ndarray:
        """The ids, as transformers gives them with `add_special_tokens=False`, after the begin token."""
        self._tokenizer.encode_special_tokens = self._splits_special_tokens  # Pickling loses this setting.
        return np.concatenate([[self.begin], *self._pieces(text)], dtype=np.int32)

    def _begin_tokens(self, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> Iterator[int | None]:
        """The candidates, the best first."""
        framed = self._tokenizer.encode("a")
        if framed.sequence_ids[:2] == [None, 0]:
            yield framed.ids[0]
        yield tokenizer.bos_token_id
        # Where a config names none, its class has a default, which may be any word of this vocabulary.
        if (configured := getattr(config, "bos_token_id", None)) in list(self._tokenizer.get_added_tokens_decoder()):
            yield configured
        yield tokenizer.eos_token_id

    def _pieces(self, text: str) -> Iterator[np.ndarray]:
        start, stop, done = 0, _PIECE, 0
        ids, places = self._encode_part(text, start, stop)
        while stop < len(text):
            # Starting at a token keeps a long run, such as digits that are taken in threes, in step.
            restart = int(places[places <= stop - 4 * _MARGIN].max(initial=start))
            low, high = stop - 3 * _MARGIN, stop - _MARGIN
            next_ids, next_places = self._encode_part(text, restart, stop + _PIECE)
            here, there = ((low <= at) & (at < high) for at in (places, next_places))
            agree = np.array_equal([ids[here], places[here]], [next_ids[there], next_places[there]])
            if agree and here.any():
                yield ids[(done <= places) & (places < low)]
                start, stop, done, ids, places = restart, stop + _PIECE, low, next_ids, next_places
            else:
                stop += stop - start
                ids, places = self._encode_part(text, start, stop)
        yield ids[done <= places]

    def _encode_part(self, text: str, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids of text[start:stop], and where in `text` each token starts."""
        encoding = self._tokenizer.encode(text[start:stop], add_special_tokens=False)
        return np.array(encoding.ids, np.int32), np.array([start + first for first, _ in encoding.offsets], np.int64)
