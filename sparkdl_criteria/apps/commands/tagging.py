"""The flags of `train-tagger`."""

from typing import Annotated

import typer

from sparkdl_criteria.apps import flags, tagger
from sparkdl_criteria.apps.commands.shared import check_workers, result_folder, spark_session, values_of


def train_tagger(
    context: typer.Context,
    out: flags.Out,
    train: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help=f"CoNLL-U or another file with a word to a line, or {flags.TABULAR}. {flags.ANYWHERE} "
            "Without it, the job learns capitals and punctuation from Python's own documentation.",
        ),
    ] = None,
    valid: Annotated[
        str | None, typer.Option(metavar="PATH", help="Sentences to score. Without it, a tenth is held out.")
    ] = None,
    words_col: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The column of the words; words or tokens. In a column file, its number."),
    ] = None,
    tags_col: flags.TagsColumn = None,
    sentence_col: flags.SentenceColumn = None,
    encoding: flags.Encoding = None,
    model: Annotated[
        tagger.Network,
        typer.Option(case_sensitive=False, help="Read each word's two neighbours, or the whole sentence both ways."),
    ] = tagger.Network.CONVOLUTION,
    epochs: Annotated[int, typer.Option(min=1, metavar="N", help="Passes over the training sentences.")] = 4,
    workers: flags.Workers = 1,
    min_workers: flags.MinWorkers = None,
    virtual_workers: flags.VirtualWorkers = None,
    start_timeout: flags.StartTimeout = None,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Sentences per step, over all workers; 128, or fewer for a small corpus."
        ),
    ] = None,
    seed: flags.Seed = 0,
    checkpoint_dir: flags.Checkpoints = None,
    tensorboard_dir: flags.TensorBoard = None,
    overwrite: flags.Overwrite = False,
    config: flags.Config = None,
    master: flags.Master = None,
    conf: flags.Conf = None,
) -> None:
    """Learn to give each word of a sentence a tag."""
    check_workers(workers, min_workers, virtual_workers)
    folder = result_folder("train_tagger", out, tagger.FILES, overwrite, train, valid)
    settings = tagger.Settings(**values_of(context, tagger.Settings._fields))._replace(model=model)
    with spark_session(context) as spark:
        tagger.run(
            spark, train, valid, folder, settings, checkpoint_dir=checkpoint_dir, tensorboard_dir=tensorboard_dir
        )
