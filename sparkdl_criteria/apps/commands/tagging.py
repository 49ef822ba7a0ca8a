"""The flags of `train-tagger`."""

from typing import Annotated

import typer

from sparkdl_criteria.apps import flags, tagger
from sparkdl_criteria.apps.commands.shared import (
    check_learning_rate,
    check_workers,
    result_folder,
    spark_session,
    values_of,
)
from sparkdl_criteria.apps.tagger.folder import CRF, ENCODER
from sparkdl_criteria.apps.tagger.warm_up import warm_up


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
    encoder: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Fine-tune a pretrained encoder in place of --model: hf://OWNER/NAME, such as "
            "hf://FacebookAI/roberta-base, or a folder.",
        ),
    ] = None,
    crf: Annotated[
        bool, typer.Option("--crf", help="Choose a sentence's tags together, so that entities are well-formed.")
    ] = False,
    epochs: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Passes over the training sentences; 4. With --encoder 2, more for a small corpus."
        ),
    ] = None,
    learning_rate: Annotated[
        float | None,
        typer.Option(metavar="RATE", help="0.003. With --encoder the peak: 0.0001, or 0.00003 for a large model."),
    ] = None,
    metric: flags.Metrics = None,
    monitor: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Keep the epoch that is best by loss, or by a metric such as entity-f1."),
    ] = None,
    workers: flags.Workers = 1,
    min_workers: flags.MinWorkers = None,
    virtual_workers: flags.VirtualWorkers = None,
    start_timeout: flags.StartTimeout = None,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Sentences per step, over all workers; 128, with --encoder 32, or fewer for a small corpus.",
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
    """Learn to give each word of a sentence a tag, and find entities if the tags are like B-PER, I-PER and O."""
    check_workers(workers, min_workers, virtual_workers)
    if encoder is not None and model != tagger.Network.CONVOLUTION:
        raise typer.BadParameter(f"--encoder takes the place of --model, which is {model.value}; leave one of them out")
    if encoder == "":
        raise typer.BadParameter("--encoder is empty, expected hf://OWNER/NAME or a folder")
    check_learning_rate(learning_rate)
    files = [*tagger.FILES, *[CRF] * crf, *[ENCODER] * (encoder is not None)]
    folder = result_folder("train_tagger", out, files, overwrite, train, valid)
    settings = tagger.Settings(**values_of(context, tagger.Settings._fields))._replace(model=model, metric=metric or ())
    with spark_session(context, encoder is not None, None if encoder else lambda: warm_up(model, crf)) as spark:
        tagger.run(
            spark, train, valid, folder, settings, checkpoint_dir=checkpoint_dir, tensorboard_dir=tensorboard_dir
        )
