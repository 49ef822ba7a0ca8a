"""Spark jobs that fail in each way that `spark.cluster.failures` tells apart."""

import os

from sparkdl_criteria.spark.cluster import failures, tasks


def classify(df, function, barrier):
    """Whether the failure is taken for too few slots, for a fault of the cluster, and for a missing module."""
    try:
        df.mapInArrow(function, df.schema, barrier).collect()
    except tasks.SPARK_ERRORS as error:
        missing = failures.missing_module("job", error)
        return [failures.lacks_slots(error), failures.is_cluster_fault(error, barrier), missing is not None]


def classify_all(spark):
    def raises(batches):
        raise ValueError("SPARK-24819: Python worker exited unexpectedly")  # Spark's phrases must decide nothing.

    def dies(batches):
        os._exit(1)

    def imports(batches):
        import not_installed  # noqa: F401

    df = spark.range(0, 1, 1, 1)
    return {
        f"{function.__name__}{' in a barrier stage' * barrier}": classify(df, function, barrier)
        for function in (raises, dies, imports)
        for barrier in (False, True)
    }


EXPECTED = {
    "raises": [False, False, False],
    "raises in a barrier stage": [False, True, False],
    "dies": [False, True, False],
    "dies in a barrier stage": [False, True, False],
    "imports": [False, False, True],
    "imports in a barrier stage": [False, True, True],
}
