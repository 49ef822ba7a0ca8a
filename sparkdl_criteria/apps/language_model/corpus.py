"""A user's files as a DataFrame with a line of text in each row."""

from typing import NamedTuple

from pyspark.sql import Column, DataFrame, SparkSession, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import datasets, lines, word_rows
from sparkdl_criteria.apps.data.column_files import ColumnChoice
from sparkdl_criteria.apps.data.sources import FileFormat
from sparkdl_criteria.apps.data.spark_errors import reading
from sparkdl_criteria.spark.data import columns


class Corpus(NamedTuple):
    """All columns, and the name of the one that holds the text."""

    rows: DataFrame
    text_col: str

    @property
    def lines(self) -> DataFrame:
        """Only the text, as `text`."""
        return self.rows.select(text_column("", self.rows, self.text_col, "").alias("text"))


def text_column(owner: str, df: DataFrame, name: str, argument: str) -> Column:
    """The column of strings that a user has named."""
    column, field = columns.find(owner, df, argument, name)
    if not isinstance(field.dataType, types.StringType):
        listed = ", ".join(f"{column} ({dtype})" for column, dtype in df.dtypes)
        raise ValueError(f"{owner}: {argument} is {name!r}, expected one column of strings among {listed:.500}")
    return column


def read(
    spark: SparkSession, owner: str, path: str, text_col: str, encoding: str | None = None, keep_rows: bool = False
) -> Corpus:
    """The validated rows of a file, folder or glob. Text files give the columns `file` and `text`.

    Rows of one word each are joined into their sentences, unless `keep_rows` is set.
    """
    flag = text_flag(owner)
    choice = ColumnChoice(text_col if text_col.isdecimal() else None, words_flag=flag)
    dataset = datasets.read(spark, owner, path, FileFormat.TEXT, [text_col], encoding, choice)
    if dataset.source.format == FileFormat.CONLLU:
        return Corpus(dataset.rows.select(sql.array_join("words", " ").alias("text")), "text")
    if dataset.source.format == FileFormat.TEXT:
        return Corpus(dataset.rows, "text")
    text, field = text_column(owner, dataset.rows, text_col, flag), dataset.field(flag, text_col)
    if dataset.source.format == FileFormat.PARQUET:
        with reading(owner, path):
            lines.check(owner, dataset.located, sql.col(datasets.LOCATION)["file"], text)
    if keep_rows:
        return Corpus(dataset.rows, text_col)
    if (
        word_rows.usual_column(dataset, field)
        and (joined := word_rows.as_sentences(dataset, field, None)) is not dataset
    ):
        return Corpus(joined.rows.withColumn(text_col, sql.array_join(text, " ")), text_col)
    if text_col.lower() in ("word", "token"):
        print(f"Warning: each row of {path} is a line; if rows are words, call their sentence's column sentence_id")
    return Corpus(dataset.rows, text_col)


def text_flag(owner: str) -> str:
    """The flag by which this job names the column."""
    return "--input-col" if owner == "predict" else "--text-col"
