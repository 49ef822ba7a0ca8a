"""Spark jobs that fail in each way that `spark.cluster.failures` tells apart."""

import os

from sparkdl_criteria.spark.cluster import failures, tasks
from sparkdl_criteria.spark.transport.link import CoordinatorFault


def classify(df, function):
    """Whether the failure is taken for a fault of the cluster, an unreachable coordinator, and a missing module."""
    try:
        df.mapInArrow(function, df.schema).collect()
    except tasks.SPARK_ERRORS as error:
        missing = failures.missing_module("job", error)
        return [failures.is_cluster_fault(error), failures.missed_coordinator(error), missing is not None]


def classify_all(spark):
    def raises(batches):
        raise ValueError("Fault: Python worker exited unexpectedly")  # Spark's phrases must decide nothing.

    def dies(batches):
        os._exit(1)

    def imports(batches):
        import not_installed  # noqa: F401

    def loses_a_peer(batches):
        raise tasks.Fault("worker 1 has gone")

    def is_cut_off(batches):
        raise CoordinatorFault("no way")

    df = spark.range(0, 1, 1, 1)
    found = {
        function.__name__: classify(df, function) for function in (raises, dies, imports, loses_a_peer, is_cut_off)
    }
    in_java = df.selectExpr("java_method('java.lang.Integer', 'parseInt', concat('x', id)) id")
    return found | {"throws in Java": classify(in_java, lambda batches: batches)}


EXPECTED = {
    "raises": [False, False, False],
    "dies": [True, False, False],
    "imports": [False, False, True],
    "loses_a_peer": [True, False, False],
    "is_cut_off": [True, True, False],
    "throws in Java": [False, False, False],
}
