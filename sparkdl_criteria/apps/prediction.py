"""The job that applies any saved model to new data."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pyspark.sql import SparkSession
from pyspark.sql import functions as sql

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import perplexity
from sparkdl_criteria.apps.data import datasets, event_files, output, tagged_text, values, word_rows
from sparkdl_criteria.apps.data.column_files import WORDS, ColumnChoice
from sparkdl_criteria.apps.data.numbers import NumberFormat
from sparkdl_criteria.apps.data.sources import FileFormat
from sparkdl_criteria.apps.language_model import LanguageModel
from sparkdl_criteria.apps.language_model import job as language_job
from sparkdl_criteria.apps.recommender import Recommender, recommending
from sparkdl_criteria.apps.recommender.folder import FILES as RECOMMENDER_FILES
from sparkdl_criteria.apps.tagger import Tagger
from sparkdl_criteria.apps.tagger.folder import read_vocabulary
from sparkdl_criteria.apps.vocabulary import clitics_in
from sparkdl_criteria.core.files import local_path
from sparkdl_criteria.spark._perplexity import load_scorer
from sparkdl_criteria.spark._predict import predicted
from sparkdl_criteria.spark.data import columns

OWNER = "predict"
# Letters and digits with the marks inside a word, or any other visible character by itself.
_WORD = r"(?U)\w+(?:['\u2019.-]\w+|(?<=\d)[,:]\d+)*|\S"
_INPUT = "--input-col"


class Settings(NamedTuple):
    """The command's flags. Only a recommender can do without an `input`, which is then empty."""

    input: str
    out: str
    input_col: str | None = None
    pretokenized: bool = False
    scores: bool = False
    tags_col: str | None = None
    sentence_col: str | None = None
    encoding: str | None = None
    number_format: NumberFormat = NumberFormat()
    by: str | None = None
    window: int | None = None
    stride: int | None = None
    top_k: int | None = None
    columns: Sequence[str] | None = None


class Job(NamedTuple):
    """A loaded model, ready to be applied."""

    run: Callable[[SparkSession], None]
    #: Whether it is a tagger with an encoder, which should have all cores even if the input is one partition.
    large_model: bool = False


def load(model: str, settings: Settings) -> Job:
    """Load a model's folder or file, and return the job that applies it. Errors come before Spark is started."""
    recommends = is_recommender(model)
    if not recommends and (settings.top_k or settings.columns is not None):
        raise ValueError(f"{OWNER}: --top-k and --columns are for a recommender, and {model} is none; leave them out")
    if not recommends and _is_pretrained(model):
        _refuse_tagger_flags(model, settings)
        scorer, column = load_scorer(OWNER, model, settings.window, settings.stride), settings.input_col or "text"
        return Job(
            lambda spark: perplexity.run(
                spark, scorer, settings.input, settings.out, column, settings.by, settings.encoding
            )
        )
    path = local_path(OWNER, model)
    words = path / "vocabulary.json"
    is_tagger = words.is_file() and "tags" in read_vocabulary(OWNER, words, "a training job")
    if not is_tagger:
        _refuse_tagger_flags(model, settings)
    if path.exists() and (settings.by, settings.window, settings.stride) != (None, None, None):
        raise ValueError(
            f"{OWNER}: --by, --window and --stride are for a language model from Hugging Face, and {model} is none; "
            "leave them out"
        )
    if recommends:
        recommender, k = Recommender.load(path), settings.top_k or 10
        layout = event_files.Layout({"user": settings.input_col}, settings.columns, settings.encoding)
        return Job(lambda spark: recommending.run(spark, recommender, settings.input or None, settings.out, layout, k))
    if is_tagger:
        tagger = Tagger.load(path)
        return Job(lambda spark: _tag(spark, tagger, settings), tagger._has_encoder)
    if words.is_file():
        language, column = LanguageModel.load(path), settings.input_col or "text"
        return Job(
            lambda spark: language_job.score(
                spark, language, settings.input, settings.out, column, OWNER, settings.encoding
            )
        )
    if (path / "segmenter.json").is_file():
        from sparkdl_criteria.apps.segmenter import Segmenter, labelling  # Only this needs nibabel.

        segmenter = Segmenter.load(path)
        return Job(
            lambda spark: labelling.run(
                spark, segmenter, settings.input, settings.out, settings.input_col, settings.encoding
            )
        )
    if not path.is_file():
        raise FileNotFoundError(
            f"{OWNER}: {model} holds no model; pass the --out of a training job, a file from model.save, "
            "a folder from transformers' save_pretrained, or hf://OWNER/NAME for a model on the Hugging Face Hub"
        )
    layer = sdc.load(path)
    return Job(lambda spark: _apply(spark, layer, settings))


def is_recommender(model: str) -> bool:
    """Whether this is the folder of one."""
    if model.startswith("hf://") or not any((local_path(OWNER, model) / name).is_file() for name in RECOMMENDER_FILES):
        return False
    if (local_path(OWNER, model) / "model.safetensors").is_file():
        raise ValueError(
            f"{OWNER}: {model} holds two models, as after --overwrite by another job; move either model.safetensors or "
            f"{' and '.join(RECOMMENDER_FILES)} away"
        )
    return True


