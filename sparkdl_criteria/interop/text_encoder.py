"""A Hugging Face tokenizer as plain data, which the `tokenizers` library runs without transformers or a hub."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.interop.api import require

# transformers gives a tokenizer whose model states no limit the length 1e30.
_NO_LIMIT = 2**31


class TextEncoder(NamedTuple):
    """All that decides the ids of a text."""

    #: The bytes of a `tokenizer.json`, without padding or truncation.
    definition: np.ndarray
    #: The most ids that the model takes, or None.
    model_max_length: int | None
    #: The end of a long text that is cut off: "left" or "right".
    truncation_side: str
    #: Whether "[SEP]" and its like within a text are read as ordinary characters.
    split_special_tokens: bool
    #: The number of ids that are added around a text.
    special_tokens: int

    @classmethod
    def of(cls, owner: str, tokenizer: Any) -> "TextEncoder":
        """A snapshot of a tokenizer of transformers."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            found = repr(tokenizer) if isinstance(tokenizer, str) else f"a {type(tokenizer).__name__}"
            raise TypeError(
                f"{owner}: tokenizer is {found:.100}, expected one that the tokenizers library backs (is_fast); "
                "pass AutoTokenizer.from_pretrained(name), for a model that has a tokenizer.json"
            )
        try:
            backend = _parse(tokenizer.backend_tokenizer.to_str())
        except Exception as error:  # The library has no narrower type.
            raise TypeError(
                f"{owner}: this {type(tokenizer).__name__} cannot be stored as data ({error}); call it in a UDF"
            ) from None
        # These are left over from the tokenizer's last call, or from the training of its model.
        backend.no_padding()
        backend.no_truncation()
        return cls(
            np.frombuffer(backend.to_str().encode(), np.uint8),
            int(tokenizer.model_max_length) if tokenizer.model_max_length < _NO_LIMIT else None,
            tokenizer.truncation_side,
            bool(tokenizer.split_special_tokens),
            backend.num_special_tokens_to_add(False),
        )

    def backend(self) -> Any:
        """A new `tokenizers.Tokenizer`."""
        backend = _parse(self.definition.tobytes().decode())
        backend.encode_special_tokens = self.split_special_tokens
        return backend

    def start(
        self, max_length: int | None, threads: int, add_special_tokens: bool = True
    ) -> Callable[[list[str]], list[list[int]]]:
        """A function from texts to their ids. Only the first call in a process decides the number of threads."""
        os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
        backend = self.backend()
        if max_length is not None:
            backend.enable_truncation(max_length, direction=self.truncation_side)
        return lambda texts: [
            encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        ]


def _parse(definition: str) -> Any:
    try:
        from tokenizers import Tokenizer
    except ModuleNotFoundError:
        # This names the extra. If transformers is there without its dependency, the first error stands.
        require("HuggingFaceTokenizer", "transformers")
        raise
    return Tokenizer.from_str(definition)
