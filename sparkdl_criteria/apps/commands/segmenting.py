"""The flags of `train-segmenter`."""

from typing import Annotated

import typer

from sparkdl_criteria.apps import flags
from sparkdl_criteria.apps.commands.shared import check_workers, listed_names, result_folder, spark_session, values_of
from sparkdl_criteria.apps.segmenter.losses import Loss
from sparkdl_criteria.apps.segmenter.warm_up import warm_up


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
    loss: Annotated[
        Loss, typer.Option(case_sensitive=False, help="Adding soft Dice gives small structures more weight.")
    ] = Loss.CROSS_ENTROPY,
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

    check_workers(workers, min_workers, virtual_workers)
    folder = result_folder("train_segmenter", out, segmenter.FILES, overwrite, train, valid)
    settings = segmenter.Settings(**values_of(context, segmenter.Settings._fields))._replace(
        classes=listed_names(classes), loss=loss
    )
    with spark_session(context, warm_up=lambda: warm_up(settings.loss)) as spark:
        segmenter.run(
            spark, train, valid, folder, settings, checkpoint_dir=checkpoint_dir, tensorboard_dir=tensorboard_dir
        )
