"""The job that scores a corpus with a pretrained language model from Hugging Face."""

import math
from typing import TYPE_CHECKING

from pyspark.sql import DataFrame, SparkSession, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import output
from sparkdl_criteria.apps.data.messages import printable
from sparkdl_criteria.apps.data.spark_errors import reading
from sparkdl_criteria.apps.language_model import corpus
from sparkdl_criteria.spark import corpus_perplexity
from sparkdl_criteria.spark._perplexity import COLUMNS, PERPLEXITY, add_scores
from sparkdl_criteria.spark.cluster.sessions import default_splits
from sparkdl_criteria.spark.data import columns

if TYPE_CHECKING:
    from sparkdl_criteria.interop.causal_lm.scorer import TextScorer

_OWNER = "predict"
_TEXT, _GROUP, _ROW = "--text", "--by", "--row"
# With the smallest models, a task's text takes from a few seconds to a few minutes.
_MIN_TASK_BYTES, _MAX_TASK_BYTES = 1 << 13, 1 << 18
_MAX_TASKS = 10_000
_PRINTED_GROUPS = 50


def run(
    spark: SparkSession, scorer: "TextScorer", path: str, out: str, text_col: str, by: str | None, encoding: str | None
) -> None:
    """Write the rows of a corpus with their scores. The summary is read from there, so the model runs once."""
    output.check_free(spark, _OWNER, out)
    rows, text_col = corpus.read(spark, _OWNER, path, text_col, encoding, keep_rows=True)
    if by is not None:
        columns.key(_OWNER, rows, _GROUP, by)
    with_text = rows.select("*", corpus.text_column(_OWNER, rows, text_col, corpus.text_flag(_OWNER)).alias(_TEXT))
    with reading(_OWNER, path):
        spread = _spread(output.rename_clashing(with_text, COLUMNS))
    written = output.write(_OWNER, add_scores(_OWNER, spread, sql.col(_TEXT), scorer).drop(_TEXT), out)
    with reading(_OWNER, out):
        lines = _summary(written, scorer)
        if by is not None:
            lines += _group_lines(_with_group(written, rows.schema, by), by)
    print(*lines, f"Result      {out}", sep="\n", flush=True)


def _spread(rows: DataFrame) -> DataFrame:
    """The rows in their order, in tasks for all cores. Spark would give one task megabytes, which take it hours."""
    size, count = rows.agg(sql.sum(sql.octet_length(_TEXT)), sql.count("*")).collect()[0]
    cores, size = default_splits(rows.sparkSession) or 1, size or 0
    tasks = min(cores * math.ceil(size / _MAX_TASK_BYTES / cores), math.ceil(size / _MIN_TASK_BYTES), count, _MAX_TASKS)
    numbered = rows.withColumn(_ROW, sql.monotonically_increasing_id())
    return numbered.repartitionByRange(max(tasks, 1), _ROW).sortWithinPartitions(_ROW).drop(_ROW)


def _summary(written: DataFrame, scorer: "TextScorer") -> list[str]:
    total = corpus_perplexity(written).collect()[0]
    count, tenths = written.agg(sql.count("*"), sql.percentile_approx(PERPLEXITY, [0.1, 0.5, 0.9])).collect()[0]
    lines = [f"Texts       {count:,}, of which {count - total.texts:,} have no tokens and no score"]
    if total.texts:
        lines += [
            f"Perplexity  {total.perplexity:.2f} over {total.tokens:,} tokens",
            "By text     a tenth are under {:,.1f}, half under {:,.1f}, a tenth over {:,.1f}".format(*tenths),
            f"Window      {scorer.window:,} tokens, with a stride of {scorer.stride:,} for longer texts",
        ]
    return lines


def _with_group(written: DataFrame, given: types.StructType, by: str) -> DataFrame:
    """The scores beside the column that `by` names in the input, whose schema is `given`."""
    # The output may have renamed a column, and CSV holds a struct as JSON.
    stored = [(sql.col(columns.quoted(field.name)), field.dataType) for field in written.schema]
    restored = [
        (column if dtype == field.dataType else sql.from_json(column, field.dataType.json())).alias(field.name)
        for (column, dtype), field in zip(stored, given, strict=False)
        if by.lower().lstrip("`").startswith(field.name.lower())
    ]
    rows = written.select(*restored, sql.struct(*COLUMNS).alias(_ROW))
    return rows.select(columns.key(_OWNER, rows, _GROUP, by).alias(_GROUP), *(f"`{_ROW}`.{name}" for name in COLUMNS))


def _group_lines(scores: DataFrame, by: str) -> list[str]:
    groups = corpus_perplexity(scores, _GROUP)
    lines = [
        f"{'none' if perplexity is None else f'{perplexity:.2f}':<11} {printable(key)} "
        f"({texts:,} texts, {tokens:,} tokens)"
        for key, perplexity, tokens, texts in groups.take(_PRINTED_GROUPS + 1)
    ]
    if len(lines) > _PRINTED_GROUPS:
        lines[-1] = f"and {groups.count() - _PRINTED_GROUPS:,} more; corpus_perplexity gives all from the result"
    return ["", f"By {by}, the highest perplexity first", *lines, ""]
