"""A user's files as a DataFrame with a line of text in each row."""

from typing import NamedTuple

from pyspark.sql import Column, DataFrame, SparkSession, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import lines, tables, word_rows
from sparkdl_criteria.apps.data.column_files import Choice
from sparkdl_criteria.apps.data.sources import Kind, reading
from sparkdl_criteria.spark.data import columns


class Corpus(NamedTuple):
    """All columns, and the name of the one that holds the text."""

    table: DataFrame
    text_col: str

    @property
    def lines(self) -> DataFrame:
        """Only the text, as `text`."""
        return self.table.select(text_column("", self.table, self.text_col, "").alias("text"))


def text_column(owner: str, df: DataFrame, name: str, argument: str) -> Column:
    """The column of strings that a user has named."""
    column, field = columns.find(owner, df, argument, name)
    if not isinstance(field.dataType, types.StringType):
        listed = ", ".join(f"{column} ({kind})" for column, kind in df.dtypes)
        raise ValueError(f"{owner}: {argument} is {name!r}, expected one column of strings among {listed:.500}")
    return column


def read(spark: SparkSession, owner: str, path: str, text_col: str, encoding: str | None = None) -> Corpus:
    """The checked rows of a file, folder or glob. Text files give the columns `file` and `text`."""
    flag = text_flag(owner)
    choice = Choice(text_col if text_col.isdecimal() else None, words_flag=flag)
    table = tables.read(spark, owner, path, Kind.TEXT, [text_col], encoding, choice)
    if table.source.kind == Kind.CONLLU:
        return Corpus(table.rows.select(sql.array_join("words", " ").alias("text")), "text")
    if table.source.kind == Kind.TEXT:
        return Corpus(table.rows, "text")
    text, field = text_column(owner, table.rows, text_col, flag), table.field(flag, text_col)
    if table.source.kind == Kind.PARQUET:
        with reading(owner, path):
            lines.check(owner, table.placed, sql.col(tables.PLACE)["file"], text)
    if word_rows.usual_column(table, field) and (joined := word_rows.as_sentences(table, field, None)) is not table:
        return Corpus(joined.rows.withColumn(text_col, sql.array_join(text, " ")), text_col)
    if text_col.lower() in ("word", "token"):
        print(f"Warning: each row of {path} is a line; if rows are words, call their sentence's column sentence_id")
    return Corpus(table.rows, text_col)


def text_flag(owner: str) -> str:
    """The flag by which this job names the column."""
    return "--input-col" if owner == "predict" else "--text-col"
