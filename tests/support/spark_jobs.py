"""Counting the Spark jobs of a call."""

import contextlib
import uuid


@contextlib.contextmanager
def counting_jobs(spark):
    context, jobs = spark.sparkContext, []
    context.setLocalProperty("spark.jobGroup.id", group := uuid.uuid4().hex)
    try:
        yield jobs
    finally:
        context.setLocalProperty("spark.jobGroup.id", None)
        context._jsc.sc().listenerBus().waitUntilEmpty()
        jobs += context.statusTracker().getJobIdsForGroup(group)
