"""Tables with a word to a row, as tables with a sentence to a row."""

from pyspark.sql import Column, DataFrame, Window, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data.column_files import SENTENCES
from sparkdl_criteria.apps.data.sentence_files import LONGEST_SENTENCE
from sparkdl_criteria.apps.data.tables import PLACE, Field, Table
from sparkdl_criteria.spark.data.columns import quoted

FLAG = "--sentence-col"
# A list, or two words with a blank between them.
_SEVERAL = r"""^\s*(\[\s*["']|\[np\.|array\()|\S\s+\S"""


def as_sentences(table: Table, words: Field, sentence_col: str | None) -> Table:
    """`table` itself if its rows are sentences. Else each column becomes an array, apart from those of `sentence_col`.

    A sentence is a run of rows in a file that share a value in `sentence_col`, or have none after the first.
    """
    if sentence_col == "" or not isinstance(words.type, types.StringType):
        return table
    if sentence_col is None:
        rows, several = table.rows.agg(sql.count(words.column), sql.count_if(words.column.rlike(_SEVERAL))).collect()[0]
        sentence_col = usual_column(table, words)
        # Some words may hold a blank, as "New York" does.
        if rows < 2 or several > rows / (3 if sentence_col or words.name.lower() in ("word", "token") else 20):
            return table
        if sentence_col is None:
            raise ValueError(
                f"{table.source.owner}: {table.source.path} has one word to a row in {words.name}; pass {FLAG} with "
                f"the column that tells its sentences apart, among {table.rows.columns!r:.300}, or {FLAG} '' if each "
                "word stands alone. If blank lines tell them apart, save it with tabs and choose its columns by number"
            )
        print(f"Joining rows of one word into sentences by the column {sentence_col}", flush=True)
    names = [sentence_col] if table.has(sentence_col) else [name.strip() for name in sentence_col.split(",")]
    table.refuse(sql.when(words.column.isNull(), f"no word in {words.name}; fill it or drop the row"))
    return _grouped(table, [table.field(FLAG, name) for name in names])


def usual_column(table: Table, words: Field) -> str | None:
    """The sentence column that needs no flag, if there is one."""
    return next((name for name in SENTENCES if table.has(name) and name != words.name.lower()), None)


def _grouped(table: Table, keys: list[Field]) -> Table:
    file, row = sql.col(PLACE)["file"], sql.col(PLACE)["row"]
    in_order = Window.partitionBy(file).orderBy(row)
    filled = [sql.last(_unless_blank(key), True).over(in_order).alias(f"key{k}") for k, key in enumerate(keys)]
    key_names = {key.name.lower() for key in keys}
    others = [name for name in table.rows.columns if name.lower() not in key_names]
    cells = sql.struct(*(sql.col(quoted(name)).alias(f"cell{k}") for k, name in enumerate(others)))
    rows = table.placed.select(PLACE, sql.struct(*filled).alias("key"), cells.alias("cells"))
    starts = sql.when(~sql.col("key").eqNullSafe(sql.lag("key").over(in_order)), row)
    rows = rows.withColumn("start", starts).withColumn("start", sql.last("start", True).over(in_order)).cache()
    _check_runs(table, rows.groupBy(file.alias("file"), "start", "key").count(), keys)
    words = sql.array_sort(sql.collect_list(sql.struct(row, "cells")), lambda a, b: sql.sign(a.row - b.row).cast("int"))
    sentences = rows.groupBy(file.alias("file"), "start", "key").agg(words["cells"].alias("cells"))
    placed = sentences.orderBy("file", "start").select(
        *(sql.col(f"key.key{k}").alias(key.name) for k, key in enumerate(keys)),
        *(sql.col(f"cells.cell{k}").alias(name) for k, name in enumerate(others)),
        sql.struct("file", sql.col("start").alias("row")).alias(PLACE),
    )
    return Table(table.source, placed.cache().drop(PLACE), placed)


def _unless_blank(key: Field) -> Column:
    """pandas makes NaN of an empty cell among numbers."""
    return sql.when(~sql.trim(key.column.cast("string")).isin("", "NaN"), key.column)


def _check_runs(table: Table, runs: DataFrame, keys: list[Field]) -> None:
    names = ", ".join(key.name for key in keys)
    again = sql.row_number().over(Window.partitionBy("file", "key").orderBy("start")) > 1
    fault = (
        sql.when(sql.col(f"key.key{len(keys) - 1}").isNull(), f"no value in {names}, nor has a row before it; fill it")
        .when(sql.col("count") > LONGEST_SENTENCE, f"the same {names} as {LONGEST_SENTENCE:,} more; check {FLAG}")
        .when(
            again,
            f"the {names} of an earlier sentence; sort the rows by sentence and word, or if the numbers start anew "
            f"in each document, name both columns, as in {FLAG} document,sentence",
        )
    )
    places = runs.select(sql.struct("file", sql.col("start").alias("row")).alias(PLACE), fault.alias("fault"))
    Table(table.source, places, places).refuse(sql.col("fault"))
