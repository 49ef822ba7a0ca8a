"""Files of a recommender's events: a user, an item, and perhaps a rating and a time."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pyspark.sql import Column, DataFrame, SparkSession, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import datasets, delimited
from sparkdl_criteria.apps.data.datasets import Dataset, Field
from sparkdl_criteria.apps.data.messages import printable
from sparkdl_criteria.apps.data.numbers import NumberFormat, remedy_in_file
from sparkdl_criteria.apps.data.sources import FileFormat, Source
from sparkdl_criteria.spark.cluster.settings import set_default


def _with_id(*stems: str) -> tuple[str, ...]:
    return tuple(stem + ending for stem in stems for ending in ("_id", "id", " id", "-id", ""))


#: For each role, the names that its column may have without a flag, in the order of preference.
_USUAL = {
    "user": (*_with_id("user", "customer", "visitor", "reviewer"), "uid"),
    "item": (*_with_id("item", "movie", "product", "book", "article", "song", "track"), "iid", "asin", "isbn"),
    "rating": ("rating", "ratings", "stars", "score"),
    "time": ("timestamp", "time", "datetime", "date", "event_time", "created_at", "ts"),
}
_REQUIRED = "user", "item"
_LIST_THEM = "list all its columns in their order, as in --columns"
# Doubles above this skip whole numbers, so an id may have been rounded.
_EXACT_DOUBLES, _EXACT_FLOATS = 2**53, 2**24
_MAX_RATING = 1e30
# How they look in a file without a header. A time is a date, or counts from 1970.
_RATING, _TIME = re.compile(r"-?\d{1,3}([.,]\d+)?"), re.compile(r"\d{8,}(\.\d+)?|\d+[-/.]\d+[-/.]\d+([ T].*)?")


class Layout(NamedTuple):
    """The flags that say how the files are written."""

    #: For each role to read, the name of its column, or None for a usual one.
    chosen: dict[str, str | None]
    #: The names of the columns, if the files are CSV without a header.
    names: Sequence[str] | None = None
    encoding: str | None = None
    number_format: NumberFormat = NumberFormat()
    time_format: str | None = None


class _Parsed(NamedTuple):
    #: Null where the cell is bad.
    value: Column
    #: What to say of the text of a bad cell, which is empty for a null.
    expected: Callable[[str], str]


def read(spark: SparkSession, owner: str, path: str, layout: Layout) -> DataFrame:
    """The checked columns of the chosen roles that the files have. Ids are strings, and a time is any number."""
    dataset, columns = checked_columns(spark, owner, path, layout)
    return dataset.rows.select(*(column.alias(role) for role, column in columns.items()))


def has_items(dataset: Dataset) -> bool:
    """Whether a column has one of the usual names for items."""
    return any(map(dataset.has, _USUAL["item"]))


def checked_columns(spark: SparkSession, owner: str, path: str, layout: Layout) -> tuple[Dataset, dict[str, Column]]:
    """The files' rows as they are, and the expressions that `read` selects from them."""
    dataset = _dataset(spark, owner, path, layout)
    fields = {role: field for role, name in layout.chosen.items() if (field := _field(dataset, role, name))}
    if len({field.name.lower() for field in fields.values()}) < len(fields):
        found = ", ".join(f"the {role} is {field.name}" for role, field in fields.items())
        raise ValueError(f"{owner}: in {path} {found}; give each its own column with the flags that end in -col")
    parsers = {"rating": _rating, "time": _time}
    parsed = {role: parsers.get(role, _id)(dataset, field, layout) for role, field in fields.items()}

    def describe(problem: str) -> str:
        role, _, text = problem.partition(" ")
        return f"{repr(text) if text else 'nothing'} in {fields[role].name}, expected {parsed[role].expected(text)}"

    cells = {role: sql.trim(field.column.cast("string")).substr(1, 60) for role, field in fields.items()}
    problems = (sql.when(parsed[role].value.isNull(), sql.concat_ws(" ", sql.lit(role), cells[role])) for role in cells)
    dataset.reject(sql.coalesce(*problems), describe)
    found = ", ".join(f"{role}s in {printable(field.name)}" for role, field in fields.items())
    print(f"Reading {path} with {found}", flush=True)
    return dataset, {role: column.value for role, column in parsed.items()}


def _dataset(spark: SparkSession, owner: str, path: str, layout: Layout) -> Dataset:
    wanted = [name for role, given in layout.chosen.items() for name in ([given] if given else _USUAL[role])]
    if layout.names is not None and len(set(map(str.lower, layout.names)) - {""}) < len(layout.names):
        raise ValueError(f"{owner}: --columns is {','.join(layout.names)!r:.200}, expected a different name for each")
    read_with = functools.partial(datasets.read, spark, owner, path, FileFormat.CSV, wanted, layout.encoding)

    # A row of data could pass for a header with such a name.
    numbered = [role for role, given in layout.chosen.items() if given and given.isdecimal()]
    if numbered and Source.find(spark, owner, path, FileFormat.CSV).format == FileFormat.CSV:
        raise ValueError(
            f"{owner}: --{numbered[0]}-col is {layout.chosen[numbered[0]]}, expected the name of a column; "
            f"if {path} has no header, leave that flag out and {_LIST_THEM} {','.join(layout.chosen)}"
        )
    try:
        return read_with(names=layout.names)
    except delimited.NoHeader as error:
        if any(layout.chosen.values()) or not (names := _usual_order(error.first_row)):
            flags = " and ".join(f"--{role}-col" for role in layout.chosen if role in _REQUIRED)
            example = [layout.chosen.get(role) or role for role in _USUAL][: len(error.first_row) or 1]
            raise ValueError(
                f"{owner}: {path} starts with {error.first_line!r:.200}, expected a header with the column "
                f"{layout.chosen['user'] or 'user or user_id'}; pass {flags} for other names, or if it has no header, "
                f"{_LIST_THEM} {','.join(example)}"
            ) from None
    print(f"{path} has no header, so it is read as with --columns {','.join(names)}", flush=True)
    return read_with(names=names)


