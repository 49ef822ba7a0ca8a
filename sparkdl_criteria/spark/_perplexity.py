"""The perplexity of each text under a pretrained language model, and that of a corpus."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql

from sparkdl_criteria.interop.api import require
from sparkdl_criteria.spark.cluster.shipping import ship
from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.spark.data.append import with_columns

if TYPE_CHECKING:
    from sparkdl_criteria.interop.causal_lm.scorer import TextScorer

COLUMNS = PERPLEXITY, TOKENS = "perplexity", "tokens"
_TEXTS = "texts"
# So much text is tokenized and sorted by length at a time. It fills about 60 batches.
_POOL_BYTES = 1 << 17


def with_perplexity(
    df: DataFrame,
    model: str | os.PathLike[str],
    text_col: str = "text",
    *,
    window: int | None = None,
    stride: int | None = None,
) -> DataFrame:
    """Add each text's perplexity under a pretrained causal language model, and its number of tokens.

        perplexity = exp(the mean over the text's tokens of -log p(token | the tokens before it))

    The model's begin-of-text token goes first, so every token of the text is scored. A text gets the value that it has
    alone, within float32 rounding. This call loads the model on the driver and sends it to the executors, which need no
    internet. The scoring is lazy, and each action repeats it: write or cache the result if you use it twice. Each
    partition is one task, so `df` should have at least as many as there are cores. It needs the extra `huggingface`.

    Parameters
    ----------
    df : DataFrame
        One text in each row.
    model : str or path-like
        ``hf://OWNER/NAME`` or ``hf://OWNER/NAME@REVISION`` on the Hugging Face Hub, or a folder on the driver with a
        model and its tokenizer from `save_pretrained`. The weights must be safetensors. Its own code is never run.
    text_col : str
        The column of strings to score.
    window : int, optional
        The most tokens that the model sees at once, the begin token included. By default the model's context, but at
        most 8,192, or 2,048 if it states none.
    stride : int, optional
        A longer text is read in windows that start every `stride` tokens, and each scores the tokens that no earlier
        one has. It must be less than `window`, and is by default half of it.

    Returns
    -------
    DataFrame
        `df` with the columns `perplexity` (double) and `tokens` (long). Both are null for a text that is null or has no
        tokens.

    See Also
    --------
    corpus_perplexity : The perplexity of all these texts together.

    Examples
    --------
    >>> from sparkdl_criteria.spark import with_perplexity
    >>> texts = spark.createDataFrame([("The cat sat on the mat.",), ("mat the on sat.",), ("",)], ["text"])
    >>> scored = with_perplexity(texts.coalesce(1), "hf://distilbert/distilgpt2")
    >>> [(row.tokens, row.perplexity and round(row.perplexity, -1)) for row in scored.collect()]
    [(7, 110.0), (5, 3840.0), (None, None)]
    """
    owner = "with_perplexity"
    text, field = columns.find(owner, columns.checked_frame(owner, "df", df), "text_col", text_col)
    if not isinstance(field.dataType, types.StringType | types.NullType):
        raise TypeError(f"{owner}: text_col {text_col!r} is {field.dataType.simpleString()}, expected strings")
    if taken := [name for name in df.columns if name.lower() in COLUMNS]:
        raise ValueError(f"{owner}: there is already a column {taken[0]!r}; rename or drop it")
    return add_scores(owner, df, text, load_scorer(owner, model, window, stride))


def load_scorer(owner: str, model: str | os.PathLike[str], window: int | None, stride: int | None) -> "TextScorer":
    """Fetch, load and check a model. This needs no Spark session."""
    require(owner, "transformers")
    require(owner, "torch")
    from sparkdl_criteria.interop.causal_lm.scorer import TextScorer

    return TextScorer(owner, model, window, stride)


def add_scores(owner: str, df: DataFrame, text: Column, scorer: "TextScorer") -> DataFrame:
    """`df` with the `COLUMNS` for `text`."""
    shipped = ship(df, scorer)

    def compute(_: int, given: list[pa.Array]) -> Iterator[list[pa.Array]]:
        for pool in _pools(given[0]):
            losses, tokens = shipped.value.score([(data or b"").decode(errors="replace") for data in pool.to_pylist()])
            with np.errstate(all="ignore"):
                yield [pa.array(values, mask=tokens == 0) for values in (np.exp(losses / tokens), tokens)]

    added = [types.StructField(PERPLEXITY, types.DoubleType()), types.StructField(TOKENS, types.LongType())]
    # As bytes, since Spark lets a string hold invalid UTF-8, which Arrow would refuse to decode.
    return with_columns(owner, df, [text.cast("string").cast("binary")], added, compute)


def _pools(texts: pa.Array) -> Iterator[pa.Array]:
    """Consecutive slices of about `_POOL_BYTES`."""
    ends = np.cumsum(pc.binary_length(texts).fill_null(0).to_numpy(), dtype=np.int64)
    start = 0
    while start < len(texts):
        stop = int(np.searchsorted(ends, ends[start] + _POOL_BYTES, "right"))
        yield texts[start:stop]
        start = stop


def corpus_perplexity(scored: DataFrame, by: str | Sequence[str] | None = None) -> DataFrame:
    """The perplexity of a whole corpus, or of each group of its texts, from the result of `with_perplexity`.

        exp(the sum of tokens * log(perplexity) / the sum of tokens)

    Every token counts the same, so this is not the mean of the texts' perplexities, and it does not depend on the
    partitions. It needs no model: `scored` may be filtered, or read back from files.

    Parameters
    ----------
    scored : DataFrame
        Has the columns `perplexity` and `tokens`. Rows where one is null are left out.
    by : str or list of str, optional
        The columns to group by.

    Returns
    -------
    DataFrame
        One row, or one for each group with the highest perplexity first. After the `by` columns it has `perplexity`,
        which is null without any token, and the numbers of `tokens` and of `texts` that were scored.

    Examples
    --------
    >>> from sparkdl_criteria.spark import corpus_perplexity
    >>> rows = [("news", 2.0, 3), ("news", 32.0, 1), ("forum", 64.0, 4)]
    >>> scored = spark.createDataFrame(rows, ["source", "perplexity", "tokens"])
    >>> round(corpus_perplexity(scored).first().perplexity, 6)
    16.0
    >>> [(row.source, round(row.perplexity, 6), row.texts) for row in corpus_perplexity(scored, "source").collect()]
    [('forum', 64.0, 1), ('news', 4.0, 2)]
    """
    owner = "corpus_perplexity"
    columns.checked_frame(owner, "scored", scored, needs_arrow=False)
    present = {field.name.lower(): field.dataType for field in scored.schema}
    for name in COLUMNS:
        if not isinstance(present.get(name), types.NumericType | types.NullType):
            raise ValueError(
                f"{owner}: scored has no column of numbers called {name!r} among {scored.dtypes!r:.500}; pass the "
                "result of with_perplexity, and cast columns that were read as strings"
            )
    names = [] if by is None else [by] if isinstance(by, str) or not isinstance(by, Sequence) else list(by)
    keys = [columns.key(owner, scored, "by", name).alias(f"key{k}") for k, name in enumerate(names)]
    if taken := [name for name in names if name.lower() in (*COLUMNS, _TEXTS)]:
        raise ValueError(f"{owner}: by is {taken[0]!r}, which the result has too; copy it under another name")
    loss = sql.col(TOKENS) * sql.log(PERPLEXITY)
    tokens = sql.when(loss.isNotNull() & (sql.col(TOKENS) > 0), sql.col(TOKENS).cast("long"))
    totals = scored.groupBy(*keys).agg(
        sql.exp(sql.sum(loss) / sql.sum(tokens)).alias(PERPLEXITY),
        sql.coalesce(sql.sum(tokens), sql.lit(0)).alias(TOKENS),
        sql.count(tokens).alias(_TEXTS),
    )
    return totals.orderBy(sql.desc(PERPLEXITY), *totals.columns[: len(keys)]).toDF(*names, *COLUMNS, _TEXTS)
