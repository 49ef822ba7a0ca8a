"""Finding the image files of a data set, and handing their paths to the executors."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.segmenter import pairing

MAX_TASKS = 256
_SPLIT_FOLDER = re.compile("images(tr|ts|va|val)", re.IGNORECASE)


def local(path: str) -> Path:
    """The local path that a flag's value names."""
    return Path(path.removeprefix("file://")).expanduser()


def walk(folder: Path) -> list[Path]:
    """The files at any depth, without hidden ones such as those that macOS adds to archives."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        above = {ancestor.resolve() for ancestor in (Path(parent), *Path(parent).parents)}
        folders[:] = [name for name in folders if name[0] != "." and Path(parent, name).resolve() not in above]
        found += [Path(parent, name) for name in names if name[0] != "."]
    return sorted(found)


def with_labels(folder: Path) -> list[Path]:
    """The folder, and for one such as imagesVa also the labelsVa beside it."""
    if not (split := _SPLIT_FOLDER.fullmatch(folder.name)):
        return [folder]
    return [folder, *filter(Path.is_dir, [folder.with_name(f"labels{split[1]}")])]


def for_training(files: list[Path]) -> list[Path]:
    """The files without those folders of well-known data sets that have no class labels."""
    # Keyed by parent and lower-case name. Only folders with some of the files count, so an empty labelsTs does not.
    folders = {(folder.parent, folder.name.lower()): folder for file in files for folder in file.parents}
    for (parent, name), folder in folders.items():
        split = _SPLIT_FOLDER.fullmatch(name)
        if split and split[1] != "tr" and (parent, "imagestr") in folders:
            # Such as labelsVa or masksVal. Only imagesTs is taken to be without labels whatever it holds.
            partner = re.compile(rf"(label|mask|seg|gt)s?{split[1][:2]}l?")
            if not any(place == parent and partner.fullmatch(other) for place, other in folders) and (
                split[1] == "ts" or not pairing.holds_pairs(folder, [file for file in files if folder in file.parents])
            ):
                files = without(files, [folder], "which has no labels")
        elif name == "segmentationobject" and (parent, "segmentationclass") in folders:
            files = without(files, [folder], "which numbers objects and not classes")
    return files


def without(files: list[Path], folders: list[Path], reason: str) -> list[Path]:
    """The files outside `folders`, or all if that leaves none. Prints what it skips."""
    prefixes = tuple(os.path.abspath(folder) + os.sep for folder in folders)
    kept = [file for file in files if not os.path.abspath(file).startswith(prefixes)] or files
    if len(kept) < len(files):
        print(f"Skipping {len(files) - len(kept):,} files of {folders[0]}, {reason}", flush=True)
    return kept


def print_skipped(files: list[Path], chosen: str) -> None:
    """Say that these image files are skipped in favour of those in the `chosen` format."""
    if files:
        print(f"Skipping {len(files):,} images that are not {chosen}, such as {files[0]}", flush=True)


def rows(spark: SparkSession, folder: Path, pairs: Mapping[Path, Iterable[Path]]) -> DataFrame:
    """A row for each label and its images. Executors must see them under the same paths."""
    paths = [
        (str(label.relative_to(folder)), str(label.absolute()), [str(image.absolute()) for image in images])
        for label, images in pairs.items()
    ]
    df = spark.createDataFrame(paths, "name string, label string, images array<string>")
    return df.repartition(min(len(paths), MAX_TASKS)).withColumn("key", sql.xxhash64("name"))
