"""A model's output, or a criterion's loss, as a new column."""

import os
from collections.abc import Sequence

import numpy as np
from pyspark.sql import DataFrame

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import Batch
from sparkdl_criteria.core.tables import leaves
from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.criteria.engine.base import Criterion, checked_criterion
from sparkdl_criteria.layers.base import ArraySpec, Layer, checked_layer
from sparkdl_criteria.layers.branches import Identity
from sparkdl_criteria.spark import data_checks
from sparkdl_criteria.spark.cluster import worker_warnings
from sparkdl_criteria.spark.cluster.shipping import ship
from sparkdl_criteria.spark.data import outputs, selection
from sparkdl_criteria.spark.data.append import NewColumns, append
from sparkdl_criteria.spark.data.chunks import Chunks
from sparkdl_criteria.spark.data.scan import Scan
from sparkdl_criteria.spark.data.step_shapes import with_step_shapes
from sparkdl_criteria.spark.scorer import Scorer
from sparkdl_criteria.training.samples import Samples


def predict(
    df: DataFrame | str | os.PathLike[str],
    model: Layer,
    input_col: str | Sequence[str] = "features",
    output_col: str | Sequence[str] = "prediction",
    *,
    criterion: Criterion | None = None,
    top_k: int | None = None,
    score_col: str | None = None,
) -> DataFrame:
    """Add a column with a model's output for each row, or with the labels that a criterion decodes from it.

    A copy of the model runs in evaluation mode, so without dropout. Like any transformation this is lazy: the work is
    done, and a bad row is reported, when an action uses the result.

    Parameters
    ----------
    df : DataFrame, str or Path
        One sample in each row. A path to Parquet stands for `spark.read.parquet(path)`
        of the active session, and is faster for columns of arrays. A small job checks its files at once.
    model : Layer or torch.nn.Module
        The model, such as the `model` of a `Run`. If it holds a `TorchModule` or a layer of your own, the type of the
        new column comes from a trial on the first row, which this call runs at once.
    input_col, output_col : str or list of str
        The model's input, and the name of the new column. A model that takes or gives a table needs a list.
    criterion : Criterion, optional
        A criterion that has `decode`, or holds exactly one that does. The new column then has labels. A criterion
        that ranks its classes, as `LinearCrossEntropyCriterion` does, gives the `top_k` likeliest along a last axis,
        the likeliest first. Any other, such as `CRFCriterion` or `CTCCriterion`, gives the result of its `decode`.
    top_k : int, optional
        How many labels a criterion that ranks its classes gives. By default one.
    score_col : str, optional
        The name of a second new column, for the log-probabilities of those labels.

    Returns
    -------
    DataFrame
        `df` with the new columns.

    Examples
    --------
    >>> from sparkdl_criteria.spark import predict
    >>> df = spark.createDataFrame([([1.0, 2.0],), ([3.0, 0.0],)], ["features"])
    >>> model = sdc.Linear(2, 1, init_weight=[[1, 10]], init_bias=[0.5])
    >>> predict(df, model).collect()
    [Row(features=[1.0, 2.0], prediction=[21.5]), Row(features=[3.0, 0.0], prediction=[3.5])]
    >>> criterion = sdc.LinearCrossEntropyCriterion(2, 3, init_weight=[[1, 0], [0, 1], [-1, 0]], init_bias=[0, 0, 0])
    >>> [row.prediction for row in predict(df, sdc.Identity(), criterion=criterion, top_k=2).collect()]
    [[2, 1], [1, 2]]
    """
    return predicted(Scan.of("predict", df), model, input_col, output_col, criterion, top_k, score_col)


def predicted(
    scan: Scan,
    model: Layer,
    input_col: str | Sequence[str],
    output_col: str | Sequence[str],
    criterion: Criterion | None = None,
    top_k: int | None = None,
    score_col: str | None = None,
    kept: Sequence[str] | None = None,
) -> DataFrame:
    """`predict`, perhaps with only the `kept` columns beside the new ones. Spark cannot tell that others are unused."""
    df, model = scan.df, checked_layer("predict", "model", model)
    chosen = selection.select("predict", df, model, input_col)
    form, shipped = outputs.form_of("predict", df, model, chosen), ship(df, with_step_shapes(df, model, chosen))
    output = NewColumns(
        output_col, form.specs, lambda samples, chunks: chunks.output(shipped, samples), keeps_empty=form.keeps_empty
    )
    if criterion is not None:
        output = _decoded(df, output, checked_criterion("predict", criterion), top_k, score_col)
    elif top_k is not None or score_col is not None:
        raise ValueError(
            "predict: top_k and score_col need a LinearCrossEntropyCriterion; pass criterion=run.criterion"
        )
    return append("predict", scan, *chosen, output, kept=kept)


