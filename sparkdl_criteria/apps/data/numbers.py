"""Parsing numbers in text, and advice for a text that is not a number."""

import itertools
import re
from typing import NamedTuple

from pyspark.sql import Column
from pyspark.sql import functions as sql

TOTALS = r"(?i)^\W*((grand |sub-?)?totals?( ?\(.*)?|sum|summe|gesamt|mean|average|overall)\W*$"
#: A number that is a thousand times as large where the point groups digits.
POINT_MAY_GROUP = re.compile(r"\s*-?[1-9]\d{0,2}\.\d{3}\s*")
_MISSING = re.compile(r"(?i)|n/?a|#.+|null|none|<na>|nat|[-?.]")
# Thousands separators other than comma and point: space, apostrophes and non-breaking spaces.
_GROUP_MARKS = " '\u2019\u00a0\u202f"


class NumberFormat(NamedTuple):
    """The flags that say how numbers are written. It is not inferred per cell, since 1,200 is ambiguous."""

    decimal_comma: bool = False
    thousands: bool = False
    percent: bool = False

    @property
    def pattern(self) -> str:
        """A regular expression that Java and Python read alike."""
        point, mark = ("[,]", f"[.{_GROUP_MARKS}]") if self.decimal_comma else ("[.]", f"[,{_GROUP_MARKS}]")
        # India groups digits in twos.
        whole = rf"([1-9]\d{{0,2}}({mark}\d{{2,3}}){{0,9}}{mark}\d{{3}}|\d+)" if self.thousands else r"\d+"
        number = rf"({whole}({point}\d*)?|{point}\d+)(e[+-]?\d+)?" + "[ \u00a0\u202f]?%?" * self.percent
        return rf"(?i)^\s*([+\u2212-]?({number}|inf(inity)?)|nan)\s*$"

    def read(self, text: Column) -> Column:
        """The number, or null. True and false are 1 and 0."""
        dropped = (",." if self.decimal_comma else ".,") + _GROUP_MARKS + "%"
        number = sql.translate(text, "\u2212" + dropped, "-.").cast("double")
        number = sql.when(text.contains("%"), number / 100).otherwise(number) if self.percent else number
        truth = sql.lower(sql.trim(text))
        return sql.when(text.rlike(self.pattern), number).when(truth == "true", 1).when(truth == "false", 0)

    def remedy(self, text: str) -> str | None:
        """Advice on the flags under which `text` is a number, for each value that it could have."""
        readings: dict[float, NumberFormat] = {}
        # The fewest changes come first.
        for other in sorted(map(NumberFormat._make, itertools.product((False, True), repeat=3)), key=self._distance):
            if re.match(other.pattern, text, re.ASCII):
                readings.setdefault(other._value(text), other)
        ways = [f"if it is {value:.15g}, {self._change_to(other)}" for value, other in sorted(readings.items())[::-1]]
        return "; ".join(ways) or None

    def _value(self, text: str) -> float:
        digits = re.sub(f"[{'.' if self.decimal_comma else ','}{_GROUP_MARKS}%]", "", text)
        return float(digits.replace(",", ".").replace("\u2212", "-")) / (100 if "%" in text else 1)

    def _distance(self, other: "NumberFormat") -> int:
        return sum(mine != theirs for mine, theirs in zip(self, other, strict=True))

    def _change_to(self, other: "NumberFormat") -> str:
        flags = [f"--{name.replace('_', '-')}" for name in self._fields]
        changes = zip(flags, self, other, strict=True)
        return " and ".join(f"{'pass' if new else 'drop'} {flag}" for flag, old, new in changes if new != old)


def remedy_in_file(text: str) -> str | None:
    """Advice on what to change in the file, where no flag would help."""
    if "..." in text:
        return "NumPy has left out part of this array, so save it again from its tolist(), or as Parquet"
    if re.match(TOTALS, text):
        return "if this is a row of totals, delete it"
    if _MISSING.fullmatch(text.strip()):
        return "if the value is missing, fill it or drop the row"
    if re.match(r"\s*\(.*,", text):
        return "write a list in square brackets"
    return "write it without a unit, and if it is negative with a minus in front" if re.search(r"\d", text) else None
