"""Example data that needs no download: Python's documentation, in which a tagger restores case and punctuation."""

import re
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics

from pyspark.sql import DataFrame, SparkSession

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


def lines(spark: SparkSession) -> DataFrame:
    """The `prose` as the column `text`."""
    return _frame(spark, [(text,) for text in prose()], "text string")


def sentences(spark: SparkSession) -> DataFrame:
    """The `paragraphs` as the columns `words` and `tags`."""
    return _frame(spark, list(paragraphs()), "words array<string>, tags array<string>")


def _frame(spark: SparkSession, rows: Sequence[tuple[object, ...]], schema: str) -> DataFrame:
    """Where Spark takes a pandas frame through Arrow, the JVM keeps it. A list needs Python workers in each pass."""
    import pandas as pd  # It is slow to import, and `--help` needs none.

    return spark.createDataFrame(pd.DataFrame(rows, dtype=object), schema)


def _tag(word: str, gap: str) -> str:
    return ("Capital" if word[0].isupper() else "lower") + next((mark for mark in gap if mark in ",.:;"), "")
