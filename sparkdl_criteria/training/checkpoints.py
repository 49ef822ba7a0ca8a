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
import pyarrow as pa

from sparkdl_criteria.core.parameter import Buffer, Parameter
from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.criteria.engine.totals import Totals
from sparkdl_criteria.io import checksums, config, model_file
from sparkdl_criteria.io.fingerprint import Fingerprint, difference, other_first_values
from sparkdl_criteria.io.graph import Arrays
from sparkdl_criteria.io.tensor_file import (
    LONGEST_HEADER,
    PIECE_BYTES,
    Piece,
    StoredTensor,
    TensorFile,
    flat,
    slices,
)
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


def stored_fingerprint(location: str) -> Fingerprint | None:
    """That of the newest readable checkpoint in a folder, if there is one."""
    (folder := Folder(location, False)).create()
    for name in _checkpoint_files(folder).values():
        with contextlib.suppress(FileNotFoundError):
            if header := _read_header(folder, name):
                return header.get("identity")
    return None


def prepare(settings: Checkpointing, epochs: int) -> Folder:
    """Make the folder. Refuse one that cannot be written or belongs to another run, as far as the fingerprint tells."""
    folder = Folder(settings.location, settings.private)
    folder.create()
    _check_files(folder, _checkpoint_files(folder).values(), settings.fingerprint, epochs)
    folder.require_writable(f".step-{uuid.uuid4().hex}.tmp")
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
        """Overwrite weights, buffers and optimizer with the newest undamaged checkpoint, if there is one."""
        if self._settings.prepared:
            self._require_shared()
        position = self._read_newest() if self._group.rank == 0 else None
        if self._group.size > 1:
            position = self._broadcast(position)
        self._require_shared()
        if position is None:
            return Position()
        self._latest, self._saved_at = position.step, time.monotonic()
        return position

    def save_if_due(self, position: Position, epoch: int) -> bool:
        """Save if `epoch` has just ended or the interval is over, and say whether this worker did."""
        due = len(position.history) == epoch or time.monotonic() >= self._saved_at + self._settings.seconds
        if self._group.rank or not due:
            return False
        earlier = _checkpoint_files(self._folder)
        # Another run may have started on the same empty folder.
        others = [name for step, name in earlier.items() if step != self._latest]
        _check_files(self._folder, others, self._settings.fingerprint, self._epochs)
        self._folder.write(file_name(position.step), self._encode(position, epoch))
        for step, name in earlier.items():
            if step < position.step and step != self._latest:
                self._folder.delete(name)
        self._latest, self._saved_at = position.step, time.monotonic()
        self.latest_file = file_name(self._latest)
        return True

    def _encode(self, position: Position, epoch: int) -> Iterable[Piece]:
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

    def _read_newest(self) -> Position | None:
        """A file is read twice: to verify it while the arrays are untouched, and then into them."""
        folder = prepare(self._settings, self._epochs)
        for name in filter(_UNFINISHED.fullmatch, folder.names()):
            folder.delete(name)
        tried, overwritten_by = set(), ""
        # Each array, two optimizer states and a best value, in float64 at most. The totals get as much as the header.
        largest = 4 * 8 * sum(array.value.size for array in self._arrays.values()) + 2 * LONGEST_HEADER
        while name := next((name for name in _checkpoint_files(folder).values() if name not in tried), ""):
            tried.add(name)
            with contextlib.suppress(FileNotFoundError), folder.open(name) as file:
                if verified := _verified(file, largest):
                    self._check_run(verified[0])
                    overwritten_by = name
                    if position := self._read(*verified):
                        self.latest_file = name
                        return position
                self.damaged.append(f"{folder.name}/{name}")
        if overwritten_by:  # Only another checkpoint could have undone that.
            raise OSError(
                f"fit: {overwritten_by} in {folder.subject} changed while it was read; make sure that nothing else "
                "writes there, and call again"
            )
        return None

    def _check_run(self, header: _Header) -> None:
        _check_header(self._folder, header, self._settings.fingerprint, self._epochs)
        if layer := other_first_values(header["identity"], self._settings.fingerprint):
            warn(
                f"fit: {layer} has other first weights than the run in {self._folder.subject}, which goes on; that is "
                "right if they were drawn at random, else choose another folder"
            )

    def _read(self, header: _Header, tensors: dict[str, StoredTensor]) -> Position | None:
        """None if the file is no longer what was verified."""
        for name, array in self._arrays.items():
            if (stored := tensors[name].shape if name in tensors else "absent") != array.shape:
                raise ValueError(
                    f"fit: {self._folder.subject} belongs to another run: the shape of {name} is {array.shape} now, "
                    f"but was {stored}; repeat the earlier call to continue it, or choose another folder to start anew"
                )
        position, out = Position(header["step"], seconds=header["seconds"], history=header["history"]), {}
        for name, array in self._arrays.items():
            out[name] = array.value
            if isinstance(array, Parameter):
                parts = {part: f"training.{name}.{part}" for part in ParameterState._fields}
                state = self._new_state(array, 0, tensors[parts["first"]].size, tensors[parts["second"]].size, 0)
                counts = np.zeros((2, 1), np.int64)
                out |= dict(zip(parts.values(), (counts[0], state.first, state.second, counts[1]), strict=True))
            if (best := f"training.{name}.best") in tensors:
                out[best] = position.best[array] = np.empty(array.shape, tensors[best].dtype)
        out["training.totals"] = np.empty(tensors["training.totals"].size)
        if not _is_intact(header, tensors, out):
            return None
        for name, array in self._arrays.items():
            if isinstance(array, Parameter):
                steps, skipped = (out[f"training.{name}.{part}"].item() for part in ("steps", "skipped"))
                self._optimizer._states[array] = self._optimizer._states[array]._replace(steps=steps, skipped=skipped)
        position.totals = Totals._decode(out["training.totals"])
        return position

    def _new_state(self, parameter: Parameter, steps: int, first: int, second: int, skipped: int) -> ParameterState:
        """Give the optimizer arrays of these lengths to be filled. Those that it has are kept if they fit."""
        dtype, earlier = parameter.value.dtype, self._optimizer._states.pop(parameter, None)
        if earlier and [(len(array), array.dtype) for array in earlier[1:3]] == [(first, dtype), (second, dtype)]:
            state = earlier._replace(steps=steps, skipped=skipped)
        else:
            state = ParameterState(steps, np.empty(first, dtype), np.empty(second, dtype), skipped)
        self._optimizer._states[parameter] = state
        return state

    def _broadcast(self, position: Position | None) -> Position | None:
        """Give the other workers all that the first has read, apart from the best weights."""
        parameters, summary = [array for array in self._arrays.values() if isinstance(array, Parameter)], {}
        if position:
            states = map(self._optimizer._states.__getitem__, parameters)
            sizes = [(state.steps, len(state.first), len(state.second), state.skipped) for state in states]
            text = json.dumps([position.step, position.seconds, position.history, sizes, self.latest_file])
            summary = {"json": np.frombuffer(text.encode(), np.uint8), "totals": position.totals._encode()}
        if not (summary := self._group.broadcast(summary)):
            return None
        step, seconds, history, sizes, self.latest_file = json.loads(summary["json"].tobytes())
        arrays = [array.value for array in self._arrays.values()]
        for parameter, numbers in zip(parameters, sizes, strict=True):
            arrays += self._new_state(parameter, *numbers)[1:3]
        _broadcast_arrays(self._group, arrays)
        return position or Position(step, Totals._decode(summary["totals"]), seconds, history)

    def _require_shared(self) -> None:
        if self._folder.is_mounted and not self._folder.private and not self._folder.exists():
            raise FileNotFoundError(
                f"fit: worker {self._group.rank} does not see checkpoint_dir {self._folder.name}; "
                "choose a disk that all machines mount at that path, or a URI such as s3://bucket/run or hdfs://host/run"
            )


