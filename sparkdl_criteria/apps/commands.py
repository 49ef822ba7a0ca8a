"""The commands and their flags."""

import contextlib
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from pyspark.sql import SparkSession

from sparkdl_criteria.apps import doctor as diagnostics
from sparkdl_criteria.apps import flags, prediction, scoring, session, settings_file, tagger
from sparkdl_criteria.apps.data.numbers import NumberFormat
from sparkdl_criteria.apps.language_model import job as language_job
from sparkdl_criteria.apps.language_model import model as language_model
from sparkdl_criteria.apps.results import ResultFolder

_TEXT_FILES = f"Text with a sentence or paragraph to a line, a CoNLL file, or {flags.TABULAR}. {flags.ANYWHERE}"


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
    _check_workers(workers, min_workers, virtual_workers)
    folder = _result_folder("train_tagger", out, tagger.FILES, overwrite, train, valid)
    settings = tagger.Settings(**_values(context, tagger.Settings._fields))._replace(model=model)
    with _session(context) as spark:
        tagger.run(
            spark, train, valid, folder, settings, checkpoint_dir=checkpoint_dir, tensorboard_dir=tensorboard_dir
        )


def train_segmenter(
    context: typer.Context,
    out: flags.Out,
    train: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help=f"A folder of NIfTI or PNG images and labels, or {flags.TABULAR} with nested arrays. "
            "Without it, the job learns the tissues of the MNI152 brain that comes with nilearn.",
        ),
    ] = None,
    valid: Annotated[
        str | None, typer.Option(metavar="PATH", help="Images to score. Without it, a fifth is held out.")
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Passes over the patches; 4, or as many as make 1,600 steps.")
    ] = None,
    workers: flags.Workers = 1,
    min_workers: flags.MinWorkers = None,
    virtual_workers: flags.VirtualWorkers = None,
    start_timeout: flags.StartTimeout = None,
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="Patches per step, over all workers.")] = 4,
    patch: Annotated[
        int | None, typer.Option(min=2, max=512, metavar="N", help="Side of a patch; 32, or 16 for volumes.")
    ] = None,
    width: Annotated[
        int | None, typer.Option(min=1, max=512, metavar="N", help="Channels of the network; 16, or 8 for volumes.")
    ] = None,
    scale_each: Annotated[
        bool, typer.Option("--scale-each", help="Standardise each image by itself, as for MRI from several scanners.")
    ] = False,
    classes: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Names for the labels, from the lowest to the highest.")
    ] = None,
    ignore_label: Annotated[
        int | None,
        typer.Option(
            min=-(2**31), max=2**31 - 1, metavar="N", help="A label that is neither learnt nor scored, such as 255."
        ),
    ] = None,
    image_col: Annotated[str | None, typer.Option(metavar="NAME", help="Their column; image or features.")] = None,
    label_col: Annotated[str | None, typer.Option(metavar="NAME", help="Their column; label or mask.")] = None,
    encoding: flags.Encoding = None,
    seed: flags.Seed = 0,
    checkpoint_dir: flags.Checkpoints = None,
    tensorboard_dir: flags.TensorBoard = None,
    overwrite: flags.Overwrite = False,
    config: flags.Config = None,
    master: flags.Master = None,
    conf: flags.Conf = None,
) -> None:
    """Learn to give each pixel or voxel a class."""
    from sparkdl_criteria.apps.segmenter import job as segmenter  # Other commands need not load nibabel and Pillow.

    _check_workers(workers, min_workers, virtual_workers)
    folder = _result_folder("train_segmenter", out, segmenter.FILES, overwrite, train, valid)
    settings = segmenter.Settings(**_values(context, segmenter.Settings._fields))._replace(classes=_names(classes))
    with _session(context) as spark:
        segmenter.run(
            spark, train, valid, folder, settings, checkpoint_dir=checkpoint_dir, tensorboard_dir=tensorboard_dir
        )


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
    _check_workers(workers, min_workers, virtual_workers)
    folder = _result_folder("train_language_model", out, language_model.FILES, overwrite, train, valid)
    settings = language_job.Settings(**_values(context, language_job.Settings._fields))
    with _session(context) as spark:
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
    with _session(context) as spark:
        language_job.score(spark, loaded, input, out, text_col, encoding=encoding)


def predict(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Option(
            metavar="DIR",
            help="The --out of any training command, a file from model.save, or a causal language model from "
            "Hugging Face, as hf://OWNER/NAME or a folder.",
        ),
    ],
    input: Annotated[
        str,
        typer.Option(metavar="PATH", help=f"Data as for training, or plain text; it needs no labels. {flags.ANYWHERE}"),
    ],
    out: flags.NewFolder,
    input_col: Annotated[
        str | None,
        typer.Option(
            "--input-col",
            "--words-col",
            metavar="NAME",
            help="The column that the model reads; words, text, image or features. In a column file, its number.",
        ),
    ] = None,
    tags_col: flags.TagsColumn = None,
    sentence_col: flags.SentenceColumn = None,
    encoding: flags.Encoding = None,
    decimal_comma: flags.DecimalComma = False,
    thousands: flags.Thousands = False,
    percent: flags.Percent = False,
    pretokenized: Annotated[
        bool, typer.Option("--pretokenized", help="For a tagger: split a text at white space only.")
    ] = False,
    scores: Annotated[
        bool, typer.Option("--scores", help="For a tagger: also store the logits as prediction, for evaluate.")
    ] = False,
    by: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="For a Hugging Face model: also print the perplexity by this column."),
    ] = None,
    window: Annotated[
        int | None,
        typer.Option(
            min=2, metavar="N", help="For a Hugging Face model: the tokens it sees at once; its context, up to 8,192."
        ),
    ] = None,
    stride: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The tokens from one window of a long text to the next; half a window."),
    ] = None,
    config: flags.Config = None,
    master: flags.Master = None,
    conf: flags.Conf = None,
) -> None:
    """Apply a saved or pretrained model to new data.

    A tagger adds predicted_tags to each row, a language model its perplexity, and any other model a prediction.
    NIfTI and PNG images get masks of their own format.
    """
    number_format = NumberFormat(decimal_comma, thousands, percent)
    settings = prediction.Settings(
        input, out, input_col, pretokenized, scores, tags_col, sentence_col, encoding, number_format, by, window, stride
    )
    job = prediction.load(model, settings)
    with _session(context) as spark:
        job(spark)