def _is_pretrained(model: str) -> bool:
    """Whether this names a model from Hugging Face. A user may keep a config.json beside a model of ours."""
    if model.startswith("hf://"):
        return True
    has = [(local_path(OWNER, model) / name).is_file() for name in ("config.json", "vocabulary.json", "segmenter.json")]
    return has == [True, False, False]


def _refuse_tagger_flags(model: str, settings: Settings) -> None:
    if settings.pretokenized or settings.scores or settings.tags_col or settings.sentence_col:
        raise ValueError(
            f"{OWNER}: --pretokenized, --scores, --tags-col and --sentence-col are for a tagger, and {model} is none; "
            "leave them out"
        )


def _read_words(spark: SparkSession, tagger: Tagger, settings: Settings) -> tuple[datasets.Dataset, datasets.Field]:
    """The input with one sentence per row, and its column of words or of untokenized text."""
    name, usual = settings.input_col, (*WORDS[:2], "text", *WORDS[2:])
    choice = (
        None
        if name == "text"
        else ColumnChoice(name, settings.tags_col, _INPUT, tagger._vocabulary.tags, settings.sentence_col)
    )
    dataset = datasets.read(
        spark, OWNER, settings.input, FileFormat.TEXT, [name] if name else usual, settings.encoding, choice
    )
    name = None if dataset.source.format in (FileFormat.TEXT, FileFormat.CONLLU) else name
    field = dataset.field(_INPUT, name, *usual)
    # Short texts, such as queries, may all be single words.
    if not _is_prose(field) or settings.sentence_col or word_rows.usual_column(dataset, field):
        dataset = word_rows.as_sentences(dataset, field, settings.sentence_col)
    return dataset, dataset.field(_INPUT, name, *usual)


def _is_prose(field: datasets.Field) -> bool:
    return field.type.typeName() == "string" and field.name.lower() not in WORDS


def _tag(spark: SparkSession, tagger: Tagger, settings: Settings) -> None:
    output.check_free(spark, OWNER, settings.out)
    dataset, field = _read_words(spark, tagger, settings)
    rows, is_prose = dataset.rows, _is_prose(field)
    if is_prose:
        pattern = sql.lit(r"(?U)\S+" if settings.pretokenized else _WORD)
        text = sql.coalesce(field.column, sql.lit(""))
        # Treebanks differ in whether the ends of "don't" and "John's" are words.
        if not settings.pretokenized and (clitics := clitics_in(tagger._vocabulary.words)):
            either = "|".join(clitics)
            text = sql.regexp_replace(text, rf"(?U)(?<=\w)({either})\b", " $1")
            pattern = sql.lit(rf"(?U)(?:{either})\b|{_WORD}")
        words = sql.regexp_extract_all(text, pattern, 0)
    else:
        words = values.words(dataset, field)
    dataset.reject(tagged_text.problem_in(words, field.name))
    if dataset.source.format in (FileFormat.TEXT, FileFormat.CONLLU):
        location = sql.col(datasets.LOCATION)
        number = location["row"].alias("line" if dataset.source.format == FileFormat.TEXT else "sentence")
        rows = dataset.located.select(
            location["file"].alias("file"), number, *(columns.quoted(name) for name in rows.columns if name != "file")
        )
    if dataset.source.format == FileFormat.CONLLU and dataset.rows.where(sql.isnotnull("tags")).isEmpty():
        rows = rows.drop("tags")
    added = tagger._added_columns(is_prose)
    scores = ["prediction", output.classes_column("prediction")] * settings.scores
    rows = output.rename_clashing(rows.select("*", words.alias(_INPUT)), added + scores)
    tagged = tagger._transform(OWNER, rows, sql.col(_INPUT), is_prose, settings.scores).drop(_INPUT)
    output.print_result(output.write(OWNER, tagged, settings.out), settings.out, added)


def _apply(spark: SparkSession, model: sdc.Layer, settings: Settings) -> None:
    output.check_free(spark, OWNER, settings.out)
    name = settings.input_col or "features"
    parts = [part.strip() for part in name.split(",")]
    dataset = datasets.read(spark, OWNER, settings.input, FileFormat.CSV, [name, *parts], settings.encoding)
    features = values.joined_numbers(dataset, _INPUT, name, settings.number_format)
    with dataset.naming_files():
        rows = output.rename_clashing(
            dataset.rows.select("*", features.alias(role := f"{_INPUT} {name}")), ["prediction"]
        )
        # `features` is the column `name` itself if that is an array of numbers.
        copies = dict(zip(rows.columns, [*dataset.rows.columns, name], strict=True))
        scored = predicted(dataset.scan(rows, copies), model, role, "prediction", kept=rows.columns[:-1])
        output.print_result(output.write(OWNER, scored, settings.out), settings.out, ["prediction"])
