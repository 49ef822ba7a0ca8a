"""The command lines of the jobs."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from sparkdl_criteria.apps import session, tagger
from sparkdl_criteria.apps.results import ResultFolder


def run(command: Callable[..., None], conf: Path) -> None:
    """Run a command with the settings in the folder `conf`. A fault in its input ends it with one line."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(command)
    try:
        app(obj=conf)
    except (ValueError, TypeError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}")


def train_tagger(
    context: typer.Context,
    out: Annotated[str, typer.Option(metavar="DIR", help="Folder for the model, its vocabulary and metrics.json.")],
    train: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="CoNLL-U (plain or .gz), or Parquet with array columns words and tags; a folder or glob too. "
            "Without it, the job learns capitals and punctuation from Python's own documentation.",
        ),
    ] = None,
    valid: Annotated[
        str | None, typer.Option(metavar="FILE", help="Sentences to score. Without it, a tenth is held out.")
    ] = None,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training sentences.")] = 4,
    workers: Annotated[int, typer.Option(min=1, help="Spark tasks that train together.")] = 1,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Sentences per step, over all workers; 128, or fewer for a small corpus.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="Fixes the first weights and the batches.")] = 0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result in DIR.")] = False,
) -> None:
    """Train a model that gives each word of a sentence a tag."""
    if valid is not None and train is None:
        raise ValueError("train_tagger: --valid is given without --train; pass both, or --train alone")
    folder = ResultFolder("train_tagger", out, tagger.FILES, overwrite)
    with session.started("train_tagger", context.obj) as spark:
        tagger.run(spark, train, valid, folder, tagger.Settings(epochs, workers, batch_size, seed))
