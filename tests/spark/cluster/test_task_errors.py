"""What the driver makes of a task's error. test_spark_clusters.py repeats the first test on Connect and Spark 3.5."""

import failing_jobs
import numpy as np
import pytest

import sparkdl_criteria as sdc
from sparkdl_criteria.core.sequences import offsets_of
from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.cluster.shipping import ship


def test_failures_are_told_apart(spark):
    assert failing_jobs.classify_all(spark) == failing_jobs.EXPECTED


def test_only_this_packages_errors_go_without_their_place(spark):
    def looks_like_ours(_):
        raise ValueError("Linear: input is wrong")

    for task, message in [
        (lambda _: sdc.Linear(2, 1).forward(np.ones(3)), r"Linear: input has shape \(3,\), expected [^;]*(?<!\d\))$"),
        (looks_like_ours, r"job: a worker raised ValueError: Linear: input is wrong \(.*test_task_errors.py, line"),
        (lambda _: offsets_of(np.ones((2, 2), int)), r"job: a worker raised ValueError: .*, line \d+\)$"),
    ]:
        with pytest.raises(ValueError, match=f"^{message}"):
            tasks.collect("job", spark.range(0, 1, 1, 1), task)


def test_a_module_that_a_shipped_value_needs_is_named(spark):
    class Foreign:
        def __reduce__(self):
            return __import__, ("not_installed",)

    shipped = ship(df := spark.range(0, 1, 1, 1), Foreign())
    with pytest.raises(ModuleNotFoundError, match="^job: the executors' Python has no module not_installed; "):
        tasks.collect("job", df, lambda _: shipped.value)
