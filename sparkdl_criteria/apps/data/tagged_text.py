"""Sentences from files, as arrays of `words` and `tags`."""

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import datasets, values, word_rows
from sparkdl_criteria.apps.data.column_files import TAGS, WORDS, ColumnChoice
from sparkdl_criteria.apps.data.sentence_files import MAX_SENTENCE_WORDS
from sparkdl_criteria.apps.data.sources import FileFormat
from sparkdl_criteria.spark.cluster.sessions import cached


def read(
    spark: SparkSession,
    owner: str,
    path: str,
    words_col: str | None = None,
    tags_col: str | None = None,
    sentence_col: str | None = None,
    encoding: str | None = None,
) -> DataFrame:
    """The validated and cached sentences of a file, folder or glob."""
    wanted = [*([words_col] if words_col else WORDS), *([tags_col] if tags_col else TAGS)]
    dataset = datasets.read(
        spark,
        owner,
        path,
        FileFormat.CONLLU,
        wanted,
        encoding,
        ColumnChoice(words_col, tags_col, sentences=sentence_col),
    )
    if dataset.source.format == FileFormat.CONLLU:
        words_col = tags_col = None
        dataset.reject(
            sql.when(sql.isnull("tags"), "words but no tags; add a column of them, or name it with --tags-col")
        )
    dataset = word_rows.as_sentences(dataset, dataset.field("--words-col", words_col, *WORDS), sentence_col)
    fields = dataset.field("--words-col", words_col, *WORDS), dataset.field("--tags-col", tags_col, *TAGS)
    words, tags = values.words(dataset, fields[0]), values.words(dataset, fields[1], may_be_numbers=True)
    counts = sql.size(words), sql.lit(fields[0].name), sql.size(tags), sql.lit(fields[1].name)
    uneven = sql.format_string("%d entries in %s and %d in %s, expected a tag for each word", *counts)
    problems = [
        problem_in(words, fields[0].name),
        problem_in(tags, fields[1].name),
        sql.when(counts[0] != counts[2], uneven),
    ]
    if dataset.source.format == FileFormat.CONLLU:
        position = sql.array_position(tags, "_")
        problems.append(
            sql.when(position > 0, sql.format_string("_ for the tag of word %d; tag it or drop it", position))
        )
    dataset.reject(sql.coalesce(*problems))
    sentences = dataset.rows.select(words.alias("words"), tags.alias("tags"))
    sentences = sentences if dataset.source.format == FileFormat.CONLLU else cached(sentences)
    if sentences.where(sql.size("words") > 0).isEmpty():
        raise ValueError(f"{owner}: {path} holds no words; check its column {fields[0].name}")
    return sentences


def problem_in(sentence: Column, name: str) -> Column:
    """What is wrong with an array of words or tags, for `Dataset.reject`."""
    return sql.when(
        sentence.isNull() | sql.exists(sentence, sql.isnull), f"a null in {name}; fill it or drop the row"
    ).when(sql.size(sentence) > MAX_SENTENCE_WORDS, f"more than {MAX_SENTENCE_WORDS:,} entries in {name}; split it")
