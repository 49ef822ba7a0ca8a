"""Sentences from files, as arrays of `words` and `tags`."""

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import tables, values, word_rows
from sparkdl_criteria.apps.data.column_files import TAGS, WORDS, Choice
from sparkdl_criteria.apps.data.sentence_files import LONGEST_SENTENCE
from sparkdl_criteria.apps.data.sources import Kind


def read(
    spark: SparkSession,
    owner: str,
    path: str,
    words_col: str | None = None,
    tags_col: str | None = None,
    sentence_col: str | None = None,
    encoding: str | None = None,
) -> DataFrame:
    """The checked and cached sentences of a file, folder or glob."""
    wanted = [*([words_col] if words_col else WORDS), *([tags_col] if tags_col else TAGS)]
    table = tables.read(
        spark, owner, path, Kind.CONLLU, wanted, encoding, Choice(words_col, tags_col, sentences=sentence_col)
    )
    if table.source.kind == Kind.CONLLU:
        words_col = tags_col = None
        table.refuse(
            sql.when(sql.isnull("tags"), "words but no tags; add a column of them, or name it with --tags-col")
        )
    table = word_rows.as_sentences(table, table.field("--words-col", words_col, *WORDS), sentence_col)
    fields = table.field("--words-col", words_col, *WORDS), table.field("--tags-col", tags_col, *TAGS)
    words, tags = values.words(table, fields[0]), values.words(table, fields[1], may_be_numbers=True)
    counts = sql.size(words), sql.lit(fields[0].name), sql.size(tags), sql.lit(fields[1].name)
    uneven = sql.format_string("%d entries in %s and %d in %s, expected a tag for each word", *counts)
    faults = [fault_in(words, fields[0].name), fault_in(tags, fields[1].name), sql.when(counts[0] != counts[2], uneven)]
    if table.source.kind == Kind.CONLLU:
        place = sql.array_position(tags, "_")
        faults.append(sql.when(place > 0, sql.format_string("_ for the tag of word %d; tag it or drop it", place)))
    table.refuse(sql.coalesce(*faults))
    sentences = table.rows.select(words.alias("words"), tags.alias("tags"))
    sentences = sentences if table.source.kind == Kind.CONLLU else sentences.cache()
    if sentences.where(sql.size("words") > 0).isEmpty():
        raise ValueError(f"{owner}: {path} holds no words; check its column {fields[0].name}")
    return sentences


def fault_in(sentence: Column, name: str) -> Column:
    """What is wrong with an array of words or tags, for `Table.refuse`."""
    return sql.when(
        sentence.isNull() | sql.exists(sentence, sql.isnull), f"a null in {name}; fill it or drop the row"
    ).when(sql.size(sentence) > LONGEST_SENTENCE, f"more than {LONGEST_SENTENCE:,} entries in {name}; split it")
