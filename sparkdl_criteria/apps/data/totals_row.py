"""Noticing the row of totals that spreadsheets put below the data."""

from pyspark.sql import Column
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data.datasets import LOCATION, Dataset
from sparkdl_criteria.apps.data.numbers import TOTALS
from sparkdl_criteria.apps.data.sources import FileFormat
from sparkdl_criteria.apps.data.spark_errors import reading
from sparkdl_criteria.spark.data.columns import quoted

# A spreadsheet sums the exact numbers, but may export them rounded.
_TOLERANCE = 1e-3


def _has_name(texts: Column) -> Column:
    return sql.exists(texts, lambda text: text.rlike(TOTALS))


def warn(dataset: Dataset, numbers: list[Column]) -> None:
    """Print a warning if the last row of a CSV or JSON file is called a total, or has the sums of these columns."""
    if dataset.source.format not in (FileFormat.CSV, FileFormat.JSON):
        return
    dtypes = dataset.rows.select(*numbers).dtypes
    single = [
        column.cast("double")
        for column, (_, dtype) in zip(numbers, dtypes, strict=True)
        if dtype in ("double", "bigint")
    ]
    texts = sql.array(sql.lit(""), *(sql.col(quoted(name)) for name, dtype in dataset.rows.dtypes if dtype == "string"))
    cells = sql.struct(LOCATION, texts.alias("texts"), sql.array(*single).cast("array<double>").alias("numbers"))
    files = dataset.located.groupBy(sql.col(LOCATION)["file"]).agg(
        sql.max_by(cells, sql.col(LOCATION)["row"]).alias("last"),
        sql.array(*map(sql.sum, single)).cast("array<double>").alias("sums"),
        sql.count("*").alias("rows"),
        sql.count_if(_has_name(texts)).alias("named"),
    )
    # A class or a group may be called "average" too.
    is_named = _has_name(sql.col("last.texts")) & (sql.col("named") == 1)
    # The sum of all rows holds the last one twice.
    matches = sql.zip_with(
        "last.numbers", "sums", lambda last, total: sql.abs(total - 2 * last) < _TOLERANCE * sql.abs(last)
    )
    is_sum = (sql.col("rows") > 2) & (sql.size(matches) > 0) & sql.forall(matches, lambda match: match)
    with reading(dataset.source.owner, dataset.source.path):
        found = files.where(is_named | is_sum).select(f"last.{LOCATION}").orderBy(LOCATION).take(1)
    for (location,) in found:
        print(
            f"Warning: {dataset.describe(location)}, the last, looks like a row of totals, but is scored as data; "
            "if it is one, delete it",
            flush=True,
        )
