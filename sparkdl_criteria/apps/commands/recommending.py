"""The flags of `train-recommender`."""

import math
from typing import Annotated

import typer

from sparkdl_criteria.apps import flags
from sparkdl_criteria.apps.commands.shared import (
    check_learning_rate,
    check_workers,
    listed_names,
    result_folder,
    spark_session,
    values_of,
)
from sparkdl_criteria.apps.data.event_files import Layout
from sparkdl_criteria.apps.data.numbers import NumberFormat
from sparkdl_criteria.apps.recommender import folder as saved
from sparkdl_criteria.apps.recommender import job
from sparkdl_criteria.apps.recommender.model import MAX_K
from sparkdl_criteria.apps.recommender.training import Model, Recipe
from sparkdl_criteria.apps.recommender.warm_up import warm_up

_MAX_RECENCY = 4


def train_recommender(
    context: typer.Context,
    out: flags.Out,
    train: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help=f"Rows of a user, an item, and perhaps a rating and a time, as {flags.TABULAR}. {flags.ANYWHERE} "
            "Without it, the job makes up events.",
        ),
    ] = None,
    valid: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Events to score. Without it, each user's last event is held out."),
    ] = None,
    train_on_all: Annotated[
        bool, typer.Option("--train-on-all", help="Hold nothing out, and so report no scores.")
    ] = False,
    user_col: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column of the users; user, userId or the like.")
    ] = None,
    item_col: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column of the items; item, movieId or the like.")
    ] = None,
    rating_col: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column of the ratings; rating, stars or score, if any.")
    ] = None,
    time_col: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The column of the times; timestamp, time or date, if any. '' means none."),
    ] = None,
    columns: flags.ColumnNames = None,
    time_format: Annotated[
        str | None,
        typer.Option(
            metavar="PATTERN", help="Spark's pattern, such as 'd/M/yyyy H:mm', for dates not like 2024-01-31."
        ),
    ] = None,
    encoding: flags.Encoding = None,
    decimal_comma: flags.DecimalComma = False,
    thousands: flags.Thousands = False,
    percent: flags.Percent = False,
    implicit: Annotated[
        bool, typer.Option("--implicit", help="Ignore the ratings, and learn which items a user takes.")
    ] = False,
    model: Annotated[
        Model, typer.Option(case_sensitive=False, help="Matrix factorisation, or neural collaborative filtering.")
    ] = Model.MF,
    width: Annotated[int, typer.Option(min=1, max=1024, metavar="N", help="The factors of a user or an item.")] = 64,
    negatives: Annotated[
        int | None,
        typer.Option(min=1, max=1000, metavar="N", help="Without ratings: random items to rank below each event; 16."),
    ] = None,
    recency: Annotated[
        float | None,
        typer.Option(metavar="POWER", help="How much more a user's latest events count; 0.5, with ratings 0."),
    ] = None,
    regularization: Annotated[
        float | None,
        typer.Option(metavar="X", help="The L2 penalty on an event's user and item; 0.1, with ratings 0.2."),
    ] = None,
    learning_rate: Annotated[
        float | None, typer.Option(metavar="RATE", help="Adam's first rate, which falls to 0; 0.02, with ratings 0.01.")
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Passes over the events; 8, with ratings 15.")
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Events per step, over all workers; a fortieth of them, up to 8,192."),
    ] = None,
    top_k: Annotated[
        int, typer.Option(min=1, max=MAX_K, metavar="N", help="The length of the lists for hit ratio and NDCG.")
    ] = 10,
    workers: flags.Workers = 1,
    min_workers: flags.MinWorkers = None,
    virtual_workers: flags.VirtualWorkers = None,
    start_timeout: flags.StartTimeout = None,
    seed: flags.Seed = 0,
    checkpoint_dir: flags.Checkpoints = None,
    tensorboard_dir: flags.TensorBoard = None,
    overwrite: flags.Overwrite = False,
    config: flags.Config = None,
    master: flags.Master = None,
    conf: flags.Conf = None,
) -> None:
    """Learn which items to recommend to each user, from ratings or from events such as clicks."""
    check_workers(workers, min_workers, virtual_workers)
    check_learning_rate(learning_rate)
    if regularization is not None and not 0 <= regularization < math.inf:
        raise typer.BadParameter(f"--regularization is {regularization}, expected a number of at least 0")
    if recency is not None and not 0 <= recency <= _MAX_RECENCY:
        raise typer.BadParameter(f"--recency is {recency}, expected a number from 0 to {_MAX_RECENCY}")
    if train_on_all and valid is not None:
        raise typer.BadParameter("--train-on-all holds nothing out, but --valid is given; leave one of them out")
    if implicit and rating_col:
        raise typer.BadParameter(
            f"--implicit reads no ratings, but --rating-col is {rating_col}; leave one of them out"
        )
    if "" in (user_col, item_col):
        raise typer.BadParameter(f"--{'user' if user_col == '' else 'item'}-col is empty, expected a column's name")
    named = {"user": user_col, "item": item_col, "rating": "" if implicit else rating_col, "time": time_col}
    chosen = {role: name for role, name in named.items() if name != ""}
    layout = Layout(
        chosen, listed_names(columns), encoding, NumberFormat(decimal_comma, thousands, percent), time_format
    )
    folder = result_folder("train_recommender", out, saved.FILES, overwrite, train, valid)
    recipe = Recipe(**values_of(context, Recipe._fields))._replace(model=model)
    settings = job.Settings(**values_of(context, job.Settings._fields))
    with spark_session(context, warm_up=lambda: warm_up(recipe, train is not None and not implicit)) as spark:
        job.run(spark, job.Files(train, valid, layout), folder, recipe, settings)
