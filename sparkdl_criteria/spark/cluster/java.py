"""Refusing a Spark that cannot use Arrow. Spark 3.5 comes with Arrow 12, whose buffers do not work on Java 21."""

import weakref

from pyspark.sql import SparkSession

from sparkdl_criteria.spark.cluster.sessions import is_connect, master_url

#: What Arrow raises. Java 21 has changed this constructor, and Arrow 13 knows the new one.
_SYMPTOM = "java.nio.DirectByteBuffer.<init>(long, int) not available"
_checked: "weakref.WeakSet[SparkSession]" = weakref.WeakSet()


def check_arrow(owner: str, spark: SparkSession) -> None:
    """Raise if Arrow fails. Versions only raise the suspicion, since a runtime may have replaced the library."""
    if spark in _checked:
        return
    if spark.version.startswith("3.") and _version(spark) >= 21:
        try:
            _try_arrow(spark)
        except Exception as error:  # Any other is a refusal of the trial, or a fault that the job will report.
            if explained := arrow_error(owner, spark, error):
                raise explained from None
    _checked.add(spark)


def arrow_error(owner: str, spark: SparkSession, error: Exception) -> OSError | None:
    """The error for the user, if Spark's Java is the reason for `error`."""
    if _SYMPTOM not in str(error):
        return None
    return OSError(
        f"{owner}: Spark {spark.version} cannot use Arrow on Java 21 or later; start it with JAVA_HOME set to "
        "Java 17, on the driver and the executors, or use Spark 4"
    )


def _version(spark: SparkSession) -> int:
    """That of the driver's Java, or 0. Spark's parser fills in the variable, so this runs no job, also in Connect."""
    try:
        return int(spark.range(0).selectExpr("0 AS `${system:java.specification.version}`").columns[0])
    except Exception:
        return 0


def _try_arrow(spark: SparkSession) -> None:
    if not is_connect(spark) and master_url(spark).startswith("local"):
        spark._jvm.org.apache.arrow.memory.util.MemoryUtil.directBuffer(0, 0)  # type: ignore[union-attr]
    else:  # The executors may have another Java than the driver.
        spark.range(1, numPartitions=1).mapInArrow(lambda batches: batches, "id long").collect()
