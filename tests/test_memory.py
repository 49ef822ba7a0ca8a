"""No batch outlives its step, also with Python's collector of cycles switched off."""

import contextlib
import gc

import numpy as np
import pyarrow as pa
import pytest
from criterion_records import RECORDS
from replica import Listener, new_plan, train

import sparkdl_criteria as sdc
from sparkdl_criteria.core.tables import leaves, map_leaves
from sparkdl_criteria.layers.base import ArraySpec
from sparkdl_criteria.spark import data_checks
from sparkdl_criteria.spark.cluster.shipping import Shipped
from sparkdl_criteria.spark.data import arrow
from sparkdl_criteria.spark.data.append import NewColumns
from sparkdl_criteria.spark.data.chunks import Chunks
from sparkdl_criteria.spark.scorer import Scorer
from sparkdl_criteria.spark.tally import Tally
from sparkdl_criteria.training.samples import Roles, Samples
from sparkdl_criteria.training.store import Store


def cycles_left_by(call):
    """The first call compiles, which leaves cycles of its own."""
    call()
    gc.collect()
    gc.disable()
    try:
        call()
        return gc.collect()
    finally:
        gc.enable()


def test_training_and_validation_leave_no_more_cycles_in_a_longer_run(tmp_path_factory):
    def cycles(epochs):
        return cycles_left_by(lambda: train(new_plan(tmp_path_factory.mktemp("run"), 0, epochs), None, Listener()))

    assert cycles(6) == cycles(1)


def test_scoring_and_predicting_a_batch_leave_no_cycles(rng):
    model = new_plan().model.evaluate()
    masked = sdc.TimeDistributedMaskCriterion(sdc.MSECriterion(), fused=False)
    criteria = {name: (record.criterion, record.sample(rng, 4)) for name, record in RECORDS.items()}
    criteria["default padding"] = masked, (np.ones((4, 3)), np.ones((4, 3)))
    predictions = NewColumns(
        "y", ArraySpec(3, np.dtype(float)), lambda samples, chunks: chunks.output(Shipped(model), samples)
    )

    def run():
        for criterion, batch in criteria.values():
            names = iter("abcde")
            roles = Roles(*map_leaves(lambda _: next(names), batch))  # noqa: B023
            samples = arrow.to_samples("job", roles, list(map(arrow.to_arrow, leaves(batch))), np.arange(4), print)
            scorer = Scorer(roles, Shipped(criterion), None)
            Tally("key", {}).score(scorer, samples, pa.array([1, 2, 1, 2]), Chunks())
            Tally(None, {}).score(scorer, samples, None, Chunks())
            data_checks.TrueZeros(criterion).add(samples)
            data_checks.of_scores(criterion, roles.input).add(samples)
        for chunk in arrow.to_samples("job", Roles("x"), [pa.array([[1, 2], [3]])], np.arange(2), print).chunks():
            predictions.of(chunk, Chunks())

    assert cycles_left_by(run) == 0


@pytest.mark.parametrize("step", [(), (3,)])
def test_long_rows_are_read_and_never_mapped(rng, step):
    rows = [rng.standard_normal((length, *step)) for length in (5000, 0, 1, 3000)]
    with contextlib.closing(Store("fit", roles := Roles("x"))) as store:
        store.append(Samples(roles, [sdc.Sequences.from_list(rows)], np.arange(4)), np.arange(4))
        store.number()
        order = np.array([3, 1, 0, 2])
        np.testing.assert_equal(list(store.take(order).columns[0]), [rows[k] for k in order])
        assert store._values[0]._mapped is None
