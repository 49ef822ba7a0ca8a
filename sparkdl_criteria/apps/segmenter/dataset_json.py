"""What the dataset.json of nnU-Net or of the Medical Segmentation Decathlon says about the labels."""

import json
from collections.abc import Iterable
from pathlib import Path

from sparkdl_criteria.apps.segmenter.cases import OWNER

FILE = "dataset.json"
#: nnU-Net's name for the label of cells that nobody has annotated.
IGNORE = "ignore"


def names(folder: Path, labels: Iterable[Path]) -> dict[int, str]:
    """The name of each label value, by the file nearest above each label, as far up as the folder's parent."""
    top, files = folder.absolute().parent, set()
    for parent in {label.absolute().parent for label in labels}:
        above = (place / FILE for place in (parent, *parent.parents) if place.is_relative_to(top))
        files.add(next(filter(Path.is_file, above), None))
    found = {file: _read(file) for file in sorted(filter(None, files))}
    merged: dict[int, str] = {}
    for file, named in found.items():
        for value, name in named.items():
            if (earlier := merged.setdefault(value, name)) != name:
                if IGNORE in (earlier, name):
                    raise ValueError(
                        f"{OWNER}: label {value} is {name!r} in {file} but {earlier!r} in another {FILE} of {folder}; "
                        "number the labels alike, or train on one data set"
                    )
                merged[value] = str(value)
    return merged


def _read(file: Path) -> dict[int, str]:
    """nnU-Net v2 maps names to values, or to lists of them for regions. The others map values to names."""
    try:
        description = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{OWNER}: {file} is not valid JSON ({error}); repair it") from None
    labels = description.get("labels", {}) if isinstance(description, dict) else description
    if not isinstance(labels, dict):
        print(f'Warning: {file} is not used, since it has no "labels" such as {{"background": 0}}', flush=True)
        return {}
    named: dict[int, str] = {}
    for key, entry in labels.items():
        name, listed = (entry, key) if key.isdecimal() and isinstance(entry, str) else (key, entry)
        name = IGNORE if name.lower() == IGNORE else name
        values = [str(value).removesuffix(".0") for value in (listed if isinstance(listed, list) else [listed])]
        if not values or not all(map(str.isdecimal, values)):
            raise ValueError(
                f'{OWNER}: "labels" in {file} has {json.dumps({key: entry}):.80}, '
                'expected a name with a whole number of at least 0, as in {"liver": 1}; repair it'
            )
        # A region of several labels names none of them.
        for value in map(int, values if len(values) == 1 or name == IGNORE else ()):
            if (earlier := named.setdefault(value, name)) != name and IGNORE in (earlier, name):
                raise ValueError(f"{OWNER}: label {value} is both {earlier!r} and {name!r} in {file}; keep one")
    return named
