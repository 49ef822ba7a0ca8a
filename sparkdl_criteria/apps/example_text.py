"""Example data that needs no download: Python's documentation, in which a tagger restores case and punctuation."""

import re
from collections.abc import Iterator
from pydoc_data.topics import topics

_WORD = re.compile(r"(\w+(?:['\u2019.-]\w+)*)(\W*)")
_NOT_PROSE = re.compile(r">>>|::=|[-=*]{4}|^\s*\||^ {3,}\S.*[=(:]\s*$", re.MULTILINE)
_MIN_WORDS = 5


def prose() -> list[str]:
    """Each distinct paragraph that is not code or a table, on one line."""
    texts = (text for topic in topics.values() for text in topic.split("\n\n") if not _NOT_PROSE.search(text))
    return list(dict.fromkeys(" ".join(text.split()) for text in texts))


def paragraphs() -> Iterator[tuple[list[str], list[str]]]:
    """The `prose` as lower-case words, and tags such as "lower", "Capital" or "lower,"."""
    for text in prose():
        found = _WORD.findall(text)
        if len(found) >= _MIN_WORDS:
            yield [word.lower() for word, _ in found], [_tag(word, gap) for word, gap in found]


def _tag(word: str, gap: str) -> str:
    return ("Capital" if word[0].isupper() else "lower") + next((mark for mark in gap if mark in ",.:;"), "")
