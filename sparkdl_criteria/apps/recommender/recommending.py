"""What `predict` does with a recommender: it writes each user's top k."""

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import event_files, output
from sparkdl_criteria.apps.data.spark_errors import reading
from sparkdl_criteria.apps.recommender.model import ADDED, Recommender

_OWNER, _USER = "predict", "--user-col"


def run(
    spark: SparkSession, recommender: Recommender, path: str | None, out: str, layout: event_files.Layout, k: int
) -> None:
    """For the users of the files at `path`, or without one for all users of training."""
    output.check_free(spark, _OWNER, out)
    if path is None:
        rows = recommender.recommend_all(spark, k)
    else:
        users = output.rename_clashing(_users(spark, path, layout), ADDED)
        # A file of a million users is one partition, and may be hours of work.
        if (tasks := recommender._tasks_for(users.count())) > 1:
            users = users.repartition(tasks)
        rows = recommender.transform(users, _USER, k).drop(_USER)
    written = output.write(_OWNER, rows, out)
    output.print_result(written, out, ADDED[:1])
    with reading(_OWNER, out):
        count, new = written.agg(sql.count("*"), sql.count_if(sql.col("is_new_user").cast("boolean"))).collect()[0]
    if new == count:
        example = recommender._catalog.users[0].as_py()
        print(f"Warning: no user is one of training, such as {example!r:.60}, so all got the most popular items")
    elif new:
        print(f"New users {new:,}, who got the most popular items")


def _users(spark: SparkSession, path: str, layout: event_files.Layout) -> DataFrame:
    """The rows of a list of users, or the distinct users of a file of events, with the ids in one more column."""
    dataset, columns = event_files.checked_columns(spark, _OWNER, path, layout)
    if not event_files.has_items(dataset):
        return dataset.rows.select("*", columns["user"].alias(_USER))
    print(f"{path} has items too, so each of its users gets one row. Only the items of training count as seen")
    return dataset.rows.select(columns["user"].alias("user")).distinct().withColumn(_USER, sql.col("user"))