def _decoded(
    df: DataFrame, output: NewColumns, criterion: Criterion, top_k: int | None, score_col: str | None
) -> NewColumns:
    """The columns of labels, and perhaps of their scores, that `criterion` makes of the model's output."""
    decoder = criterion._only_decoder("predict")
    classes = decoder._ranked_classes()
    if not classes and (top_k is not None or score_col is not None):
        raise ValueError(f"predict: {decoder._name} gives only the likeliest labels; leave out top_k and score_col")
    k = checks.whole_number("predict", "top_k", 1 if top_k is None else top_k, 1, classes or 1)
    if isinstance(spec := output.specs, list):
        raise TypeError("predict: the model gives a table, expected the one array that the criterion reads")
    # `_top_k` replaces the last axis and `decode` drops it, unless it is the axis of the rows.
    names, specs = [output.names], [ArraySpec(spec.rank if classes else max(spec.rank - 1, 1), np.dtype(np.int64))]
    if score_col is not None:
        names.append(score_col)
        specs.append((decoder._output_layer() or Identity())._output_spec(spec))

    shipped = ship(df, decoder)

    def decode(samples: Samples, chunks: Chunks) -> list[Batch]:
        (batch,), decoder = leaves(output.compute(samples, chunks)), shipped.value
        with samples.naming_rows(after_model=True):
            try:
                return list(decoder._top_k(batch, k)[: len(names)]) if classes else [decoder.decode(batch)]
            except checks.BadShape as error:
                error.source = "model"
                raise

    return NewColumns(names, specs, decode, keeps_empty=output.keeps_empty)


def with_loss(
    df: DataFrame | str | os.PathLike[str],
    criterion: Criterion,
    input_col: str | Sequence[str] | None = None,
    target_col: str | Sequence[str] | None = "label",
    output_col: str = "loss",
    *,
    model: Layer | None = None,
) -> DataFrame:
    """Add a column with the loss that each row would have alone. Sort by it to find the worst rows.

    Like `predict`, this is lazy.

    Parameters
    ----------
    df : DataFrame, str or Path
        The predictions and targets, with one sample in each row. A path to Parquet is read as by `predict`.
    criterion : Criterion
        The loss.
    input_col : str or list of str, optional
        The criterion's input, by default "prediction". With `model` it is the model's input, by default "features".
        A table is a list of columns.
    target_col : str, list of str or None
        The target, in the same form. None for a criterion without one.
    output_col : str
        The name of the new column, which holds doubles.
    model : Layer or torch.nn.Module, optional
        A model whose output is the criterion's input. A copy runs in evaluation mode, in the same pass as the loss, so
        its output never leaves the worker.

    Returns
    -------
    DataFrame
        `df` with the new column.

    Examples
    --------
    >>> from sparkdl_criteria.spark import with_loss
    >>> df = spark.createDataFrame([(1.0, 1.0), (4.0, 1.0), (3.0, 1.0)], ["prediction", "label"])
    >>> with_loss(df, sdc.MSECriterion()).orderBy("loss", ascending=False).first()
    Row(prediction=4.0, label=1.0, loss=9.0)
    """
    df = (scan := Scan.of("with_loss", df)).df
    if checked_criterion("with_loss", criterion)._needs_batches():
        raise ValueError(
            f"with_loss: this {criterion._name} compares the rows of a batch, so a row alone has no loss; use evaluate "
            "with batch_size, and by= for the loss of some rows"
        )
    scorer, sources = Scorer.of("with_loss", df, criterion, model, input_col, target_col)
    forwarding, check = worker_warnings.lazy_forwarding(df.sparkSession), None

    def losses(samples: Samples, chunks: Chunks) -> np.ndarray:
        nonlocal check
        check = check or data_checks.TrueZeros(scorer.criterion.value)
        with forwarding():
            _, bound = scorer.run(samples, np.arange(len(samples.origins)), chunks)
            check.add(samples)
            if warning := check.warning():
                warn(warning)
        return bound.totals._group_losses(bound.group_offsets())

    new = NewColumns(output_col, ArraySpec(1, checks.FLOAT64), losses, scorer.criterion)
    return append("with_loss", scan, scorer.roles, sources, new)
