"""Saving stages where Spark ML saves its own, and without pickle. docs/reference/file-formats.md has the format."""

import contextlib
import contextvars
import io
import os
import posixpath
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from pyspark.ml import Transformer
from pyspark.ml.param import Params
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import DataFrame, SparkSession

from sparkdl_criteria.core.files import temporary_folder
from sparkdl_criteria.core.trainable import Trainable
from sparkdl_criteria.io import checksums, config, model_file, tensor_file
from sparkdl_criteria.io.graph import Tensors
from sparkdl_criteria.io.tensor_file import Piece, TensorFile
from sparkdl_criteria.layers.base import Layer, checked_layer
from sparkdl_criteria.spark.cluster.sessions import is_connect
from sparkdl_criteria.spark.cluster.tasks import SPARK_ERRORS

FORMAT_VERSION = 1
_CONFIGS_KEY = "recipes"  # Fixed by the file format.
# Weights are stored in rows of `_CHUNK` bytes, with a few rows to a Parquet folder. So the driver's JVM never holds all
# of a large model.
_CHUNK, _CHUNKS_PER_PART = 1 << 20, 32


_likes: contextvars.ContextVar[tuple[Layer, ...]] = contextvars.ContextVar("likes", default=())


@contextlib.contextmanager
def loading_like(*models: Layer) -> Iterator[None]:
    """Inside the `with` block, Spark ML's `load` can open stages that hold a `TorchModule` or a layer of your own.

    No code is stored, so such a stage gets a copy of a model of yours, with the stored weights. For a single stage,
    `NetworkModel.load(path, like=model)` is shorter.

    Parameters
    ----------
    *models : Layer or torch.nn.Module
        Built by the same code as the models that were given to the stages. Each stage takes the first that fits.

    Examples
    --------
    >>> import torch
    >>> from pyspark.ml import PipelineModel
    >>> import os
    >>> path = os.path.abspath("pipeline")
    >>> PipelineModel([sdc.spark.NetworkModel(torch.nn.Linear(3, 2))]).save(path)
    >>> with sdc.spark.loading_like(torch.nn.Linear(3, 2)):
    ...     PipelineModel.load(path).stages[0].getModel()
    TorchModule(Linear(...))
    """
    token = _likes.set((*(checked_layer("loading_like", "a model", model) for model in models), *_likes.get()))
    try:
        yield
    finally:
        _likes.reset(token)


class Storable(Params, MLReadable, MLWritable):
    """A stage with `save` and `load`."""

    def write(self) -> MLWriter:
        """A writer, as for Spark's own stages."""
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader:
        """A reader, as for Spark's own stages."""
        return _Reader(cls)

    @classmethod
    def load(cls, path: str, like: Layer | None = None) -> Any:
        """Read a stage that `save` wrote.

        Parameters
        ----------
        path : str
            The stage's folder.
        like : Layer or torch.nn.Module, optional
            As for `sdc.load`: needed if the stage's model holds a `TorchModule` or a layer of your own.
        """
        with loading_like(*[] if like is None else [like]):
            return cls.read().load(path)

    def _state(self) -> dict[str, Any]:
        """The attributes that are stored beside the Params."""
        return {}

    def _restore(self, state: dict[str, Any]) -> None:
        """Set the attributes that `_state` returned."""


class Held(Storable, Transformer):
    """A layer, criterion or optimizer as the value of a Param.

    `CrossValidator` can save a value of its grid only if it is JSON or a stage, so this class poses as a stage. Saved
    grids name this class, so it must stay where it is.
    """

    def __init__(self, value: object = None) -> None:
        super().__init__()
        self.value: Any = value

    def __repr__(self) -> str:
        return repr(self.value) if hasattr(self, "value") else super().__repr__()

    def _transform(self, dataset: DataFrame) -> DataFrame:
        raise TypeError(f"{self!r:.60} is the value of a Param and no stage; put it into a NetworkModel")

    def _state(self) -> dict[str, Any]:
        return {"value": self}

    def _restore(self, state: dict[str, Any]) -> None:
        self.value = state["value"].value


