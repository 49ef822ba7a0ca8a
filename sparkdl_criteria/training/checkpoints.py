"""Saving where a run stands, and going on from there. docs/model-files.md describes the format."""

import contextlib
import dataclasses
import json
import re
import time
import uuid
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.core.parameter import Parameter
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.criteria.engine.totals import Totals
from sparkdl_criteria.io import checksums, config, model_file
from sparkdl_criteria.io.fingerprint import Fingerprint, difference
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.training.folder import Folder
from sparkdl_criteria.training.group import Message, ProcessGroup
from sparkdl_criteria.training.optimizers import Optimizer

#: The entries of an identity that stand for the training and the validation rows.
ROWS = ("df", "validation")
_FILE = re.compile(r"step-(\d+)\.safetensors")
_UNFINISHED = re.compile(r"\.step-.*\.tmp")
_UNSTEADY_ROWS = "if the rows come from rand, randomSplit, sample or limit, store them first"
_LONGEST_HEADER = 100_000_000  # As in safetensors itself.


class Checkpointing(NamedTuple):
    """Where and how often to save, and what a checkpoint must agree with."""

    location: str
    seconds: float
    identity: Fingerprint
    #: Whether the driver has made the folder, so that a worker which lacks it is on another disk.
    prepared: bool = False


@dataclasses.dataclass
class Position:
    """The steps taken, the totals and seconds of the epoch under way, and the records of the finished ones."""

    step: int = 0
    totals: Totals = dataclasses.field(default_factory=Totals)
    seconds: float = 0.0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    #: The weights after the best of these epochs, if they are kept.
    best: dict[Parameter, np.ndarray] = dataclasses.field(default_factory=dict)


def prepare(settings: Checkpointing, epochs: int) -> Folder:
    """Make the folder. Refuse one that cannot be written or belongs to another run, as far as `identity` tells."""
    folder = Folder(settings.location)
    folder.create()
    _check(folder, _files(folder).values(), settings.identity, epochs)
    folder.write(probe := f".step-{uuid.uuid4().hex}.tmp", b"\0")
    folder.delete(probe)
    return folder


class Checkpoints:
    """A worker's side. The first worker reads and writes for all, since their replicas are alike."""

    def __init__(
        self,
        settings: Checkpointing,
        trained: tuple[Layer, Criterion],
        optimizer: Optimizer,
        epochs: int,
        group: ProcessGroup,
    ) -> None:
        self._settings, self._optimizer, self._epochs, self._group = settings, optimizer, epochs, group
        self._layers, state = config.layer_graph(trained[0])
        self._parameters = {name: array for name, array in state.items() if isinstance(array, Parameter)}
        others = [own for own in trained[1]._parameters() if own not in self._parameters.values()]
        self._parameters |= {f"criterion.{k}.{own.name}": own for k, own in enumerate(others)}
        self._folder = Folder(settings.location)
        self._latest, self._saved_at = 0, time.monotonic()
        #: The files that `restore` had to pass over.
        self.damaged: list[str] = []

    def restore(self) -> Position:
        """Set weights and optimizer to the newest whole checkpoint, if there is one."""
        if self._settings.prepared:
            self._require_shared()
        state = self._group.broadcast(self._newest() if self._group.rank == 0 else {})
        self._require_shared()
        if not state:
            return Position()
        for name, parameter in self._parameters.items():
            parameter.value[...] = state[name]
            moments = state[f"training.{name}.first"], state[f"training.{name}.second"]
            self._optimizer._states[parameter] = int(state[f"training.{name}.steps"]), moments
        header = json.loads(state["header"].tobytes())
        self._latest, self._saved_at = header["step"], time.monotonic()
        best = {own: state[key] for name, own in self._parameters.items() if (key := f"training.{name}.best") in state}
        totals = Totals._decode(state["training.totals"])
        return Position(header["step"], totals, header["seconds"], header["history"], {} if self._group.rank else best)

    def offer(self, position: Position, epoch: int) -> bool:
        """Save if `epoch` has just ended or the interval is over, and say whether this worker did."""
        due = len(position.history) == epoch or time.monotonic() >= self._saved_at + self._settings.seconds
        if self._group.rank or not due:
            return False
        earlier = _files(self._folder)
        # Another run may have started on the same empty folder.
        others = [name for step, name in earlier.items() if step != self._latest]
        _check(self._folder, others, self._settings.identity, self._epochs)
        self._folder.write(f"step-{position.step:09}.safetensors", self._encode(position, epoch))
        for step, name in earlier.items():
            if step < position.step and step != self._latest:
                self._folder.delete(name)
        self._latest, self._saved_at = position.step, time.monotonic()
        return True

    def _encode(self, position: Position, epoch: int) -> bytes:
        tensors = {"training.totals": position.totals._encode()}
        for name, parameter in self._parameters.items():
            steps, (first, second) = self._optimizer._states[parameter]
            state = {"steps": np.array(steps, np.int64), "first": first, "second": second}
            state |= {"best": position.best[parameter]} if position.best else {}
            tensors |= {name: parameter.value} | {f"training.{name}.{part}": own for part, own in state.items()}
        run = {"kind": "checkpoint", "layers": self._layers, "identity": self._settings.identity}
        place = {"step": position.step, "epoch": epoch, "seconds": position.seconds, "history": position.history}
        return model_file.encode({**run, **place}, tensors)

    def _newest(self) -> Message:
        folder = prepare(self._settings, self._epochs)
        for name in filter(_UNFINISHED.fullmatch, folder.names()):
            folder.delete(name)
        tried: set[str] = set()
        # Each weight, its two moments and its best value, in float64 at most. The totals get as much as the header.
        largest = 4 * 8 * sum(parameter.value.size for parameter in self._parameters.values()) + 2 * _LONGEST_HEADER
        while name := next((name for name in _files(folder).values() if name not in tried), ""):
            tried.add(name)
            with contextlib.suppress(FileNotFoundError):
                if (header := _header(folder, name)) and (tensors := _tensors(folder, name, header, largest)):
                    _compare(folder, header, self._settings.identity, self._epochs)
                    return tensors | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
                self.damaged.append(f"{folder.name}/{name}")
        return {}

    def _require_shared(self) -> None:
        if self._folder.is_mounted and not self._folder.exists():
            raise FileNotFoundError(
                f"fit: worker {self._group.rank} does not see checkpoint_dir {self._folder.name}; "
                "choose a disk that all machines mount at that path, or a URI such as s3://bucket/run or hdfs://host/run"
            )


