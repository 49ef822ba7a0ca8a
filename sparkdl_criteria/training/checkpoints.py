"""Saving the state of a run, and resuming from it. docs/reference/file-formats.md describes the format."""

import contextlib
import dataclasses
import json
import re
import time
import uuid
from collections.abc import Iterable
from typing import NamedTuple, TypedDict

import numpy as np

from sparkdl_criteria.core.collective import Message
from sparkdl_criteria.core.parameter import Buffer, Parameter
from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.criteria.engine.totals import Totals
from sparkdl_criteria.io import checksums, config, model_file
from sparkdl_criteria.io.fingerprint import Fingerprint, difference, other_first_values
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.training.folder import Folder
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.optimizers import Optimizer, ParameterState
from sparkdl_criteria.training.stopping import History

#: The entries of a fingerprint that stand for the training and the validation rows.
DATA_ENTRIES = ("df", "validation")
_FILE = re.compile(r"step-(\d+)\.safetensors")
_UNFINISHED = re.compile(r"\.step-.*\.tmp")
_NONDETERMINISTIC_ROWS = "if the rows come from rand, randomSplit, sample or limit, store them first"
_LONGEST_HEADER = 100_000_000  # As in safetensors itself.


class Checkpointing(NamedTuple):
    """Where and how often to save, and what a checkpoint must agree with."""

    location: str
    seconds: float
    fingerprint: Fingerprint
    #: Whether the driver has made the folder, so that a worker which lacks it is on another disk.
    prepared: bool = False
    #: Whether it is a temporary folder that the user never named. Each worker has its own.
    private: bool = False


@dataclasses.dataclass
class Position:
    """The steps taken, the totals and seconds of the epoch under way, and the records of the finished ones."""

    step: int = 0
    totals: Totals = dataclasses.field(default_factory=Totals)
    seconds: float = 0.0
    history: History = dataclasses.field(default_factory=list)
    #: The parameters and buffers after the best of these epochs, if they are kept.
    best: dict[Buffer, np.ndarray] = dataclasses.field(default_factory=dict)


class _Header(TypedDict):
    """The keys of a checkpoint's JSON header that are read here."""

    format_version: int
    #: The fingerprint.
    identity: Fingerprint
    step: int
    epoch: int
    seconds: float
    history: History


def prepare(settings: Checkpointing, epochs: int) -> Folder:
    """Make the folder. Refuse one that cannot be written or belongs to another run, as far as the fingerprint tells."""
    folder = Folder(settings.location, settings.private)
    folder.create()
    _check_files(folder, _checkpoint_files(folder).values(), settings.fingerprint, epochs)
    folder.write(probe := f".step-{uuid.uuid4().hex}.tmp", b"\0")
    folder.delete(probe)
    return folder


class Checkpoints:
    """Saves and restores a replica. The first worker reads and writes for all, since their replicas are equal."""

    def __init__(
        self,
        settings: Checkpointing,
        trained: tuple[Layer, Criterion],
        optimizer: Optimizer,
        epochs: int,
        group: ProcessGroup,
    ) -> None:
        self._settings, self._optimizer, self._epochs, self._group = settings, optimizer, epochs, group
        model, criterion = trained
        graph = config.layer_graph(model)
        self._layers, of_model = graph.records, graph.state
        others = [
            array for array in (*criterion._parameters(), *criterion._all_buffers()) if array not in of_model.values()
        ]
        named = of_model | {f"criterion.{k}.{array._name}": array for k, array in enumerate(others)}
        #: All parameters and buffers, each under one name in the file.
        self._arrays = {name: array for array, name in {array: name for name, array in named.items()}.items()}
        self._folder = Folder(settings.location, settings.private)
        self._latest, self._saved_at = 0, time.monotonic()
        #: The files that `restore` had to skip.
        self.damaged: list[str] = []
        #: The name of the newest file that this worker has written or restored.
        self.latest_file: str | None = None

    def restore(self) -> Position:
        """Set weights, buffers and optimizer to the newest undamaged checkpoint, if there is one."""
        if self._settings.prepared:
            self._require_shared()
        state = self._group.broadcast(self._read_newest() if self._group.rank == 0 else {})
        self._require_shared()
        if not state:
            return Position()
        best = {}
        for name, array in self._arrays.items():
            array.value[...] = state[name]
            if isinstance(array, Parameter):
                steps, first, second = (state[f"training.{name}.{part}"] for part in ("steps", "first", "second"))
                skipped = int(state.get(f"training.{name}.skipped", 0))
                self._optimizer._states[array] = ParameterState(int(steps), first, second, skipped)
            if self._group.rank == 0 and f"training.{name}.best" in state:
                best[array] = state[f"training.{name}.best"]
        header: _Header = json.loads(state["header"].tobytes())
        self._latest, self._saved_at = header["step"], time.monotonic()
        self.latest_file = _file_name(self._latest)
        totals = Totals._decode(state["training.totals"])
        return Position(header["step"], totals, header["seconds"], header["history"], best)

    def save_if_due(self, position: Position, epoch: int) -> bool:
        """Save if `epoch` has just ended or the interval is over, and say whether this worker did."""
        due = len(position.history) == epoch or time.monotonic() >= self._saved_at + self._settings.seconds
        if self._group.rank or not due:
            return False
        earlier = _checkpoint_files(self._folder)
        # Another run may have started on the same empty folder.
        others = [name for step, name in earlier.items() if step != self._latest]
        _check_files(self._folder, others, self._settings.fingerprint, self._epochs)
        self._folder.write(_file_name(position.step), self._encode(position, epoch))
        for step, name in earlier.items():
            if step < position.step and step != self._latest:
                self._folder.delete(name)
        self._latest, self._saved_at = position.step, time.monotonic()
        self.latest_file = _file_name(self._latest)
        return True

    def _encode(self, position: Position, epoch: int) -> bytes:
        tensors = {"training.totals": position.totals._encode()}
        for name, array in self._arrays.items():
            state = {}
            if isinstance(array, Parameter):
                steps, first, second, skipped = self._optimizer._states[array]
                state = {"steps": np.array(steps, np.int64), "first": first, "second": second}
                state |= {"skipped": np.array(skipped, np.int64)} if skipped else {}
            if position.best:
                state["best"] = position.best[array]
            tensors |= {name: array.value} | {f"training.{name}.{part}": value for part, value in state.items()}
        run = {"kind": "checkpoint", "layers": self._layers, "identity": self._settings.fingerprint}
        progress = {"step": position.step, "epoch": epoch, "seconds": position.seconds, "history": position.history}
        return model_file.encode({**run, **progress}, tensors)

    def _read_newest(self) -> Message:
        folder = prepare(self._settings, self._epochs)
        for name in filter(_UNFINISHED.fullmatch, folder.names()):
            folder.delete(name)
        tried: set[str] = set()
        # Each array, two optimizer states and a best value, in float64 at most. The totals get as much as the header.
        largest = 4 * 8 * sum(array.value.size for array in self._arrays.values()) + 2 * _LONGEST_HEADER
        while name := next((name for name in _checkpoint_files(folder).values() if name not in tried), ""):
            tried.add(name)
            with contextlib.suppress(FileNotFoundError):
                header = _read_header(folder, name)
                if header and (tensors := _read_tensors(folder, name, header, largest)):
                    _check_header(folder, header, self._settings.fingerprint, self._epochs)
                    if layer := other_first_values(header["identity"], self._settings.fingerprint):
                        warn(
                            f"fit: {layer} has other first weights than the run in checkpoint_dir {folder.name}, which "
                            "goes on; that is right if they were drawn at random, else choose another folder"
                        )
                    return tensors | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
                self.damaged.append(f"{folder.name}/{name}")
        return {}

    def _require_shared(self) -> None:
        if self._folder.is_mounted and not self._folder.private and not self._folder.exists():
            raise FileNotFoundError(
                f"fit: worker {self._group.rank} does not see checkpoint_dir {self._folder.name}; "
                "choose a disk that all machines mount at that path, or a URI such as s3://bucket/run or hdfs://host/run"
            )


