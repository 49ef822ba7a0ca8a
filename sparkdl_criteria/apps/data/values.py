"""Parsing string columns, as CSV has them, into numbers and lists."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pyspark.sql import Column, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data.datasets import Dataset, Field
from sparkdl_criteria.apps.data.numbers import POINT_MAY_GROUP, NumberFormat, remedy_in_file
from sparkdl_criteria.apps.data.sources import FileFormat
from sparkdl_criteria.spark.data import columns

_LIST_OF_STRINGS, _LIST_OF_INTEGERS = r"""^\s*\[\s*(["']|\]\s*$)""", r"^\s*\[[\d\s,-]*\]\s*$"
_SAMPLED_ROWS = 100
# In [0,5 1,5] and [1,200, 950], something else stands between the numbers, so a bare comma is a part of one.
_COMMA_IN_NUMBER, _COMMA = r"""^(?=[^'"]*$)(?=.*\d,\d).*\d(,?\s+|;\s*)-?\d""", "_comma_"
_HAS_CALLS = r"^[\s\[]*(array\(|tensor\()|(^|[\[,]\s*)np\.\w+[(_]"
_QUOTED = r"""'[^'\\]*+(?:\\.[^'\\]*+)*+'|"[^"\\]*+(?:\\.[^"\\]*+)*+\""""
_KEYWORDS = r"(?:,\s*\w+=(?:\([^()]*\)|'[^']*'|[^,()]+))*"
#: What to replace by its one group, outside quotes.
_CALLS = (
    rf"np\.\w+\(({_QUOTED}|[^()]*)\)",  # np.float32(1.5), np.str_('a')
    r"np\.(True|False)_",
    rf"tensor\(([-+\w.]+){_KEYWORDS}\)",
    r"\b(?:array|tensor)\((\[)",  # The start and the end of array([1., 2.], dtype=float32)
    rf"(\]){_KEYWORDS}\)",
)


class Strings(NamedTuple):
    """A column of strings inside `depth` levels of arrays."""

    column: Column
    depth: int

    @classmethod
    def of(cls, dataset: Dataset, field: Field) -> "Strings":
        """A text that starts with brackets is taken as a list."""
        element, depth = columns.element_of(field.type)
        if depth or not isinstance(element, types.StringType):
            return cls(field.column.cast(columns.nested(types.StringType(), depth)), depth)
        text = _without_calls(field.column)
        brackets = sql.regexp_replace(sql.regexp_extract(text, r"^[\s\[]*", 0), r"\s", "")
        marks = sql.length(brackets).alias("depth"), text.rlike(_COMMA_IN_NUMBER).alias("comma")
        sample = dataset.rows.select(*marks).dropna().take(_SAMPLED_ROWS)
        if not (depth := min(max((row[0] for row in sample), default=0), 8)):
            return cls(text, 0)
        if any(row[1] for row in sample):
            hidden = sql.translate(sql.regexp_replace(text, r"(?<=\d),(?=\d)", _COMMA), ";", ",")
            parsed = map_elements(_parsed(hidden, depth), depth, lambda cell: sql.regexp_replace(cell, _COMMA, ","))
        else:
            parsed = _parsed(text, depth)
        dataset.reject(
            sql.when(field.column.isNotNull() & parsed.isNull(), field.column.substr(1, 2000)),
            _no_list(field, "a list"),
        )
        return cls(parsed, depth)

    def converted(
        self, dataset: Dataset, field: Field, convert: Callable[[Column], Column], expected: Callable[[str], str]
    ) -> Column:
        """Apply `convert` to each string. If it gives null for one, raise for that row with what was `expected`."""
        first = sql.get(sql.filter(self.flat, lambda text: text.isNotNull() & convert(text).isNull()), 0)
        dataset.reject(first.substr(1, 60), lambda text: f"'{text}' in {field.name}, expected {expected(text)}")
        return map_elements(self.column, self.depth, convert)

    @property
    def flat(self) -> Column:
        """All strings of a row in one array."""
        flat = sql.array(self.column)
        for _ in range(self.depth):
            flat = sql.flatten(flat)
        return flat


def numbers(
    dataset: Dataset, field: Field, number_format: NumberFormat | None = None, names_advice: str = ""
) -> Column:
    """The column, parsed into numbers if it holds text. Nulls stay, for the job to report.

    `number_format` is None for a job that has no flags for it. `names_advice` is given if a cell holds a word.
    """
    if not isinstance(columns.element_of(field.type)[0], types.StringType):
        return field.column

    def expected(text: str) -> str:
        example = "1234,5" if number_format and number_format.decimal_comma else "1234.5"
        remedy = (number_format and number_format.remedy(text)) or remedy_in_file(text)
        return f"a number such as {example}; {remedy or names_advice or 'replace each word by a number, as yes by 1'}"

    strings = Strings.of(dataset, field)
    converted = strings.converted(dataset, field, (number_format or NumberFormat()).read, expected)
    if (
        dataset.source.format == FileFormat.CSV
        and number_format
        and not (number_format.decimal_comma or number_format.thousands)
    ):
        _warn_of_points(dataset, field, strings)
    return converted


def _warn_of_points(dataset: Dataset, field: Field, strings: Strings) -> None:
    """Warn if some of the first numbers have three decimals and all others none: the point may mark thousands."""
    rows = (
        dataset.rows.select(sql.slice(strings.flat, 1, _SAMPLED_ROWS).alias("texts")).dropna().take(10 * _SAMPLED_ROWS)
    )
    texts = [text for row in rows for text in row[0] if text and re.search(r"\d", text)]
    pointed = [text for text in texts if "." in text]
    if 0 < len(pointed) < len(texts) and all(map(POINT_MAY_GROUP.fullmatch, pointed)):
        print(
            f"Warning: in {field.name}, a number such as 1.200 is read as 1.2; "
            "if it is 1200, pass --decimal-comma --thousands",
            flush=True,
        )


def joined_numbers(
    dataset: Dataset, flag: str, name: str, number_format: NumberFormat, names_advice: str = ""
) -> Column:
    """`numbers` of the column with that name, or one array from those of a list such as A,B,C."""
    if "," not in name or dataset.has(name):
        return numbers(dataset, dataset.field(flag, name), number_format, names_advice)
    fields = [dataset.field(flag, part.strip()) for part in name.split(",")]
    elements = [columns.element_of(field.type) for field in fields]
    if any(depth or not isinstance(dtype, types.AtomicType) for dtype, depth in elements):
        raise ValueError(
            f"{dataset.source.owner}: {flag} is {name!r}, but only columns of single numbers can be joined"
        )
    if not any(isinstance(dtype, types.StringType) for dtype, _ in elements):
        return sql.array(*(field.column.cast("double") for field in fields))
    texts = sql.array(*(field.column.cast("string") for field in fields))
    return numbers(dataset, Field(name, texts, types.ArrayType(types.StringType()), {}), number_format, names_advice)


def labels(dataset: Dataset, field: Field, classes: dict[str, float], skipped: Sequence[float]) -> Column | None:
    """Class names replaced by their labels, or None if the column has no such name. `skipped` numbers stay."""
    if not isinstance(columns.element_of(field.type)[0], types.StringType | types.NumericType):
        return None
    strings, names = Strings.of(dataset, field), list(classes)
    # Case is ignored unless it tells two classes apart.
    ignores_case = len({name.lower() for name in names}) == len(names)
    known, numbered = sql.lit([name.lower() for name in names] if ignores_case else names), sql.lit([*classes.values()])

    def named(text: Column) -> Column:
        text = sql.lower(text) if ignores_case else text
        variants = text, sql.regexp_replace(sql.trim(text), r"^(-?\d+)\.0*$", "$1")
        positions = [sql.call_function("array_position", known, variant).cast("int") for variant in variants]
        return sql.coalesce(*(sql.get(numbered, position - 1) for position in positions)).cast("double")

    def number(text: Column) -> Column:
        value = NumberFormat().read(text)
        return sql.coalesce(named(text), sql.when(value.isin(list(skipped)), value))

    if dataset.rows.where(sql.exists(strings.flat, lambda text: named(text).isNotNull())).isEmpty():
        return None

    def expected(text: str) -> str:
        to_skip = f"; if it marks labels to ignore, pass --ignore-label {text}" * bool(re.fullmatch(r"-\d+", text))
        return f"one of the classes {', '.join(names):.200}{to_skip}"

    return strings.converted(dataset, field, number, expected)


def words(dataset: Dataset, field: Field, may_be_numbers: bool = False) -> Column:
    """An array of strings. A text is a list as JSON, Python or NumPy writes it, or else is split at white space."""
    element, depth = columns.element_of(field.type)
    if depth == 1 and isinstance(element, types.StringType | types.IntegralType):
        return field.column.cast("array<string>")
    if not isinstance(field.type, types.StringType):
        raise ValueError(
            f"{dataset.source.owner}: the column {field.name} of {dataset.source.path} is "
            f"{field.type.simpleString():.60}, expected an array of strings, or a text with spaces between them"
        )
    text = _without_calls(field.column)
    listed, parsed = text.rlike(_LIST_OF_STRINGS + f"|{_LIST_OF_INTEGERS}" * may_be_numbers), _parsed(text, 1)
    dataset.reject(sql.when(listed & parsed.isNull(), field.column.substr(1, 2000)), _no_list(field, "a whole list"))
    return sql.when(listed, parsed).otherwise(sql.regexp_extract_all(text, sql.lit(r"\S+"), 0))


def _without_calls(text: Column) -> Column:
    """Strip NumPy's and PyTorch's wrappers from a printed value, so that array([1, 2]) becomes [1, 2]."""
    bare = text
    for call in _CALLS:
        bare = sql.regexp_replace(bare, f"({_QUOTED})|{call}", "$1$2")
    return sql.when((text.contains("(") | text.contains("np.")) & text.rlike(_HAS_CALLS), bare).otherwise(text)


def _parsed(text: Column, depth: int) -> Column:
    """A text as nested arrays of strings. Null unless it is JSON, or a list as Python or NumPy prints it."""
    with_commas = sql.regexp_replace(text, r"""(?<=[\w.'"\]])\s+(?=[-\w.'"\[])""", ",")
    quoted = sql.regexp_replace(text, r"""(?<=['"])\s+(?=['"])""", ",")
    quoted = sql.regexp_replace(quoted, r"(?<!\\)\\x(?=\p{XDigit}{2})", r"\\u00")
    bare = sql.regexp_replace(sql.regexp_replace(with_commas, r"([-+\w.]+)", '"$1"'), '"None"', "null")
    has_quotes, dtype = text.rlike("['\"]"), columns.nested(types.StringType(), depth)
    assert isinstance(dtype, types.ArrayType)
    as_list = sql.coalesce(
        sql.from_json(text, dtype), sql.from_json(sql.when(has_quotes, quoted).otherwise(bare), dtype)
    )
    return sql.when(text.rlike(r"\]\s*$"), as_list)


def map_elements(column: Column, depth: int, convert: Callable[[Column], Column]) -> Column:
    """Apply `convert` to every element inside `depth` levels of arrays."""
    return sql.transform(column, lambda inner: map_elements(inner, depth - 1, convert)) if depth else convert(column)


def _no_list(field: Field, expected: str) -> Callable[[str], str]:
    def describe(text: str) -> str:
        remedy = remedy_in_file("...") if "..." in text else "check its brackets and quotes"
        return f"'{text:.60}' in {field.name}, expected {expected}; {remedy}"

    return describe
