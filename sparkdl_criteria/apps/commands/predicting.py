"""The flags of `predict`."""

from typing import Annotated

import typer

from sparkdl_criteria.apps import flags, prediction
from sparkdl_criteria.apps.commands.shared import listed_names, spark_session
from sparkdl_criteria.apps.data.numbers import NumberFormat
from sparkdl_criteria.apps.recommender.model import MAX_K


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
    out: flags.NewFolder,
    input: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help=f"Data as for training, or plain text; it needs no labels. {flags.ANYWHERE} "
            "Only a recommender does without, and then serves all users of training.",
        ),
    ] = None,
    input_col: Annotated[
        str | None,
        typer.Option(
            "--input-col",
            "--words-col",
            "--user-col",
            metavar="NAME",
            help="The column that the model reads; words, text, image, user or features. In a column file, its number.",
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
    top_k: Annotated[
        int | None, typer.Option(min=1, max=MAX_K, metavar="N", help="For a recommender: the items for each user; 10.")
    ] = None,
    columns: flags.ColumnNames = None,
    config: flags.Config = None,
    master: flags.Master = None,
    conf: flags.Conf = None,
) -> None:
    """Apply a saved or pretrained model to new data.

    A tagger adds predicted_tags to each row, and predicted_spans if they mark entities. A language model adds its
    perplexity, a recommender its recommendations, and any other model a prediction. NIfTI and PNG images get masks of
    their own format.
    """
    if input == "":
        raise ValueError("predict: the path of the input is empty, expected a file, a folder or a glob")
    if input is None and not prediction.is_recommender(model):
        raise typer.BadParameter(
            f"Missing option '--input', which only a recommender does without, and {model} is none"
        )
    number_format = NumberFormat(decimal_comma, thousands, percent)
    settings = prediction.Settings(
        input or "", out, input_col, pretokenized, scores, tags_col, sentence_col, encoding, number_format
    )._replace(by=by, window=window, stride=stride, top_k=top_k, columns=listed_names(columns))
    job = prediction.load(model, settings)
    with spark_session(context, job.large_model) as spark:
        job.run(spark)
