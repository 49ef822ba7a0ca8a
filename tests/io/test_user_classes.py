"""Users' subclasses keep the fingerprints and the attributes that they had in release 0.1.0."""

import numpy as np
import pytest
from own_criteria import Quartic

import sparkdl_criteria as sdc
from sparkdl_criteria.io import fingerprint
from sparkdl_criteria.spark import evaluate, fit


class Holding(Quartic):
    def __init__(self):
        self.inner, self.layer = sdc.LinearCrossEntropyCriterion(3, 4), sdc.Linear(3, 3)


class Student(sdc.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.teacher = sdc.Linear(3, 3)


def test_which_unseeded_weights_a_fingerprint_ignores():
    entries = fingerprint.describe(model=Student(), criterion=Holding())
    assert entries["the first model.teacher.weight"] == "drawn at random in float32"
    assert entries["the first criterion.inner.linear.weight"] == "drawn at random in float32"
    assert entries["the first criterion.layer.weight"].startswith("float32[3, 3] with checksum")


def test_common_private_names_are_free_in_a_users_criterion(spark, tmp_path):
    criterion = Quartic()
    criterion._buffers = criterion._masks = criterion._children = criterion._decoder = {}
    df = spark.range(4).selectExpr("array(double(id)) features", "array(1.0D) label")
    both = sdc.MultiCriterion().add(criterion)
    assert evaluate(df, both, "features").loss == pytest.approx(
        Quartic().forward(np.arange(4.0)[:, None], np.ones((4, 1)))
    )
    assert len(fit(df, sdc.Linear(1, 1), both, epochs=1, checkpoint_dir=tmp_path, progress=False).history) == 1


def test_a_users_schedule_may_have_a_name():
    class Named(sdc.Cosine):
        def __init__(self):
            super().__init__(5)
            self._name = "mine"

    assert repr(Named()) == fingerprint.describe(schedule=Named())["schedule"] + "()" == "Named()"


def test_repr_shows_what_differs_from_the_defaults():
    assert repr(sdc.LookupTable(5, 4)) == "LookupTable(n_index=5, n_output=4)"
    assert "padding_value" not in repr(sdc.TimeDistributedMaskCriterion(sdc.MSECriterion()))
    assert "padding_value=0" in repr(sdc.TimeDistributedMaskCriterion(sdc.MSECriterion(), 0))
    assert " object at 0x" in repr(Quartic())