def _files(folder: Folder) -> dict[int, str]:
    """The checkpoints by their steps, the newest first."""
    found = filter(None, map(_FILE.fullmatch, folder.names()))
    return dict(sorted(((int(match[1]), match[0]) for match in found), reverse=True))


def _header(folder: Folder, name: str) -> dict[str, Any] | None:
    """None if it is damaged. It has a checksum of its own, so that it can be trusted without reading the rest."""
    with folder.open(name) as file:
        data = file.read(min(int.from_bytes(file.read(8), "little"), file.size(), _LONGEST_HEADER))
    try:
        metadata = json.loads(data)["__metadata__"]
        text = metadata[model_file.HEADER_KEY]
        return json.loads(text) if checksums.of_text(text) == metadata[checksums.KEY] else None
    except model_file.DAMAGE:
        return None


def _tensors(folder: Folder, name: str, header: dict[str, Any], largest: int) -> Message | None:
    """None if they are damaged, as they are in a file of more than `largest` bytes."""
    try:
        with folder.open(name) as file:
            if file.size() > largest:
                return None
            data = file.read()
        tensors = model_file.decode(data)
    except model_file.DAMAGE:
        return None
    return tensors if checksums.of_tensors(sorted(tensors.items())) == header[checksums.KEY] else None


def _check(folder: Folder, names: Iterable[str], identity: Fingerprint, epochs: int) -> None:
    for name in names:
        # The worker of a cancelled run saves, and deletes older files, for the seconds until Spark kills it.
        with contextlib.suppress(FileNotFoundError):
            if header := _header(folder, name):
                _compare(folder, header, identity, epochs)


def _compare(folder: Folder, header: dict[str, Any], identity: Fingerprint, epochs: int) -> None:
    if header["format_version"] != model_file.FORMAT_VERSION:
        raise ValueError(
            f"fit: checkpoint_dir {folder.name} has format version {header['format_version']}, "
            "which this release does not know; upgrade sparkdl_criteria"
        )
    # The rows are known only once the workers have read them.
    stored = {name: text for name, text in header["identity"].items() if name in identity or name not in ROWS}
    if differs := difference(stored, identity):
        hint = f"{_UNSTEADY_ROWS}; " if differs.partition(" ")[0] in ROWS else ""
        raise ValueError(
            f"fit: checkpoint_dir {folder.name} belongs to another run: {differs}; {hint}"
            "repeat the earlier call to continue it, or choose another folder to start anew"
        )
    if header["epoch"] > epochs:
        raise ValueError(
            f"fit: epochs is {epochs}, but checkpoint_dir {folder.name} has reached epoch {header['epoch']}; "
            "pass at least as many, or choose another folder to start anew"
        )
