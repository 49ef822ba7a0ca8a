"""Noticing whether a corpus's tags mark spans, as those of BIO, IOB1, BIOES and BILOU do."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.tag_counts import NO_TAG
from sparkdl_criteria.core.tags import split_tag
from sparkdl_criteria.core.warn import warn


def prefix_of(tag: str) -> str | None:
    """B, I, E, S or O, or None for a tag of no scheme."""
    try:
        return split_tag(tag)[0]
    except ValueError:
        return None


def marks_spans(tags: list[str]) -> bool:
    """Whether all tags are of a scheme. Bare letters such as S and E alone are more likely the names of classes."""
    prefixes = set(map(prefix_of, tags))
    return None not in prefixes and (bool(prefixes & {"B", "I"}) or any(len(tag) > 1 for tag in tags))


def warn_of_strays(owner: str, tags: list[str]) -> None:
    """One misspelt tag would otherwise turn off the entities without a word."""
    strays = [tag for tag in tags if prefix_of(tag) is None]
    if strays and sum(prefix_of(tag) is not None and len(tag) > 1 for tag in tags) > len(strays):
        warn(
            f"{owner}: most tags mark entities, but not {strays[:5]!r:.200}, so no entities are scored or predicted; "
            "spell each tag as 'O' or like 'B-PER'"
        )


def opens_with_inside(sentences: DataFrame) -> bool:
    """Whether most spans that follow an O or begin a sentence open with I, as in IOB1. BIO would forbid that."""
    before = sql.concat(sql.array(sql.lit("O")), "tags")
    pairs = sentences.select(sql.inline(sql.arrays_zip(before, "tags"))).toDF("before", "tag")
    openings = pairs.where((pairs.before == "O") & ~pairs.tag.isin("O", NO_TAG))
    return (openings.agg(sql.avg(openings.tag.startswith("I").cast("double"))).collect()[0][0] or 0) > 0.5