def evaluate(
    context: typer.Context,
    input: Annotated[
        str, typer.Option(metavar="PATH", help=f"Predictions and labels as {flags.TABULAR}. {flags.ANYWHERE}")
    ],
    criterion: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="Such as cross-entropy, mse or BCECriterion, or a call: 'FocalCriterion(gamma=1)'."
        ),
    ],
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="An argument of the criterion, such as index_base=0. May be repeated."),
    ] = None,
    per_step: Annotated[
        bool, typer.Option("--per-step", help="Rows are sequences: apply the criterion at each time step.")
    ] = False,
    padding_value: Annotated[
        float | None,
        typer.Option(metavar="X", help="The label that marks padding. With arrays of labels it implies --per-step."),
    ] = None,
    ignore_label: Annotated[
        float | None, typer.Option(metavar="X", help="A class label that is skipped, as -1 always is; such as -100.")
    ] = None,
    prediction_col: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            show_default="prediction",
            help="The criterion's input. A,B,C joins columns into one array; repeat the flag for a table of inputs.",
        ),
    ] = None,
    label_col: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", show_default="label", help="The same for the target, or '' for none."),
    ] = None,
    weight_col: Annotated[str | None, typer.Option(metavar="NAME", help="A row of weight 2 counts twice.")] = None,
    classes: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,...",
            help="The classes in the order of the scores, or the no and the yes of a binary criterion. "
            "Labels may then be these names.",
        ),
    ] = None,
    by: Annotated[str | None, typer.Option(metavar="NAME", help="Also score each value of this column.")] = None,
    worst: Annotated[
        int, typer.Option(min=0, max=10_000, metavar="N", help="Show so many rows of the highest loss.")
    ] = 10,
    id_col: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A column to show with those rows. May be repeated.")
    ] = None,
    encoding: flags.Encoding = None,
    decimal_comma: flags.DecimalComma = False,
    thousands: flags.Thousands = False,
    percent: flags.Percent = False,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Folder for metrics.json and report.html.")] = None,
    overwrite: flags.Overwrite = False,
    config: flags.Config = None,
    master: flags.Master = None,
    conf: flags.Conf = None,
) -> None:
    """Score any model's stored predictions.

    It gives the loss in total, by time step and by group, figures for each class, and the worst rows.
    """
    given = _values(context, scoring.Settings._fields)
    given |= {"option": settings_file.pairs(context, "option"), "classes": _names(classes), "id_col": id_col or ()}
    given |= {"prediction_col": prediction_col or ["prediction"], "label_col": label_col or ["label"]}
    settings = scoring.Settings(**given)
    settings.make_criterion()  # Report a wrong criterion before Spark starts.
    folder = None if out is None else ResultFolder("evaluate", out, [], overwrite)
    with _session(context) as spark:
        scoring.run(spark, settings, folder)


def doctor(
    context: typer.Context, config: flags.Config = None, master: flags.Master = None, conf: flags.Conf = None
) -> None:
    """Check the driver and each executor.

    It shows versions, cores, vector instructions and the kernel cache, and fails if something is missing.
    """
    driver = diagnostics.show_driver()
    with _session(context) as spark:
        faults = diagnostics.show_executors(spark, driver)
    if faults:
        raise OSError(f"doctor: {faults[0]}" + f" (and {len(faults) - 1} more faults above)" * (len(faults) > 1))
    print("\nNo fault was found")


#: The subcommands of `sparkdl-criteria`. `score_text` is left out, since `predict` covers it.
ALL = train_tagger, train_segmenter, train_language_model, predict, evaluate, doctor


def _session(context: typer.Context) -> contextlib.AbstractContextManager[SparkSession]:
    name, given = (context.command.name or "").replace("-", "_"), context.params
    pairs = settings_file.pairs(context, "conf")
    needed = given.get("min_workers") or given.get("workers", 1)
    return session.started(name, context.obj, given["master"], pairs, needed)


def _check_workers(workers: int, min_workers: int | None, virtual_workers: int | None) -> None:
    """`fit` would refuse these too, but only once the data has been read."""
    if min_workers and min_workers > workers:
        raise typer.BadParameter(f"--min-workers is {min_workers}, expected at most --workers, which is {workers}")
    if virtual_workers and virtual_workers < workers:
        raise typer.BadParameter(
            f"--virtual-workers is {virtual_workers}, expected at least --workers, which is {workers}"
        )


def _values(context: typer.Context, names: Sequence[str]) -> dict[str, Any]:
    return {name: context.params[name] for name in names}


def _names(listed: str | None) -> list[str] | None:
    return None if listed is None else [name.strip() for name in listed.split(",")]


def _result_folder(
    owner: str, out: str, files: Sequence[str], overwrite: bool, train: str | None, valid: str | None
) -> ResultFolder:
    if "" in (train, valid):
        raise ValueError(f"{owner}: {'--train' if train == '' else '--valid'} is empty, expected a path")
    if valid is not None and train is None:
        raise ValueError(f"{owner}: --valid is given without --train; pass both, or --train alone")
    return ResultFolder(owner, out, files, overwrite)