class _Writer(MLWriter):
    def __init__(self, stage: Storable) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str | os.PathLike[str]) -> None:
        """Serialise first, so that a stage that cannot be stored is refused before `overwrite` removes anything."""
        stage, tensors = self._stage, config.Arrays()
        self._params = {param.name: value for param, value in stage._paramMap.items()}
        state, configs = stage._state(), {}
        held = {name: value.value for name, value in (self._params | state).items() if isinstance(value, Held)}
        weights = [weight for value in held.values() if isinstance(value, Trainable) for weight in value._parameters()]
        if len(set(weights)) < len(weights):
            raise ValueError("save: model and criterion share weights, which loading would part; save the fitted model")
        for name, value in held.items():
            configs[name], arrays = config.to_config(value)
            tensors |= {f"{name}:{key}": array for key, array in arrays.items()}
        self._pieces = tensor_file.encode(tensors) if tensors else ()
        self._header = {
            "format_version": FORMAT_VERSION,
            "state": {name: value for name, value in state.items() if name not in held},
            _CONFIGS_KEY: configs,
        }
        super().save(os.fspath(path))

    def _handleOverwrite(self, path: str) -> None:
        """Spark's own needs the JVM, which a client of Spark Connect lacks."""
        if is_connect(self.sparkSession):
            from pyspark.ml.connect.readwrite import RemoteMLWriter

            RemoteMLWriter.handleOverwrite(path, True)
        else:
            super()._handleOverwrite(path)

    def saveImpl(self, path: str) -> None:
        spark, size, checksum = self.sparkSession, 0, 0
        # The metadata are written last, so they mark a stage as complete.
        for rows in _rows_of_parts(self._pieces):
            first = size // _CHUNK
            numbered = spark.createDataFrame(list(enumerate(rows, first)), "chunk int, data binary")
            numbered.coalesce(1).write.parquet(_part_path(path, first))
            for row in rows:
                size, checksum = size + len(row), zlib.crc32(row, checksum)
        # Defaults are not stored: the class sets them again, and the objects among them are not JSON.
        bare = self._stage.copy()
        bare._defaultParamMap = {}
        plain = {name: value for name, value in self._params.items() if not isinstance(value, Held)}
        header = self._header | {"bytes": size, "data_checksum": checksum}
        header[checksums.KEY] = checksums.of_json([header, plain])
        DefaultParamsWriter.saveMetadata(bare, path, _context(spark), {model_file.HEADER_KEY: header}, plain)


class _Reader(MLReader):
    def __init__(self, stage_class: type[Storable]) -> None:
        super().__init__()
        self._class = stage_class

    def load(self, path: str | os.PathLike[str]) -> Any:
        name = self._class.__name__
        try:
            metadata = DefaultParamsReader.loadMetadata(os.fspath(path), _context(self.sparkSession))
            if (found := metadata["class"].rpartition(".")[2]) == name:
                return self._rebuild(os.fspath(path), metadata)
        except model_file.TooNew as error:
            raise error.of(path) from None
        except config.NeedsLike as error:
            remedy = (
                "pass it as like=, or for a pipeline load inside `with sparkdl_criteria.spark.loading_like(model):`"
            )
            raise error.of(path, remedy) from None
        except MemoryError:
            raise model_file.too_large(path, metadata[model_file.HEADER_KEY]["bytes"]) from None
        except (*model_file.DAMAGE, *SPARK_ERRORS) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"load: {path} holds no whole {name} ({cause:.300}); check the path, or copy it again"
            ) from None
        raise ValueError(f"load: {path} holds a {found:.60} and no {name}; call {found:.60}.load")

    def _rebuild(self, path: str, metadata: dict[str, Any]) -> Any:
        header, stage = metadata[model_file.HEADER_KEY], self._class()
        if header["format_version"] != FORMAT_VERSION:
            raise model_file.TooNew(f"format version {header['format_version']}")
        stored = header.pop(checksums.KEY, None)
        checksums.verify(stored, checksums.of_json([header, metadata["paramMap"]]), "metadata")
        stage._resetUid(metadata["uid"])
        values = metadata["paramMap"] | header["state"]
        with self._downloaded(path, header["bytes"], header.get("data_checksum")) as file:
            tensors = TensorFile.local(file).tensors() if header["bytes"] else {}
            for name, value_config in header[_CONFIGS_KEY].items():
                keys = [key for key in tensors if key.startswith(f"{name}:")]
                of_value: Tensors = {key.partition(":")[2]: tensors[key] for key in keys}
                values[name] = Held(config.from_config(value_config, of_value, _likes.get()))
        params = {param.name for param in stage.params}
        stage._set(**{name: value for name, value in values.items() if name in params})
        stage._restore(values)
        return stage

    @contextlib.contextmanager
    def _downloaded(self, path: str, size: int, stored_checksum: int | None) -> Iterator[IO[bytes]]:
        """The safetensors file, verified. It is kept on a disk if it is larger than one part and there is room."""
        model_file.require_memory(size)
        firsts = range(0, -(-size // _CHUNK), _CHUNKS_PER_PART)
        with tempfile.TemporaryFile() if len(firsts) > 1 and temporary_folder(size) else io.BytesIO() as file:
            checksum = 0
            for first in firsts:
                for row in sorted(self.sparkSession.read.parquet(_part_path(path, first)).collect()):
                    file.write(row.data)
                    checksum = zlib.crc32(row.data, checksum)
            checksums.verify(stored_checksum, checksum, "weights")
            yield file


def _rows_of_parts(pieces: Iterable[Piece]) -> Iterator[list[bytearray]]:
    """The bytes of a file as the rows of each Parquet folder."""
    rows: list[bytearray] = []
    for piece in pieces:
        rest = memoryview(piece)
        while rest:
            if not rows or len(rows[-1]) == _CHUNK:
                if len(rows) == _CHUNKS_PER_PART:
                    yield rows
                    rows = []
                rows.append(bytearray())
            room = _CHUNK - len(rows[-1])
            rows[-1] += rest[:room]
            rest = rest[room:]
    if rows:
        yield rows


def _part_path(path: str, first_chunk: int) -> str:
    return posixpath.join(path, "data", str(first_chunk))


def _context(spark: SparkSession) -> Any:
    """Before 4.0, Spark ML reads and writes metadata through the SparkContext."""
    return spark.sparkContext if spark.version.startswith("3.") else spark
