"""Which files are labels, and which images each belongs to, by their names alone."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sparkdl_criteria.apps.segmenter.cases import OWNER

Words = tuple[str, ...]

_BEFORE = "(?P<before>train|test|val)?"
_SPLIT = "(?P<split>tr|ts|va|val|train|test)?"
_LABEL_WORD = re.compile(
    rf"{_BEFORE}(label|lbl|mask|d?seg|segmentation(class)?|gt|truth|groundtruth"
    rf"|ann|annot|annotation|trimap)s?{_SPLIT}"
)
_IMAGE_WORD = re.compile(rf"{_BEFORE}((jpeg|png)?image|img|imaging|volume|vol|scan)s?{_SPLIT}")
_ENDING = re.compile(r"\.\w+(\.gz)?$", re.IGNORECASE)
# Test sets are published without labels, and Pascal VOC has masks for a part of its photographs.
_PARTLY_LABELLED = {"test", "testing", "jpegimages"}


def stem(name: str) -> str:
    """Without its ending, such as .png or .nii.gz."""
    return _ENDING.sub("", name)


def pair(folder: Path, files: list[Path]) -> tuple[dict[Path, list[Path]], tuple[str, ...]]:
    """The images of each label, which are its channels, and the words that tell those apart."""
    found = _best_match(folder, files)
    if problem := found.problem():
        raise ValueError(f"{OWNER}: {problem}")
    if found.unpaired:
        print(f"Skipping {len(found.unpaired):,} images without labels, such as {found.unpaired[0].file}", flush=True)
    order = sorted(next(iter(found.channels.values())))
    pairs = {label: [images[channel] for channel in order] for label, images in found.channels.items()}
    return pairs, tuple(map("".join, order))


def unlabelled(folder: Path, files: list[Path], channel_files: Sequence[str], owner: str = OWNER) -> list[list[Path]]:
    """The images of each case, in the order of the channels that `pair` found in training. Labels are left out."""
    found = _best_match(folder, files)
    if _has_labels_beside(folder, found.labels):
        found = _Match([], _Convention(_innermost_role_folder))
    labels = set(found.labels)
    images = [_Name.of(folder, file) for file in files if file not in labels]
    if not images:
        raise ValueError(
            f"{owner}: {folder} holds only files that are named as labels, such as {files[0]}; "
            f"if they are images, pass {files[0].parent}"
        )
    if labels:
        print(f"Skipping {len(labels):,} files that are named as labels, such as {found.labels[0]}", flush=True)
    if doubtful := [name.file for name in found.unpaired if name.label_words]:
        print(f"Taking {len(doubtful):,} files such as {doubtful[0]} for images: none is the label of another file")
    if len(channel_files) < 2:
        return [[name.file] for name in images]
    try:
        return _group_channels(images, channel_files, None, owner)
    except ValueError:  # Cases may differ only in words that are dropped, as imagesTr/a and imagesTs/a do.
        return _group_channels(images, channel_files, range(0), owner)


def holds_pairs(folder: Path, files: list[Path]) -> bool:
    """Whether one of the files is the label of another."""
    return bool(_best_match(folder, files).channels)


def _has_labels_beside(folder: Path, suspects: list[Path]) -> bool:
    """Whether files such as images/Seg_1 that pass for labels are images, since there is a masks/Seg_1."""
    if not suspects or not _IMAGE_WORD.fullmatch(folder.name.lower()):
        return False
    beside = [file for other in folder.parent.glob("*") if _means_label(other.name.lower()) for file in other.glob("*")]
    return any(stem(suspects[0].name).startswith(stem(file.name)) for file in beside)


def _group_channels(
    images: list["_Name"], channel_files: Sequence[str], dropped: range | None, owner: str
) -> list[list[Path]]:
    cases: dict[Words, dict[str, Path]] = collections.defaultdict(dict)
    for name in images:
        splits = ((key[:n], "".join(_plain(key[n:]))) for key in name.keys(dropped) for n in range(len(key), -1, -1))
        # A channel whose files have no suffix fits any name, so it is tried last.
        case, channel = max(
            (split for split in splits if split[1] in channel_files),
            key=lambda split: len(split[1]),
            default=((), None),
        )
        if channel is None or cases[case].setdefault(channel, name.file) != name.file:
            raise ValueError(
                f"{owner}: {name.file} is not one of the channels {list(channel_files)}; name it as in training"
            )
    for found in cases.values():
        if lacking := [channel for channel in channel_files if channel not in found]:
            raise ValueError(f"{owner}: {min(found.values())} has no file for the channel {lacking[0]!r}; add it")
    return [[found[channel] for channel in channel_files] for found in cases.values()]


@functools.lru_cache(4096)
def _role(word: str) -> re.Match[str] | None:
    """A match if the word means "label" or "image"."""
    return _LABEL_WORD.fullmatch(word) or _IMAGE_WORD.fullmatch(word)


def _means_label(word: str) -> bool:
    return (role := _role(word)) is not None and role.re is _LABEL_WORD


def _plain(words: Words) -> Words:
    return tuple(word for word in words if not _role(word))


class _Name(NamedTuple):
    """The words of a file's path below the folder."""

    file: Path
    words: Words
    #: Where in `words` each folder and, last, the file's own name lie.
    parts: list[range]
    label_words: collections.Counter[str]
    #: The folders, such as labelsTr, whose names only say whether they hold images or labels.
    role_folders: list[range]

    @classmethod
    def of(cls, folder: Path, file: Path) -> "_Name":
        *folders, name = file.relative_to(folder).parts
        parts = [tuple(re.findall(r"\d+|[^\W\d_]+", part.lower())) for part in (*folders, stem(name))]
        words = tuple(itertools.chain(*parts))
        places = [range(*ends) for ends in itertools.pairwise(itertools.accumulate(map(len, parts), initial=0))]
        role_folders = [place for place, part in zip(places, parts[:-1], strict=False) if part and not _plain(part)]
        return cls(file, words, places, collections.Counter(filter(_means_label, words)), role_folders)

    def keys(self, dropped: range | None) -> tuple[Words, Words]:
        """The words that an image shares with its label, and the same with the top folder moved to the end.

        Words such as "label" and "image" are removed: all, or only those in `dropped` and in `role_folders`. In that
        case imagesTr and imagesVa leave their split behind, so that both may hold a case of one name.
        """
        kept = list(self.words)
        for k in range(len(kept)) if dropped is None else itertools.chain(dropped, *self.role_folders):
            if role := _role(self.words[k]):
                kept[k] = "" if dropped is None else (role["split"] or role["before"] or "")[:2]
        top = len(self.parts[0])
        return tuple(filter(None, kept)), tuple(filter(None, kept[top:] + kept[:top]))

    @property
    def may_lack_label(self) -> bool:
        return not _PARTLY_LABELLED.isdisjoint(self.words[: self.parts[-1].start])


