"""The Param `handleInvalid`: rows with nulls, and ids that training has not seen. All is done in Spark SQL."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.layers.bags import LookupTableSparse
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.lookup import LookupTable
from sparkdl_criteria.spark.cluster.cancelling import cancellable
from sparkdl_criteria.spark.data.columns import Numeric
from sparkdl_criteria.spark.data.selection import Selection, readers_by_column

MODES = ("error", "skip", "keep")
Table = LookupTable | LookupTableSparse
#: For a table, by its position among the model's layers: a bit for each row, set if training has looked it up.
SeenIds = dict[int, np.ndarray]


class _Source(NamedTuple):
    """A column that may be invalid."""

    name: str
    numeric: Numeric
    #: Those that read its numbers as ids.
    tables: list[Table]
    #: Whether nothing else reads them, and one new id can serve all of these tables.
    is_replaceable: bool = False
    #: Whether a null or NaN inside an array is padding.
    may_hold_nulls: bool = False

    @property
    def flat(self) -> Column:
        """The numbers of a row in one array, which is null if an array is."""
        column = self.numeric.numbers if self.numeric.depth else sql.array(self.numeric.column)
        return functools.reduce(lambda nested, _: sql.flatten(nested), range(self.numeric.depth - 1), column)


class Invalid:
    """Finds the invalid rows of a selection. Without `seen`, only an id outside its table counts as unseen."""

    def __init__(self, model: Layer, selection: Selection, seen: SeenIds, nan_is_padding: bool = False) -> None:
        self._model, self._selection, members = model, selection, model._members()
        self._seen = {members[number]: bits for number, bits in seen.items()}
        (roles, numerics), self._sources = selection, []
        for k, readers in enumerate(readers_by_column(model, roles.input)):
            tables = [
                reader.layer
                for reader in readers
                if isinstance(reader.layer, Table)
                and not (reader.layer._is_custom or numerics[k].is_sparse)
                and (reader.input[0] if isinstance(reader.input, list) else reader.input) == k
            ]
            is_replaceable = len(tables) == len(readers) and len(set(map(_spare_id, tables))) == 1
            self._sources.append(_Source(roles.names[k], numerics[k], tables, is_replaceable))
        for name, numeric in list(zip(roles.names, numerics, strict=True))[len(self._sources) :]:
            self._sources.append(_Source(name, numeric, [], may_hold_nulls=nan_is_padding and numeric.depth > 0))

    @property
    def rows(self) -> Column:
        """True in an invalid row."""
        return _any([self._has_null(source) | self._has_unseen(source) for source in self._sources])

    def report(self, owner: str, df: DataFrame, mode: str, action: str) -> None:
        """Count the invalid rows in one job, and if there are any, warn of the `action` or raise."""
        cells = [sql.count(sql.lit(1)), sql.count_if(self.rows)]
        for source in self._sources:
            example = (
                sql.min(sql.array_min(sql.filter(source.flat, self._is_unseen(source)))) if source.tables else None
            )
            cells += [sql.count_if(self._has_null(source)), sql.count_if(self._has_unseen(source))]
            cells.append(sql.lit(None).cast("int") if example is None else example)
        with cancellable(df.sparkSession):
            total, invalid, *counts = df.agg(*(cell.alias(f"c{k}") for k, cell in enumerate(cells))).collect()[0]
        if not invalid:
            return
        causes = []
        for k, source in enumerate(self._sources):
            nulls, unseen, example = counts[3 * k : 3 * k + 3]
            causes += [f"{source.name} has a null or NaN in {nulls:,}"] if nulls else []
            causes += [f"{source.name} has an unknown id, such as {example}, in {unseen:,}"] if unseen else []
        found = f"{owner}: {invalid:,} of {total:,} rows are invalid ({'; '.join(causes)})"
        if mode == "error":
            raise ValueError(f"{found}; correct them, or set handleInvalid to 'skip' or 'keep'")
        warn(f"{found}, and with handleInvalid={mode!r} {action}")

    def refused(self, owner: str, df: DataFrame) -> DataFrame:
        """A stream that fails at its first invalid row."""
        problem = f"{owner}: a row has a null, NaN or an unknown id; set handleInvalid to 'skip' or 'keep'"
        return df.where(sql.assert_true(~self.rows, problem).isNull())

    def with_stand_ins(self) -> tuple[Layer, Selection, Column]:
        """A model whose tables have a row for all null and unseen ids, its input, and the rows that it can score."""
        copies = dict(zip(self._model._members(), (model := copy.deepcopy(self._model))._members(), strict=True))
        for table in {table for source in self._sources if source.is_replaceable for table in source.tables}:
            _add_mean_row(copies[table], self._seen.get(table))
        numerics, lost = [], []
        for source in self._sources:
            if source.is_replaceable:
                column = _mapped(source.numeric.column, source.numeric.depth, self._replacing(source))
                numerics.append(source.numeric._replace(column=column, dtype=np.dtype(np.int64)))
                lost.append(source.flat.isNull())
            else:
                numerics.append(source.numeric)
                lost.append(self._has_null(source) | self._has_unseen(source))
        return model, self._selection._replace(sources=numerics), ~_any(lost)

    def seen_in(self, df: DataFrame) -> SeenIds:
        """The ids of a DataFrame without invalid rows, for the tables that are trained. It takes one job."""
        members, parts = self._model._members(), []
        for source in self._sources:
            for table in (table for table in source.tables if not table._weight.frozen):
                number, base = members.index(table), table.index_base
                parts.append(sql.transform(source.flat.cast("array<long>"), _tagging(number, base)))
        if not parts:
            return {}
        rows = df.select(sql.inline(sql.concat(*parts))).where("row >= 0")
        words = rows.groupBy("layer", sql.shiftright("row", 6)).agg(sql.expr("bit_or(shiftleft(1L, int(row % 64)))"))
        with cancellable(df.sparkSession):
            found = np.array(words.collect(), np.int64).reshape(-1, 3)
        seen = {}
        for number in np.unique(found[:, 0]).tolist():
            bits, (_, places, values) = (
                np.zeros(members[number].n_index // 64 + 1, "<i8"),
                found[found[:, 0] == number].T,
            )
            bits[places], seen[number] = values, bits.view(np.uint8)
        return seen

    def _has_null(self, source: _Source) -> Column:
        if source.may_hold_nulls:
            return source.flat.isNull()
        return sql.coalesce(sql.exists(source.flat, _is_missing), sql.lit(True))

    def _has_unseen(self, source: _Source) -> Column:
        if not source.tables:
            return sql.lit(False)
        return sql.coalesce(sql.exists(source.flat, self._is_unseen(source)), sql.lit(False))

    def _is_unseen(self, source: _Source) -> Callable[[Column], Column]:
        return lambda id: (
            ~_is_missing(id) & _any([~self._is_known(table, id.cast("double")) for table in source.tables])
        )

    def _replacing(self, source: _Source) -> Callable[[Column], Column]:
        spare, is_unseen = _spare_id(source.tables[0]), self._is_unseen(source)
        return lambda id: sql.when(_is_missing(id) | is_unseen(id), spare).otherwise(id.cast("long"))

    def _is_known(self, table: Table, id: Column) -> Column:
        row, is_seen = id.cast("long") - table.index_base, sql.lit(True)
        if (bits := self._seen.get(table)) is not None:
            byte = sql.lit(bytearray(bits)).substr((sql.shiftright(row, 3) + 1).cast("int"), sql.lit(1))
            is_seen = sql.getbit(sql.conv(sql.hex(byte), 16, 10).cast("int"), (row % 8).cast("int")) == 1
        is_padding = (id == table.padding_value) & sql.lit(table.mask_zero or table.padding_value >= table.index_base)
        is_in_range = (id >= table.index_base) & (id < _spare_id(table)) & (id == sql.rint(id))
        return is_padding | sql.when(is_in_range, is_seen).otherwise(False)


def _spare_id(table: Table) -> int:
    return table.index_base + table.n_index


def _add_mean_row(table: Table, bits: np.ndarray | None) -> None:
    """Extend a table by the mean of the rows that training has seen, without that of the padding."""
    used = (
        np.ones(table.n_index, bool)
        if bits is None
        else np.unpackbits(bits, count=table.n_index, bitorder="little") > 0
    )
    if (padding := table.padding_value - table.index_base) >= 0:
        used[padding] = False
    mean = table.weight.sum(axis=0, dtype=np.float64, where=used[:, None]) / max(used.sum(), 1)
    table._weight._value, table._weight._grad = np.vstack([table.weight, mean.astype(table.weight.dtype)]), None
    table.n_index += 1


def _tagging(number: int, base: int) -> Callable[[Column], Column]:
    return lambda id: sql.struct(sql.lit(number).alias("layer"), (id - base).alias("row"))


def _is_missing(number: Column) -> Column:
    return number.isNull() | sql.isnan(number.cast("double"))


def _mapped(column: Column, depth: int, function: Callable[[Column], Column]) -> Column:
    return sql.transform(column, lambda inner: _mapped(inner, depth - 1, function)) if depth else function(column)


def _any(conditions: list[Column]) -> Column:
    return functools.reduce(operator.or_, conditions)
