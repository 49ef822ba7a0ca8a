"""The flags of `compile`."""

import re
from typing import Annotated

import typer

from sparkdl_criteria.apps import precompile
from sparkdl_criteria.apps.precompile import FloatType, Job


def compile(
    job: Annotated[list[Job] | None, typer.Option(help="A job, with its default network. May be repeated.")] = None,
    criterion: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Such as mse, or a call: 'FocalCriterion(gamma=1)'. May be repeated."),
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A file from model.save. May be repeated.")
    ] = None,
    input_shape: Annotated[
        str | None,
        typer.Option(metavar="A,B,...", help="That of one row, unless --model starts with Linear or LookupTable."),
    ] = None,
    dtype: Annotated[
        list[FloatType] | None,
        typer.Option(show_default="float32", help="The input of --criterion and --model. May be repeated."),
    ] = None,
) -> None:
    """Fill the kernel cache, as while an image is built.

    It needs no Spark session and no Java. By default it compiles for the tagger, cross-entropy and mse. The variable
    NUMBA_CACHE_DIR chooses the folder, and NUMBA_CPU_NAME with NUMBA_CPU_FEATURES the processor.
    """
    if input_shape is not None and not (model and re.fullmatch(r"[1-9]\d*(, *[1-9]\d*)*", input_shape)):
        raise typer.BadParameter(f"--input-shape is {input_shape!r:.60}, expected sizes such as 3,32,32 and a --model")
    if not (job or criterion or model):
        job, criterion = [Job.TAGGER], ["cross-entropy", "mse"]
    shape = None if input_shape is None else list(map(int, input_shape.split(",")))
    targets = list(map(precompile.of_job, job or ()))
    for kind in dtype or [FloatType.FLOAT32]:
        targets += [precompile.of_criterion(text, kind) for text in criterion or ()]
        targets += [precompile.of_model(file, kind, shape) for file in model or ()]
    precompile.run(targets)
