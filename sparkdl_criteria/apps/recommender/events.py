"""The events to train on and those to hold out. Neither depends on the order of the rows or on the partitions."""

from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as sql


def split(train: DataFrame, valid: DataFrame | None = None, hold_out: bool = True) -> DataFrame:
    """One row for each pair of `user` and `item`, with `held_out` and the number of `repeats` that it replaces.

    Of a pair's rows, that of training wins, then the latest, then the highest rating. Without `valid`, the last event
    of each user who has several is held out. A hash of the ids orders events that have the same time or none. If
    training has times, `later` counts the user's events that have a later one and are on the same side of the split.
    """
    rows = train.withColumn("held_out", sql.lit(False))
    if valid is not None:
        rows = rows.unionByName(valid.withColumn("held_out", sql.lit(True)), allowMissingColumns=True)
    latest, highest = ([sql.desc(name)] * (name in rows.columns) for name in ("time", "rating"))
    of_pair = Window.partitionBy("user", "item").orderBy("held_out", *latest, *highest)
    whole_pair = of_pair.rowsBetween(Window.unboundedPreceding, Window.unboundedFollowing)
    # One shuffle serves all windows.
    rows = rows.repartition("user").withColumns(
        {"place": sql.row_number().over(of_pair), "repeats": sql.count("*").over(whole_pair) - 1}
    )
    rows = rows.where("place = 1")
    if valid is None and hold_out:
        of_user = Window.partitionBy("user").orderBy(*latest, sql.xxhash64("user", "item"), "item")
        is_last = (sql.row_number().over(of_user) == 1) & sql.lead("item").over(of_user).isNotNull()
        rows = rows.withColumn("held_out", is_last)
    if "time" in train.columns:
        rows = rows.withColumn("later", sql.rank().over(Window.partitionBy("user", "held_out").orderBy(*latest)) - 1)
    return rows.drop("place", "time")


def example(spark: SparkSession) -> DataFrame:
    """Made-up events of 1,000 users, who each take most of their items from one of ten genres."""

    def uniform(salt: int) -> str:
        return f"pmod(xxhash64(id, {salt}), 1000) / 1000"

    genre = f"if({uniform(0)} < 0.8, id % 10, int(10 * {uniform(1)}))"
    item = f"format_string('genre%d-item%d', {genre}, int(50 * pow({uniform(2)}, 2)))"
    return spark.range(20_000).selectExpr("concat('user', id % 1000) as user", f"{item} as item", "double(id) as time")
