"""Noticing the row of totals that spreadsheets put below the data."""

from pyspark.sql import Column
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data.numbers import TOTALS
from sparkdl_criteria.apps.data.sources import Kind, reading
from sparkdl_criteria.apps.data.tables import PLACE, Table
from sparkdl_criteria.spark.data.columns import quoted

# A spreadsheet adds the numbers that it holds, and may show them rounded.
_TOLERANCE = 1e-3


def _has_name(texts: Column) -> Column:
    return sql.exists(texts, lambda text: text.rlike(TOTALS))


def warn(table: Table, numbers: list[Column]) -> None:
    """Print a warning if the last row of a CSV or JSON file is called a total, or has the sums of these columns."""
    if table.source.kind not in (Kind.CSV, Kind.JSON):
        return
    kinds = table.rows.select(*numbers).dtypes
    single = [
        column.cast("double") for column, (_, kind) in zip(numbers, kinds, strict=True) if kind in ("double", "bigint")
    ]
    texts = sql.array(sql.lit(""), *(sql.col(quoted(name)) for name, kind in table.rows.dtypes if kind == "string"))
    cells = sql.struct(PLACE, texts.alias("texts"), sql.array(*single).cast("array<double>").alias("numbers"))
    files = table.placed.groupBy(sql.col(PLACE)["file"]).agg(
        sql.max_by(cells, sql.col(PLACE)["row"]).alias("last"),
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
    with reading(table.source.owner, table.source.path):
        found = files.where(is_named | is_sum).select(f"last.{PLACE}").orderBy(PLACE).take(1)
    for (place,) in found:
        print(
            f"Warning: {table.describe(place)}, the last, looks like a row of totals, but is scored as data; "
            "if it is one, delete it",
            flush=True,
        )
