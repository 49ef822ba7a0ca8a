"""Example data that needs no download: Python's documentation, in which a tagger restores case and punctuation."""

import re
from collections.abc import Iterator
from pydoc_data.topics import topics

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

_WORD = re.compile(r"(\w+(?:['\u2019.-]\w+)*)(\W*)")
_NOT_PROSE = re.compile(r">>>|::=|[-=*]{4}|^\s*\||^ {3,}\S.*[=(:]\s*$", re.MULTILINE)
_MIN_WORDS, _PARTITIONS = 5, 2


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
    return _frame(spark, prose())


def sentences(spark: SparkSession) -> DataFrame:
    """The `paragraphs` as the columns `words` and `tags`."""
    rows = _frame(spark, ["\t".join(map(" ".join, pair)) for pair in paragraphs()])
    words, tags = (sql.split(sql.substring_index("text", "\t", side), " ") for side in (1, -1))
    return rows.select(words.alias("words"), tags.alias("tags"))


def _frame(spark: SparkSession, texts: list[str]) -> DataFrame:
    """The texts travel as one constant. `createDataFrame` would start Python workers of its own to read them."""
    text = sql.split(sql.lit("\n".join(texts)), "\n")[sql.col("id")]
    return spark.range(0, len(texts), 1, _PARTITIONS).select(text.alias("text"))


def _tag(word: str, gap: str) -> str:
    return ("Capital" if word[0].isupper() else "lower") + next((mark for mark in gap if mark in ",.:;"), "")
