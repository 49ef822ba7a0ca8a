"""The segmenter's job: read, cut, train, score, draw and write."""

import io
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pyspark.sql import SparkSession

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.data.spark_errors import reading
from sparkdl_criteria.apps.results import ResultFolder
from sparkdl_criteria.apps.segmenter import (
    brain,
    dataset_json,
    folders,
    masks,
    network,
    nifti,
    patches,
    picture,
    png,
    scores,
    tabular,
)
from sparkdl_criteria.apps.segmenter.cases import OWNER, UNLABELLED, Cases, PixelFormat
from sparkdl_criteria.apps.segmenter.losses import Loss
from sparkdl_criteria.spark import fit
from sparkdl_criteria.spark.cluster.slots import check_slots

FILES = (*network.FILES, picture.FILE)
WIDTHS = {2: 16, 3: 8}
# The learning rate decays to a twentieth over the run. The gradient of a few patches varies a lot in size, so it is
# clipped, and Adam's beta2 is low.
_LEARNING_RATE, _DECAY, _BETA2, _MAX_GRAD_NORM = 1e-2, 19, 0.99, 0.5
_MIN_STEPS, _MIN_EPOCHS = 1600, 4


class Settings(NamedTuple):
    """The command's flags. A value of None is chosen from the data."""

    epochs: int | None = None
    workers: int = 1
    batch_size: int = 4
    patch: int | None = None
    width: int | None = None
    seed: int = 0
    scale_each: bool = False
    classes: list[str] | None = None
    image_col: str | None = None
    label_col: str | None = None
    ignore_label: int | None = None
    encoding: str | None = None
    min_workers: int | None = None
    virtual_workers: int | None = None
    start_timeout: float | None = None
    loss: Loss = Loss.CROSS_ENTROPY

    @property
    def ignored(self) -> list[int]:
        """What `ignore_label` adds to the labels that a data set says to ignore."""
        return [] if self.ignore_label is None else [self.ignore_label]


def run(
    spark: SparkSession,
    train: str | None,
    valid: str | None,
    folder: ResultFolder,
    settings: Settings,
    **fit_folders: Any,
) -> None:
    """All data is checked before the training starts. `fit_folders` are those of `fit` for checkpoints and logs."""
    check_slots(spark, settings.workers, settings.min_workers)
    if train is None:
        print("No --train given: telling grey and white matter apart in the MNI152 brain", flush=True)
        settings = settings._replace(classes=settings.classes or brain.CLASSES)
    source = train or "the example"
    with reading(OWNER, source):
        training = brain.read(spark) if train is None else read(spark, train, settings, valid=valid)
        if train is not None:
            _print_found(train, training)
    held_out = None
    if valid is not None:
        with reading(OWNER, valid):
            _print_found(valid, held_out := read(spark, valid, settings, training=training))
        ours, theirs = training.channel_files, held_out.channel_files
        if len(ours) == len(theirs) > 1 and ours != theirs:
            raise ValueError(
                f"{OWNER}: the channels are {ours} in {train} but {theirs} in {valid}; name the files alike"
            )
    with reading(OWNER, source):
        palette, void = masks.check(list(filter(None, [training, held_out])), settings.classes, settings.ignore_label)
        training = training.ignoring(void + settings.ignored)
        training, held_out = training.split() if held_out is None else (training, held_out.ignoring(void))
        if ignored := sorted((training.reader.ignored | held_out.reader.ignored) - {UNLABELLED}):
            print(f"Ignoring the cells with label {', '.join(map(str, ignored))} in training and in the scores")
        stats = patches.collect_stats(training, settings.patch, source)
    with reading(OWNER, valid or source):
        all_stats = stats + patches.collect_stats(held_out, settings.patch, valid or f"the held-out part of {source}")
    if len(stats.labels) < 2:
        raise ValueError(f"{OWNER}: the only label to train on in {source} is {stats.labels[0]}, expected two or more")
    names = _names(all_stats.labels, settings.classes, {**held_out.names, **training.names})
    steps = math.ceil(stats.patches / settings.batch_size)
    epochs = settings.epochs or max(math.ceil(_MIN_STEPS / steps), _MIN_EPOCHS)
    side = settings.patch or patches.SIDES[stats.rank]
    width = settings.width or max(WIDTHS[stats.rank], min(len(stats.labels), 32))
    scaling = network.Scaling(None, None) if settings.scale_each else stats.scaling

    print(f"Training on {stats.patches:,} patches with {len(stats.labels)} classes", flush=True)
    started = time.perf_counter()
    trained = fit(
        patches.cut(training, stats, side, scaling),
        network.new_model(stats.rank, stats.shape[0], len(stats.labels), width, settings.seed),
        settings.loss.criterion(stats.rank),
        optimizer=sdc.Adam(_LEARNING_RATE, _DECAY / (steps * epochs), beta2=_BETA2),
        max_grad_norm=_MAX_GRAD_NORM,
        batch_size=settings.batch_size,
        epochs=epochs,
        num_workers=settings.workers,
        min_workers=settings.min_workers,
        virtual_workers=settings.virtual_workers,
        start_timeout=settings.start_timeout,
        seed=settings.seed,
        **fit_folders,
    )
    seconds, classes = time.perf_counter() - started, {label: names[label] for label in stats.labels}
    png_format = training.pixel_format and network.PngFormat(palette=palette, bits=training.pixel_format.bits)
    segmenter = network.Segmenter(
        trained.model, classes, stats.rank, stats.shape[0], scaling, training.channel_files, png_format
    )
    metrics: dict[str, Any] = scores.score(held_out, segmenter, names) | {
        "cells_per_second": trained.history[-1]["targets_per_second"],
        "fit_seconds": seconds,
        "train_patches": stats.patches,
        "channel_files": training.channel_files,
        "settings": {"train": train, "valid": valid}
        | settings._replace(epochs=epochs, patch=side, width=width)._asdict()
        | {"loss": settings.loss.value},
        "history": trained.history,
    }
    picture.draw(held_out, segmenter, names).save(slices := io.BytesIO(), "png")

    def save(staging: Path) -> None:
        segmenter._save(staging)
        (staging / picture.FILE).write_bytes(slices.getvalue())

    folder.write(save, metrics, slices.getvalue())
    lines = [f"Dice      {value:.3f}  {name}" for name, value in metrics["dice"].items()]
    print("\n".join([*lines, f"Accuracy  {metrics['accuracy']:.1%}", f"Result    {folder.path}"]), flush=True)


