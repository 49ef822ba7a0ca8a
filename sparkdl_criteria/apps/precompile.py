"""The `compile` command: filling the kernel cache by running criteria, models and jobs on made-up rows."""

import contextlib
import enum
import functools
import importlib
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import warming
from sparkdl_criteria.apps.call_text import CallParser
from sparkdl_criteria.backend import cache, jit
from sparkdl_criteria.core.files import local_path
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, like, values_of
from sparkdl_criteria.criteria.engine.base import BuiltInCriterion
from sparkdl_criteria.layers.readers import readers_of
from sparkdl_criteria.spark.cluster.shipping import Shipped
from sparkdl_criteria.spark.data.chunks import Chunks
from sparkdl_criteria.spark.scorer import Scorer
from sparkdl_criteria.spark.tally import Tally
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.samples import Roles, Samples

OWNER = "compile"
_LENGTHS = np.array([3, 4, 5, 6])
_ROWS = len(_LENGTHS)
# Softmax has one kernel for few classes and one for many.
_CLASSES = 3, 40
#: A name to show, and the function that uses its kernels.
Target = tuple[str, Callable[[], None]]


class Job(str, enum.Enum):
    """The values of `--job`. The package of each has a module `warm_up`."""

    TAGGER = "tagger"
    LANGUAGE_MODEL = "language-model"
    SEGMENTER = "segmenter"
    RECOMMENDER = "recommender"


class FloatType(str, enum.Enum):
    """The values of `--dtype`."""

    FLOAT32 = "float32"
    FLOAT64 = "float64"


def of_job(job: Job) -> Target:
    """A job with its default network."""
    return job.value, importlib.import_module(f"sparkdl_criteria.apps.{job.name.lower()}.warm_up").warm_up


def of_criterion(text: str, dtype: FloatType) -> Target:
    """A criterion as `--criterion` spells it."""
    criterion = CallParser(OWNER, "criterion", BuiltInCriterion, {}, {}).parse(text)
    return text, functools.partial(_run_criterion, text, criterion.reset(seed=0), np.dtype(dtype.value))


def of_model(file: str, dtype: FloatType, row_shape: Sequence[int] | None) -> Target:
    """A file from `Layer.save`."""
    if not (path := local_path(OWNER, file)).is_file():
        raise FileNotFoundError(
            f"{OWNER}: --model is {file}, expected a file from model.save; for the result of a job, pass --job"
        )
    model = sdc.load(path)
    return file, functools.partial(_run_model, file, model, _input_of(file, model, np.dtype(dtype.value), row_shape))


def run(targets: Sequence[Target]) -> None:
    """Compile what the cache lacks, and say how much that was."""
    if not (folder := cache.writable_folder()) or not _is_chosen(os.fspath(folder)):
        raise OSError(f"{OWNER}: the kernel cache cannot be written; set NUMBA_CACHE_DIR to a writable folder")
    if os.environ.get("NUMBA_CPU_NAME", "generic") != "generic" and "NUMBA_CPU_FEATURES" not in os.environ:
        raise ValueError(
            f"{OWNER}: NUMBA_CPU_NAME is set alone, so the kernels would still use all features of this processor; "
            "set NUMBA_CPU_FEATURES too, to an empty value for the features that the name stands for"
        )
    for name, use_kernels in targets:
        before = cache.state()[1]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # They would be about the made-up rows.
            use_kernels()
        print(f"{cache.state()[1] - before:4} new kernels for {name}", flush=True)
    if not jit.uses_internals():
        raise OSError(f"{OWNER}: this numba allows no kernel cache; follow the warning above")
    print(f"The kernels for {jit.toolchain().processor} are in {folder}")


def _is_chosen(folder: str) -> bool:
    """An image would lack the kernels if they went to a default folder in place of the one that the user named."""
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    return not chosen or os.path.abspath(chosen) == os.path.abspath(os.path.dirname(folder))


def _run_criterion(text: str, criterion: sdc.Criterion, dtype: np.dtype) -> None:
    """Use it on every form of rows that it takes, as `evaluate`, `with_loss` and `fit` do."""
    scorer, taken = functools.partial(Scorer, criterion=Shipped(criterion), model=None), False
    for size in _input_sizes(criterion):
        for rows in _candidates(size, dtype):
            with contextlib.suppress(ValueError, TypeError):
                Tally(None, {}).score(scorer(rows.roles), rows, None, Chunks())
                taken = True
                warming.train(_plan(sdc.Identity(), criterion), rows)
                Tally("row", {}).score(scorer(rows.roles), rows, pa.array(rows.origins), Chunks())
    if not taken:
        raise ValueError(
            f"{OWNER}: {text:.80} takes none of the rows that this command can make up; name its parts one by one, or "
            "call it once on your own arrays while the image is built"
        )


