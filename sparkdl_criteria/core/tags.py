"""Tags that mark spans of words, in the schemes BIO and BIOES (also written BILOU)."""

from __future__ import annotations

_PREFIXES = {"B": "B", "I": "I", "E": "E", "S": "S", "L": "E", "U": "S"}


def split_tag(tag: str) -> tuple[str, str]:
    """Returns the prefix and the type of a tag: ("B", "PER") for "B-PER", and ("O", "") for "O".

    The prefix is one of B, I, E, S and O; BILOU's L and U are read as E and S. A prefix alone, as in chunking and
    word segmentation, has the type "".
    """
    if tag == "O":
        return "O", ""
    if isinstance(tag, str) and tag[:1] in _PREFIXES and (len(tag) == 1 or (tag[1] in "-_" and len(tag) > 2)):
        return _PREFIXES[tag[0]], str(tag[2:])
    raise ValueError(f"{tag!r} is not a tag of BIO, BIOES or BILOU, expected 'O' or one such as 'B-PER' or 'I-PER'")
