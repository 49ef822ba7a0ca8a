"""Grouping tabular data with one word per row into one sentence per row."""

from pyspark.sql import Column, DataFrame, Window, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data.column_files import SENTENCES
from sparkdl_criteria.apps.data.datasets import LOCATION, Dataset, Field
from sparkdl_criteria.apps.data.sentence_files import MAX_SENTENCE_WORDS
from sparkdl_criteria.spark.cluster.sessions import cached
from sparkdl_criteria.spark.data.columns import quoted

FLAG = "--sentence-col"
# Matches a cell with several words: a list, or words with a space between them.
_SEVERAL = r"""^\s*(\[\s*["']|\[np\.|array\()|\S\s+\S"""


def as_sentences(dataset: Dataset, words: Field, sentence_col: str | None) -> Dataset:
    """`dataset` itself if its rows are sentences. Otherwise each column but `sentence_col` becomes an array.

    A sentence is a run of rows in a file that share a value in `sentence_col`, or have none after the first.
    """
    if sentence_col == "" or not isinstance(words.type, types.StringType):
        return dataset
    if sentence_col is None:
        rows, several = dataset.rows.agg(sql.count(words.column), sql.count_if(words.column.rlike(_SEVERAL))).collect()[
            0
        ]
        sentence_col = usual_column(dataset, words)
        # Some words may hold a space, as "New York" does.
        if rows < 2 or several > rows / (3 if sentence_col or words.name.lower() in ("word", "token") else 20):
            return dataset
        if sentence_col is None:
            raise ValueError(
                f"{dataset.source.owner}: {dataset.source.path} has one word to a row in {words.name}; pass {FLAG} "
                f"with the column that tells its sentences apart, among {dataset.rows.columns!r:.300}, or {FLAG} '' "
                "if each word stands alone. If blank lines tell them apart, save it with tabs and choose its columns "
                "by number"
            )
        print(f"Joining rows of one word into sentences by the column {sentence_col}", flush=True)
    names = [sentence_col] if dataset.has(sentence_col) else [name.strip() for name in sentence_col.split(",")]
    dataset.reject(sql.when(words.column.isNull(), f"no word in {words.name}; fill it or drop the row"))
    return _grouped(dataset, [dataset.field(FLAG, name) for name in names])


def usual_column(dataset: Dataset, words: Field) -> str | None:
    """The sentence column, if there is one with a usual name."""
    return next((name for name in SENTENCES if dataset.has(name) and name != words.name.lower()), None)


def _grouped(dataset: Dataset, keys: list[Field]) -> Dataset:
    file, row = sql.col(LOCATION)["file"], sql.col(LOCATION)["row"]
    in_order = Window.partitionBy(file).orderBy(row)
    filled = [sql.last(_unless_blank(key), True).over(in_order).alias(f"key{k}") for k, key in enumerate(keys)]
    key_names = {key.name.lower() for key in keys}
    others = [name for name in dataset.rows.columns if name.lower() not in key_names]
    cells = sql.struct(*(sql.col(quoted(name)).alias(f"cell{k}") for k, name in enumerate(others)))
    rows = dataset.located.select(LOCATION, sql.struct(*filled).alias("key"), cells.alias("cells"))
    starts = sql.when(~sql.col("key").eqNullSafe(sql.lag("key").over(in_order)), row)
    rows = cached(rows.withColumn("start", starts).withColumn("start", sql.last("start", True).over(in_order)))
    _check_runs(dataset, rows.groupBy(file.alias("file"), "start", "key").count(), keys)
    words = sql.array_sort(sql.collect_list(sql.struct(row, "cells")), lambda a, b: sql.sign(a.row - b.row).cast("int"))
    sentences = rows.groupBy(file.alias("file"), "start", "key").agg(words["cells"].alias("cells"))
    located = sentences.orderBy("file", "start").select(
        *(sql.col(f"key.key{k}").alias(key.name) for k, key in enumerate(keys)),
        *(sql.col(f"cells.cell{k}").alias(name) for k, name in enumerate(others)),
        sql.struct("file", sql.col("start").alias("row")).alias(LOCATION),
    )
    return Dataset(dataset.source, cached(located).drop(LOCATION), located)


def _unless_blank(key: Field) -> Column:
    """pandas makes NaN of an empty cell among numbers."""
    return sql.when(~sql.trim(key.column.cast("string")).isin("", "NaN"), key.column)


def _check_runs(dataset: Dataset, runs: DataFrame, keys: list[Field]) -> None:
    names = ", ".join(key.name for key in keys)
    again = sql.row_number().over(Window.partitionBy("file", "key").orderBy("start")) > 1
    problem = (
        sql.when(sql.col(f"key.key{len(keys) - 1}").isNull(), f"no value in {names}, nor has a row before it; fill it")
        .when(sql.col("count") > MAX_SENTENCE_WORDS, f"the same {names} as {MAX_SENTENCE_WORDS:,} more; check {FLAG}")
        .when(
            again,
            f"the {names} of an earlier sentence; sort the rows by sentence and word, or if the numbers start anew "
            f"in each document, name both columns, as in {FLAG} document,sentence",
        )
    )
    locations = runs.select(sql.struct("file", sql.col("start").alias("row")).alias(LOCATION), problem.alias("problem"))
    Dataset(dataset.source, locations, locations).reject(sql.col("problem"))