def _input_sizes(criterion: sdc.Criterion) -> list[int]:
    """The sizes of the last axis to try. Some criteria take only one."""
    fixed = [getattr(member, name, None) for member in criterion._members() for name in ("input_size", "n_classes")]
    weights = [getattr(member, "weights", None) for member in criterion._members()]
    fixed += [len(array) for array in weights if isinstance(array, np.ndarray)]
    return sorted({*_CLASSES, *filter(None, fixed)})


def _candidates(size: int, dtype: np.dtype) -> Iterator[Samples]:
    """Rows in the usual forms of inputs and targets. A target of 1 is valid for nearly all criteria."""
    random = np.random.default_rng(0)

    def scores(*shape: int) -> np.ndarray:
        return random.uniform(0.1, 0.9, shape).astype(dtype)

    flat, steps = scores(_ROWS, size), Sequences(scores(_LENGTHS.sum(), size), _LENGTHS)
    for x in (flat, steps):
        yield _rows([x], [like(x, np.ones_like(values_of(x)))])
    for kind in (np.int32, np.int64, dtype):
        labels = np.ones(_ROWS, kind)
        yield _rows([scores(_ROWS)], [labels])
        yield _rows([flat], [labels])
        yield _rows([flat], [np.ones(flat.shape, kind)])
        yield _rows([steps], [Sequences(np.ones(_LENGTHS.sum(), kind), _LENGTHS)])
        yield _rows([steps], [Sequences(np.full(_ROWS, 2, kind), np.ones(_ROWS, np.int64))])
        for cells in ((8, 8), (8, 8, 8)):
            yield _rows([scores(_ROWS, size, *cells)], [np.ones((_ROWS, *cells), kind)])
        yield _rows([flat, scores(_ROWS, size)], [labels])
        yield _rows([scores(_ROWS), scores(_ROWS)], [labels])
    for count in (1, 2, 3):
        yield _rows([scores(_ROWS, size) for _ in range(count)], [])


def _input_of(file: str, model: sdc.Layer, dtype: np.dtype, row_shape: Sequence[int] | None) -> list[Batch]:
    """Batches for a model, whose first layer may tell the shape of a row."""
    first = readers_of(model, "input")[0].layer
    if isinstance(first, sdc.LookupTable):
        ids = [np.ones((_ROWS, *row_shape) if row_shape else _LENGTHS.sum(), kind) for kind in (np.int32, np.int64)]
        return [array if row_shape else Sequences(array, _LENGTHS) for array in ids]
    if row_shape is None and isinstance(first, sdc.Linear):
        row_shape = [first.input_size]
    if row_shape is None:
        raise ValueError(f"{OWNER}: {file} does not tell the shape of its input; pass that of a row as --input-shape")
    return [np.random.default_rng(0).random((_ROWS, *row_shape)).astype(dtype)]


def _run_model(file: str, model: sdc.Layer, inputs: list[Batch]) -> None:
    """Use it as `predict` does, and train it with Adam."""
    for x in inputs:
        try:
            y = Chunks().output(Shipped(model), _rows([x], []))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{OWNER}: {file} refuses the made-up rows ({error}); pass the shape of a row as --input-shape, or if "
                "it reads several columns, call it once on your own arrays while the image is built"
            ) from None
        if isinstance(y, np.ndarray | Sequences) and not all(weight.frozen for weight in model._parameters()):
            warming.train(_plan(model, sdc.MSECriterion()), _rows([x], [like(y, np.zeros_like(values_of(y)))]))


def _plan(model: sdc.Layer, criterion: sdc.Criterion) -> Plan:
    return Plan(model, criterion, sdc.Adam(), _ROWS, 1, 0, math.inf)


def _rows(inputs: list[Batch], targets: list[Batch]) -> Samples:
    """As they come from Arrow, where every column of arrays is `Sequences`."""
    names = [f"input {k}" for k in range(len(inputs))]
    columns = [
        batch if isinstance(batch, np.ndarray) and batch.ndim == 1 else as_sequences(batch)
        for batch in (*inputs, *targets)
    ]
    return Samples(
        Roles(names if len(names) > 1 else names[0], "target" if targets else None), columns, np.arange(_ROWS)
    )