def read(
    spark: SparkSession, path: str, settings: Settings, *, valid: str | None = None, training: Cases | None = None
) -> Cases:
    """The cases at `path`, without a folder `valid` inside it. Held-out data is converted as `training` was."""
    cases = _read_files(spark, path, settings, valid, training.pixel_format if training else None)
    if cases is None:
        tabular.reject_image_files(spark, path)
        cases = tabular.read(spark, path, settings.image_col, settings.label_col, settings.encoding)
    named = {**(training.names if training else {}), **cases.names}
    ignored = [label for label, name in named.items() if name == dataset_json.IGNORE]
    return cases.ignoring(ignored + settings.ignored)


def _read_files(
    spark: SparkSession, path: str, settings: Settings, valid: str | None, wanted: PixelFormat | None
) -> Cases | None:
    """The cases in image files, or None. NIfTI and then tabular files take priority, since PNGs may be previews."""
    if not (local := folders.local(path)).is_dir():
        return None
    parts, held_out = folders.with_labels(local), folders.with_labels(folders.local(valid)) if valid else []
    root, files = local.parent if len(parts) > 1 else local, [file for part in parts for file in folders.walk(part)]
    images, reason = png.among(files), "which is --valid"
    if nifti.among(files):
        folders.print_skipped(images, "NIfTI")
        volumes = [file for part in parts for file in nifti.files_in(part)]
        return nifti.read(spark, root, folders.without(volumes, held_out, reason))
    if not images or tabular.is_tabular(spark, path, files, settings.image_col, settings.encoding):
        return None
    return png.read(spark, root, folders.without(folders.for_training(images), held_out, reason), wanted)


def _print_found(path: str, cases: Cases) -> None:
    """Print what was found, so that the user can see if a stray file was taken for a channel."""
    channels = f", each with the channels {cases.channel_files}" if len(cases.channel_files) > 1 else ""
    print(f"Found {cases.rows.count():,} labelled images in {path}{channels}", flush=True)


def _names(labels: list[int], given: list[str] | None, declared: Mapping[int, str]) -> dict[int, str]:
    """From --classes, or else from dataset.json, as long as that tells the labels apart."""
    if given is not None and not len(given) == len(set(given) - {""}) == len(labels):
        raise ValueError(f"{OWNER}: --classes is {given}, expected a different name for each of the labels {labels}")
    names = given or [declared.get(label) or str(label) for label in labels]
    return dict(zip(labels, names if len(set(names)) == len(labels) else map(str, labels), strict=True))