def _usual_order(row: list[str]) -> list[str] | None:
    """The columns of a row in MovieLens's order, or None if it may be a header, a title or in another order."""
    if not (row and all(row)):
        return None
    if len(row) <= len(_REQUIRED):
        # Such an id has no space, which tells it from a title such as "Sales 2024".
        return list(_REQUIRED[: len(row)]) if all(re.fullmatch(r"\S*\d\S*", cell) for cell in row) else None
    roles = ["time" if _TIME.fullmatch(cell) else "rating" if _RATING.fullmatch(cell) else "" for cell in row[2:]]
    return [*_REQUIRED, *roles] if roles in (["rating"], ["time"], ["rating", "time"]) else None


def _field(dataset: Dataset, role: str, given: str | None) -> Field | None:
    owner, path, flag = dataset.source.owner, dataset.source.path, f"--{role}-col"
    if name := given or next(filter(dataset.has, _USUAL[role]), None):
        field = dataset.field(flag, name)
        if not isinstance(field.type, types.AtomicType):
            raise ValueError(
                f"{owner}: the column {name} of {path} is {field.type.simpleString():.60}, expected one {role} in each "
                f"row; write a row for each event, or choose another column with {flag}"
            )
        return field._replace(name=next((own for own in dataset.rows.columns if own.lower() == name.lower()), name))
    if role in _REQUIRED:
        raise ValueError(
            f"{owner}: {path} has the columns {dataset.rows.columns!r:.500}; expected {role} or {role}_id, "
            f"or another name with {flag}"
            + f"; if those are values, {_LIST_THEM} user,item"
            * (dataset.source.format == FileFormat.CSV)
        )
    return None


def _id(dataset: Dataset, field: Field, layout: Layout) -> _Parsed:
    missing = "an id; fill it or drop the row"
    if isinstance(field.type, types.FloatType | types.DoubleType):  # As pandas stores integers that once had a gap.
        limit = _EXACT_FLOATS if isinstance(field.type, types.FloatType) else _EXACT_DOUBLES
        whole = sql.when((sql.abs(field.column) < limit) & (field.column % 1 == 0), field.column.cast("long"))
        inexact = "an id, which a float cannot hold exactly; store the column as strings"
        return _Parsed(whole.cast("string"), lambda text: inexact if text else missing)
    text = field.column.cast("string")
    return _Parsed(sql.when(sql.trim(text) != "", text), lambda _: missing)


def _rating(dataset: Dataset, field: Field, layout: Layout) -> _Parsed:
    def expected(text: str) -> str:
        remedy = layout.number_format.remedy(text) if text.lower().strip("+-")[:3] not in ("nan", "inf") else None
        remedy = remedy or remedy_in_file(text) or "replace it by a number"
        return f"a finite number; {remedy}; to learn from the events alone, pass --implicit"

    is_number = isinstance(field.type, types.NumericType)
    number = field.column.cast("double") if is_number else layout.number_format.read(field.column.cast("string"))
    return _Parsed(sql.when(sql.abs(number) < _MAX_RATING, number.cast("float")), expected)


def _time(dataset: Dataset, field: Field, layout: Layout) -> _Parsed:
    def expected(text: str) -> str:
        if not text:
            return "a time; fill it, or pass --time-col '' to do without times"
        if layout.time_format:
            return f"a time in the --time-format {layout.time_format}"
        remedy = layout.number_format.remedy(text) or "pass its pattern, as in --time-format 'd/M/yyyy H:mm'"
        return f"a number or a date such as 2024-01-31 or 2024-01-31 18:30:00; {remedy}"

    text = field.column.cast("string")
    if isinstance(field.type, types.DateType | types.TimestampType | types.TimestampNTZType):
        time = field.column.cast("timestamp").cast("double")
    elif layout.time_format:
        # Otherwise Spark raises for a text that only its old parser would read.
        set_default(dataset.source.spark, "spark.sql.legacy.timeParserPolicy", "CORRECTED")
        time = sql.try_to_timestamp(text, sql.lit(layout.time_format)).cast("double")
    elif isinstance(field.type, types.NumericType):
        time = field.column.cast("double")
    else:
        time = sql.coalesce(layout.number_format.read(text), sql.try_to_timestamp(text).cast("double"))
    return _Parsed(sql.when(~sql.isnan(time), time), expected)