class _Convention(NamedTuple):
    """One way to mark labels: by a word such as "seg" in some place of the path."""

    place: Callable[[_Name], range]
    #: Whether such words elsewhere belong to the name of the case, which image and label then both have.
    exact: bool = False
    #: How many such words even an image has in that place.
    allowed: int = 0

    def marks(self, name: _Name) -> bool:
        return sum(_means_label(name.words[k]) for k in self.place(name)) > self.allowed

    def keys(self, name: _Name) -> tuple[Words, Words]:
        return name.keys(self.place(name) if self.exact else None)


def _conventions(names: list[_Name]) -> Iterator[_Convention]:
    """The commonest first: anywhere in the path; in one level of folders; last or first in the file's name."""

    def anywhere(name: _Name) -> range:
        return range(len(name.words))

    def in_folder(level: int, name: _Name) -> range:
        return name.parts[level] if level < len(name.parts) - 1 else range(0)

    yield _Convention(anywhere)
    places: list[Callable[[_Name], range]] = [
        *(functools.partial(in_folder, level) for level in range(max(len(name.parts) for name in names) - 1)),
        _innermost_role_folder,
        lambda name: name.parts[-1][-1:],
        lambda name: name.parts[-1][:1],
    ]
    yield from itertools.starmap(_Convention, itertools.product(places, (True, False)))
    yield _Convention(anywhere, allowed=min(name.label_words.total() for name in names))


def _innermost_role_folder(name: _Name) -> range:
    return name.role_folders[-1] if name.role_folders else range(0)


class _Match:
    """The pairs under one convention.

    An image belongs to the label whose key is a prefix of the image's, so that a_t1 and a_t2 both go with a_seg.
    Failing that, its top folder counts as its last words, so that t1/a and t2/a do too.
    """

    def __init__(self, names: list[_Name], convention: _Convention) -> None:
        self.labels: list[Path] = []
        self.channels: dict[Path, dict[Words, Path]] = {}
        self.unpaired: list[_Name] = []
        self.clashes: list[str] = []
        by_key: dict[Words, _Name] = {}
        for name in filter(convention.marks, names):
            self.labels.append(name.file)
            if (other := by_key.setdefault(convention.keys(name)[0], name)) is not name:
                self.clashes.append(f"{other.file} and {name.file} both look like the label of one image; keep one")
        for name in itertools.filterfalse(convention.marks, names):
            matches = (
                (by_key[key[:n]], _plain(key[n:]))
                for key in convention.keys(name)
                for n in range(len(key), -1, -1)
                # Such a word in an image's name is the case's only if the label has it too. Else this is a second mask.
                if key[:n] in by_key and name.label_words < by_key[key[:n]].label_words
            )
            if (match := next(matches, None)) is None:
                self.unpaired.append(name)
            elif (twin := self.channels.setdefault(match[0].file, {}).setdefault(match[1], name.file)) != name.file:
                self.clashes.append(f"{twin} and {name.file} look like the same image; keep one")

    def problem(self) -> str | None:
        """Why these pairs cannot be trained on."""
        if self.clashes:
            return self.clashes[0]
        for name in self.unpaired:
            if not (name.may_lack_label and self.channels):
                return f"{name.file} has no label; {_advice(name.file)}"
        for label in self.labels:
            if label not in self.channels:
                return f"{label} has no image; {_advice(label)}"
            if self.channels[label].keys() != self.channels[first := self.labels[0]].keys():
                files = [", ".join(file.name for file in self.channels[case].values()) for case in (first, label)]
                return f"{first} goes with {files[0]} but {label} with {files[1]}, expected like channels"
        return None


def _advice(file: Path) -> str:
    end = ".nii.gz" if ".nii" in file.name.lower() else ".png"
    return (
        f"move it out of the folder, or name them as in images/a{end} with labels/a{end}, or a{end} with a_label{end}"
    )


def _best_match(folder: Path, files: list[Path]) -> _Match:
    """The first convention that fits all files. Failing that, the one with most pairs, whose error is the likeliest."""
    names, tried = [_Name.of(folder, file) for file in files], []
    for convention in _conventions(names) if any(name.label_words for name in names) else ():
        if not (match := _Match(names, convention)).problem():
            return match
        if match.channels:
            tried.append(match)
    if not tried:
        return _Match(names, _Convention(_innermost_role_folder))
    return min(tried, key=lambda match: (-len(match.channels), len(match.labels), len(match.clashes)))