def _file_name(step: int) -> str:
    return f"step-{step:09}.safetensors"


def _checkpoint_files(folder: Folder) -> dict[int, str]:
    """The checkpoints by their steps, the newest first."""
    found = filter(None, map(_FILE.fullmatch, folder.names()))
    return dict(sorted(((int(match[1]), match[0]) for match in found), reverse=True))


def _read_header(folder: Folder, name: str) -> _Header | None:
    """None if it is damaged. It has a separate checksum, so that it can be trusted without reading the rest."""
    with folder.open(name) as file:
        data = file.read(min(int.from_bytes(file.read(8), "little"), file.size(), _LONGEST_HEADER))
    try:
        metadata = json.loads(data)["__metadata__"]
        text = metadata[model_file.HEADER_KEY]
        return json.loads(text) if checksums.of_text(text) == metadata[checksums.KEY] else None
    except model_file.DAMAGE:
        return None


def _read_tensors(folder: Folder, name: str, header: _Header, largest: int) -> Message | None:
    """None if they are damaged, as they are in a file of more than `largest` bytes."""
    try:
        with folder.open(name) as file:
            if file.size() > largest:
                return None
            data = file.read()
        tensors = model_file.decode(data)
    except model_file.DAMAGE:
        return None
    return tensors if checksums.of_tensors(sorted(tensors.items())) == header.get(checksums.KEY) else None


def _check_files(folder: Folder, names: Iterable[str], fingerprint: Fingerprint, epochs: int) -> None:
    for name in names:
        # The worker of a cancelled run saves, and deletes older files, for the seconds until Spark kills it.
        with contextlib.suppress(FileNotFoundError):
            if header := _read_header(folder, name):
                _check_header(folder, header, fingerprint, epochs)


def _check_header(folder: Folder, header: _Header, fingerprint: Fingerprint, epochs: int) -> None:
    if header["format_version"] != model_file.FORMAT_VERSION:
        raise ValueError(
            f"fit: {folder.subject} has format version {header['format_version']}, "
            "which this release does not know; upgrade sparkdl_criteria"
        )
    # The rows are known only once the workers have read them.
    stored = {
        name: text for name, text in header["identity"].items() if name in fingerprint or name not in DATA_ENTRIES
    }
    if differs := difference(stored, fingerprint):
        if folder.private:
            raise ValueError(
                f"fit: the DataFrame gave other rows when it was read again for another number of workers: {differs}; "
                "store it first, for example with df.write.parquet, and train on what you read from there"
            )
        hint = f"{_NONDETERMINISTIC_ROWS}; " if differs.split()[0] in DATA_ENTRIES else ""
        raise ValueError(
            f"fit: checkpoint_dir {folder.name} belongs to another run: {differs}; {hint}"
            "repeat the earlier call to continue it, or choose another folder to start anew"
        )
    if header["epoch"] > epochs:
        raise ValueError(
            f"fit: epochs is {epochs}, but {folder.subject} has reached epoch {header['epoch']}; "
            "pass at least as many, or choose another folder to start anew"
        )
