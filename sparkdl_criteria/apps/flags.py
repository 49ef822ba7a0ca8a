"""The flags that several commands share."""

from typing import Annotated

import typer

from sparkdl_criteria.apps import settings_file
from sparkdl_criteria.apps.data.sources import codec

TABULAR = "Parquet, JSON Lines or CSV"
ANYWHERE = "A file, a folder or a quoted glob; the ending tells the format."

Out = Annotated[str, typer.Option(metavar="DIR", help="Folder for the model, metrics.json and report.html.")]
NewFolder = Annotated[
    str, typer.Option(metavar="PATH", help="A new folder or URI. It gets Parquet, unless it ends in .jsonl or .csv.")
]
Workers = Annotated[int, typer.Option(min=1, metavar="N", help="Spark tasks that train together.")]
MinWorkers = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Start, and go on after a loss, with so few workers; by default all."),
]
VirtualWorkers = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Give the same bits for any --workers up to this many."),
]
StartTimeout = Annotated[
    float | None, typer.Option(min=1, metavar="SECONDS", help="How long to wait for the workers' slots; 600.")
]
Seed = Annotated[int, typer.Option(min=0, max=2**32, metavar="N", help="Fixes the first weights and the batches.")]
Checkpoints = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="A shared folder or URI for checkpoints. The same command continues from them."),
]
TensorBoard = Annotated[
    str | None, typer.Option(metavar="DIR", help="Folder for TensorBoard logs. It needs the package tensorboardX.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result in DIR.")]
TextColumn = Annotated[str, typer.Option(metavar="NAME", help="The column of the text, in a table.")]
Encoding = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", callback=codec, help="Of text files that are not UTF-8, such as windows-1252 or utf-16."
    ),
]
TagsColumn = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="The column of the tags; tags, labels or ner_tags. In a column file, its number."
    ),
]
SentenceColumn = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="In a table with a word to a row, the column that tells the sentences apart."),
]
ColumnNames = Annotated[
    str | None,
    typer.Option(metavar="A,B,...", help="For a recommender's CSV with no header: its columns, as user,item,time."),
]
DecimalComma = Annotated[bool, typer.Option("--decimal-comma", help="Numbers in text are written as 0,5.")]
Thousands = Annotated[
    bool, typer.Option("--thousands", help="Numbers in text are written as 1,200, or with --decimal-comma as 1.200.")
]
Percent = Annotated[bool, typer.Option("--percent", help="Read 80% as 0.8.")]
Metrics = Annotated[
    list[str] | None,
    typer.Option(
        "--metric",
        metavar="NAME",
        help="Such as accuracy, auc or f1, or a call, perhaps with a name: 'top3=TopKAccuracy(3)'. May be repeated.",
    ),
]
Config = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        is_eager=True,
        callback=settings_file.apply,
        help="A TOML file with any of these flags, and Spark's settings under [spark]. The command line wins.",
    ),
]
Master = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Such as spark://HOST:7077, yarn or sc://HOST. Without one, Spark runs locally."),
]
Conf = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="A setting of Spark, such as spark.driver.memory=4g. May be repeated."),
]