def file_name(step: int) -> str:
    """The name of the checkpoint after a step."""
    return f"step-{step:09}.safetensors"


def _checkpoint_files(folder: Folder) -> dict[int, str]:
    """The checkpoints by their steps, the newest first."""
    found = filter(None, map(_FILE.fullmatch, folder.names()))
    return dict(sorted(((int(match[1]), match[0]) for match in found), reverse=True))


def _broadcast_arrays(group: ProcessGroup, arrays: list[np.ndarray]) -> None:
    """Overwrite the arrays with those of the first worker. Large ones go in pieces, and small ones together."""
    messages: list[list[tuple[np.ndarray, slice]]] = []
    room = 0
    for array in arrays:
        for part in slices(array.size, array.dtype):
            if (size := (part.stop - part.start) * array.itemsize) > room:
                messages.append([])
                room = PIECE_BYTES
            messages[-1].append((array, part))
            room -= size
    for parts in messages:
        if group.rank == 0:
            group.broadcast({str(k): flat(array)[part] for k, (array, part) in enumerate(parts)})
        else:
            for k, values in group.broadcast({}).items():
                array, part = parts[int(k)]
                flat(array)[part] = values
        group.all_gather({})  # Sending does not wait, so all pieces would pile up in the queue of a slow link.


def _header_of(file: TensorFile) -> _Header:
    """It has a separate checksum, so that it can be trusted without reading the rest."""
    text = file.metadata[model_file.HEADER_KEY]
    checksums.verify(str(file.metadata[checksums.KEY]), checksums.of_text(text), "header")
    return json.loads(text)


def _read_header(folder: Folder, name: str) -> _Header | None:
    """None if it is damaged."""
    with folder.open(name) as file, contextlib.suppress(*model_file.DAMAGE):
        return _header_of(TensorFile(file.read_at, file.size()))
    return None


def _verified(file: pa.NativeFile, largest: int) -> tuple[_Header, dict[str, StoredTensor]] | None:
    """The contents of a file, or None if it is damaged, as it is if it has more than `largest` bytes."""
    try:
        stored = TensorFile(file.read_at, file.size())
        header, tensors = _header_of(stored), stored.tensors()
    except model_file.DAMAGE:
        return None
    return (header, tensors) if stored.size <= largest and _is_intact(header, tensors) else None


def _is_intact(header: _Header, tensors: dict[str, StoredTensor], out: Arrays | None = None) -> bool:
    """Read all tensors, perhaps into the arrays `out`, and compare their checksum."""
    try:
        return checksums.of_tensors(tensors.items(), out) == header.get(checksums.KEY)
    except model_file.DAMAGE:
        return False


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
