"""Cutting words into the pieces that a pretrained encoder knows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkdl_criteria.backend.parallel import get_num_threads
from sparkdl_criteria.interop.text_encoder import TextEncoder

#: Fills the row of a word that has fewer pieces than the most.
NO_PIECE = -1
# Only the first pieces are kept, and a tokenizer's time can grow with the square of a word's length.
_MAX_CHARACTERS = 256


@dataclasses.dataclass(frozen=True)
class WordPieces:
    """Gives each word at least one piece and at most `max_pieces`."""

    #: It reads "[SEP]" and its like as ordinary characters.
    tokenizer: TextEncoder
    #: What precedes a word inside a sentence: a space for byte-level tokenizers, which make it a part of the piece.
    prefix: str
    #: The pieces that are added before and after a text.
    frame: tuple[list[int], list[int]]
    #: Stands for a word without pieces, and for each of the `reserved` ones.
    unknown: int
    #: Pieces that no word may have: special tokens, and added tokens that the model has no embedding for.
    reserved: list[int]
    max_pieces: int

    @classmethod
    def of(cls, subject: str, tokenizer: Any, vocabulary_size: int, max_pieces: int) -> "WordPieces":
        """For a tokenizer of transformers, and a model with `vocabulary_size` embeddings."""
        plain = TextEncoder.of(subject, tokenizer)._replace(split_special_tokens=True)
        backend = plain.backend()
        if (highest := max(backend.get_vocab(with_added_tokens=False).values(), default=0)) >= vocabulary_size:
            raise ValueError(
                f"{subject} has a tokenizer with ids up to {highest:,}, but a model for {vocabulary_size:,} tokens; "
                "save the tokenizer that the model was trained with beside it"
            )
        alone, spaced, twice = (backend.encode(text, add_special_tokens=False).ids for text in ("a", " a", "a a"))
        prefix = " " if twice != alone + alone and twice == alone + spaced else ""
        framed = backend.encode("a")
        inner = [k for k, is_added in enumerate(framed.special_tokens_mask) if not is_added]
        if not inner:
            raise ValueError(f"{subject} has a tokenizer that drops the word 'a'; choose another model")
        added = backend.get_added_tokens_decoder()
        reserved = sorted(k for k, token in added.items() if token.special or k >= vocabulary_size)
        # Byte-level tokenizers need no unknown token, and may have none.
        candidates = tokenizer.unk_token_id, *backend.encode(f"{prefix}?", add_special_tokens=False).ids, *alone
        unknown = next(k for k in candidates if k is not None and k < vocabulary_size)
        return cls(plain, prefix, (framed.ids[: inner[0]], framed.ids[inner[-1] + 1 :]), unknown, reserved, max_pieces)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_encode"}

    def ids(self, words: pa.Array) -> np.ndarray:
        """The pieces as [words, max_pieces], filled up with `NO_PIECE`."""
        coded = pc.utf8_slice_codeunits(words, 0, _MAX_CHARACTERS).dictionary_encode()
        distinct = coded.dictionary.to_pylist()
        table = np.full((len(distinct), self.max_pieces), NO_PIECE, np.int32)
        for row, pieces in zip(table, self._encode([self.prefix + word for word in distinct]), strict=True):
            row[: len(pieces)] = pieces[: self.max_pieces]
        # A Unigram or word-level vocabulary lists its special tokens, and so still finds them in a word.
        table[np.isin(table, self.reserved)] = self.unknown
        table[table[:, 0] == NO_PIECE, 0] = self.unknown
        return table[coded.indices.to_numpy()]

    @functools.cached_property
    def _encode(self) -> Callable[[list[str]], list[list[int]]]:
        return self.tokenizer.start(None, get_num_threads(), add_special_tokens=False)
