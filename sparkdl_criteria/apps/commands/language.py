"""The flags of `train-language-model` and `score-text`."""

from typing import Annotated

import typer

from sparkdl_criteria.apps import flags
from sparkdl_criteria.apps.commands.shared import check_workers, result_folder, spark_session, values_of
from sparkdl_criteria.apps.language_model import job as language_job
from sparkdl_criteria.apps.language_model import model as language_model
from sparkdl_criteria.apps.language_model.warm_up import warm_up

_TEXT_FILES = f"Text with a sentence or paragraph to a line, a CoNLL file, or {flags.TABULAR}. {flags.ANYWHERE}"


def train_language_model(
    context: typer.Context,
    out: flags.Out,
    train: Annotated[
        str | None,
        typer.Option(metavar="PATH", help=f"{_TEXT_FILES} Without it, the job reads Python's own documentation."),
    ] = None,
    valid: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Text to score after each epoch. Without it, a tenth is held out."),
    ] = None,
    text_col: flags.TextColumn = "text",
    encoding: flags.Encoding = None,
    epochs: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most passes over the text. The best one is kept.")
    ] = 10,
    patience: Annotated[
        int, typer.Option(min=1, metavar="N", help="Stop after so many epochs without a lower perplexity.")
    ] = 2,
    workers: flags.Workers = 1,
    min_workers: flags.MinWorkers = None,
    virtual_workers: flags.VirtualWorkers = None,
    start_timeout: flags.StartTimeout = None,
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Lines per step, over all workers; as many as hold about 1,000 words."),
    ] = None,
    learning_rate: Annotated[
        float, typer.Option(min=0, max=1, metavar="X", help="Adam's rate after the warm-up.")
    ] = 5e-3,
    width: Annotated[
        int, typer.Option(min=1, max=4096, metavar="N", help="Size of a word's vector and of the state.")
    ] = 128,
    layers: Annotated[int, typer.Option(min=1, max=8, metavar="N", help="LSTM layers.")] = 1,
    dropout: Annotated[
        float, typer.Option(min=0, max=0.9, metavar="X", help="Share of the units dropped in training.")
    ] = 0.3,
    max_words: Annotated[
        int, typer.Option(min=1, max=1_000_000, metavar="N", help="Keep so many of the commonest words.")
    ] = 50_000,
    min_count: Annotated[int, typer.Option(min=1, max=2**31, metavar="N", help="A rarer word counts as unknown.")] = 2,
    lowercase: Annotated[bool, typer.Option("--lowercase", help="Ignore the case of letters.")] = False,
    pretokenized: Annotated[
        bool, typer.Option("--pretokenized", help="Split at white space only, and not at punctuation too.")
    ] = False,
    seed: flags.Seed = 0,
    checkpoint_dir: flags.Checkpoints = None,
    tensorboard_dir: flags.TensorBoard = None,
    overwrite: flags.Overwrite = False,
    config: flags.Config = None,
    master: flags.Master = None,
    conf: flags.Conf = None,
) -> None:
    """Learn to predict the next word of a line."""
    check_workers(workers, min_workers, virtual_workers)
    folder = result_folder("train_language_model", out, language_model.FILES, overwrite, train, valid)
    settings = language_job.Settings(**values_of(context, language_job.Settings._fields))
    with spark_session(context, warm_up=warm_up) as spark:
        language_job.train(
            spark, train, valid, folder, settings, checkpoint_dir=checkpoint_dir, tensorboard_dir=tensorboard_dir
        )


def score_text(
    context: typer.Context,
    model: Annotated[str, typer.Option(metavar="DIR", help="The --out of train_language_model.")],
    input: Annotated[str, typer.Option(metavar="PATH", help=_TEXT_FILES)],
    out: flags.NewFolder,
    text_col: flags.TextColumn = "text",
    encoding: flags.Encoding = None,
    config: flags.Config = None,
    master: flags.Master = None,
    conf: flags.Conf = None,
) -> None:
    """Give each line of a corpus its perplexity under a language model."""
    loaded = language_model.LanguageModel.load(model)
    with spark_session(context) as spark:
        language_job.score(spark, loaded, input, out, text_col, encoding=encoding)
