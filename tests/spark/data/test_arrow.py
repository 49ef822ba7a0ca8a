"""Every type that a column can have, from Arrow and from Spark."""

import decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import evaluate
from sparkdl_criteria.spark.data import arrow
from sparkdl_criteria.training.samples import Roles

LISTS = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view]
NUMBERS = [pa.type_for_alias(name) for name in ("int8", "uint16", "uint64", "float32", "float64")]
SEQUENCES = st.lists(st.lists(st.lists(st.integers(0, 99), min_size=2, max_size=2), max_size=3), min_size=1, max_size=5)


@given(
    SEQUENCES,
    st.sampled_from(LISTS),
    st.sampled_from([*LISTS, lambda item: pa.list_(item, 2)]),
    st.sampled_from(NUMBERS),
)
def test_a_slice_of_any_kind_of_list(rows, outer, inner, number):
    column = pa.array([None, [[7, None]], *rows, [None]], outer(inner(number)))[2:-1]
    (found,) = arrow.to_samples("job", Roles("x"), [column], np.arange(len(rows)), None).columns
    assert [row.tolist() for row in found] == rows


def test_every_numeric_column_type(spark):
    kinds = ["tinyint", "smallint", "int", "bigint", "float", "double", "decimal(30, 2)", "boolean"]
    names = [f"the {k}.th" for k in range(2 * len(kinds))]
    numbers = [f"cast(x as {kind})" for kind in kinds]
    df = spark.createDataFrame([(decimal.Decimal(x), 3.0) for x in (0, 1, 1)], "x decimal, label double")
    df = df.selectExpr("label", *numbers, *(f"array({number})" for number in numbers)).toDF("label", *names)
    criterion = sdc.ParallelCriterion(repeat_target=True)
    for _ in names:
        criterion.add(sdc.MSECriterion())
    assert evaluate(df, criterion, names).loss == pytest.approx(len(names) * 17 / 3)
