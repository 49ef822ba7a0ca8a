"""On a worker: reading array columns from Parquet with pyarrow, for the rows that Spark names by file and number."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkdl_criteria.core.sequences import offsets_of

#: Starts the message of any failure to read, after which Spark's own reader may still succeed.
UNREADABLE = "Parquet: a worker cannot read"
#: pyarrow's name for each of Hadoop's schemes. HDFS is left out, since its client starts a JVM in every Python worker.
SCHEMES = {"file": "file", "s3": "s3", "s3a": "s3", "gs": "gs", "abfs": "abfs", "abfss": "abfss"}
#: The rows for which `in_runs` needs only one from Spark.
RUN = 64
_READ_BYTES, _BATCH_BYTES, _MAX_READ_ROWS = 1 << 20, 1 << 22, 10_000


def with_arrays(batches: Iterable[pa.RecordBatch], wanted: pa.Schema) -> Iterator[tuple[pa.RecordBatch, pa.Table]]:
    """Each batch, cut to a few megabytes, beside the `wanted` columns of its rows.

    The last two columns of a batch are each row's file and its number there.
    """
    with contextlib.closing(_Reader(wanted)) as reader:
        for batch in filter(len, batches):
            start = 0
            for table in _gathered(_pieces(reader, *batch.columns[-2:])):
                yield batch.slice(start, len(table)), table
                start += len(table)


def in_runs(batches: Iterable[pa.RecordBatch], wanted: pa.Schema) -> Iterator[pa.Table]:
    """The `wanted` columns, a few megabytes at a time, of the `RUN` rows that start at each file and number."""
    with contextlib.closing(_Reader(wanted)) as reader:
        pieces = (piece for batch in filter(len, batches) for piece in _pieces(reader, batch[0], batch[1], RUN))
        yield from _gathered(pieces)


def can_read(uri: str, size: int, modified: int, wanted: pa.Schema) -> bool:
    """Whether pyarrow finds the file that Spark found, by its bytes and seconds since 1970, and decodes a first row."""
    with contextlib.suppress(OSError), contextlib.closing(_Reader(wanted)) as reader, _reading(uri):
        filesystem, path = _locate(uri)
        info = filesystem.get_file_info(path)
        if (info.size, info.mtime_ns // 10**9) == (size, modified):
            return bool(list(reader.take(uri, np.zeros(1, np.int64))))
    return False


def _gathered(pieces: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    size, held = 0, []
    for piece in pieces:
        held.append(piece)
        if (size := size + piece.nbytes) >= _BATCH_BYTES:
            yield pa.Table.from_batches(held)
            size, held = 0, []
    if held:
        yield pa.Table.from_batches(held)


def _pieces(reader: "_Reader", files: pa.Array, row_numbers: pa.Array, run: int = 1) -> Iterator[pa.RecordBatch]:
    numbers = row_numbers.to_numpy()
    is_new_file = pc.not_equal(files[1:], files[:-1]).to_numpy(zero_copy_only=False)
    starts = np.flatnonzero(is_new_file | (numbers[1:] <= numbers[:-1])) + 1
    for start, stop in itertools.pairwise([0, *starts.tolist(), len(numbers)]):
        with _reading(uri := files[start].as_py()):
            yield from reader.take(uri, numbers[start:stop], run)


@contextlib.contextmanager
def _reading(uri: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())
        raise OSError(f"{UNREADABLE} {uri} ({reason:.300}); pass spark.read.parquet(path) for the path") from None


class _Reader:
    """Streams one row group at a time on the calling thread, and goes on from where the last call ended."""

    def __init__(self, wanted: pa.Schema) -> None:
        self._wanted, self._uri, self._open = wanted, "", contextlib.ExitStack()

    def close(self) -> None:
        self._open.close()

    def take(self, uri: str, numbers: np.ndarray, run: int = 1) -> Iterator[pa.RecordBatch]:
        """The rows with these ascending numbers, each with those that follow it in a `run`, up to the file's end."""
        if uri != self._uri:
            self._open_file(uri)
        if run > 1:
            end = max(self._group_starts[-1], numbers[-1] + 1)
            numbers = np.add.outer(numbers, np.arange(run)).ravel()
            numbers = numbers[: np.searchsorted(numbers, end)]
        while len(numbers):
            self._advance_to(int(numbers[0]))
            here, numbers = np.split(numbers, [np.searchsorted(numbers, self._stop)])
            here = here - self._start
            is_run = here[-1] - here[0] + 1 == len(here)
            yield self._piece.slice(here[0], len(here)) if is_run else self._piece.take(here)

    def _open_file(self, uri: str) -> None:
        import pyarrow.parquet as pq  # Most workers never need it.

        self.close()
        filesystem, path = _locate(uri)
        source = self._open.enter_context(filesystem.open_input_file(path))
        self._file = pq.ParquetFile(source, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True)
        stored, metadata = self._file.schema_arrow, self._file.metadata
        for field in self._wanted:
            alike = [other for other in stored if other.name.lower() == field.name.lower()]
            if [(other.name, _as_lists(other.type)) for other in alike] != [(field.name, _as_lists(field.type))]:
                raise TypeError(f"its column {field.name} is missing or has another type")
        paths = [metadata.schema.column(k).path + "." for k in range(metadata.num_columns)]
        self._leaves = [
            (k, _element(field.type).bit_width)
            for field in self._wanted
            for k, path in enumerate(paths)
            if path.startswith(f"{field.name}.")
        ]
        sizes = [metadata.row_group(k).num_rows for k in range(metadata.num_row_groups)]
        self._group_starts = offsets_of(np.array(sizes, np.int64))
        self._uri, self._group, self._start, self._stop = uri, -1, 0, 0

    def _advance_to(self, row: int) -> None:
        """Make `_piece`, which has the rows from `_start` to `_stop`, hold this row."""
        group = int(np.searchsorted(self._group_starts, row, side="right")) - 1
        if group != self._group or row < self._start:
            metadata = self._file.metadata.row_group(group)
            size = sum(metadata.column(k).num_values * bits for k, bits in self._leaves) // 8
            rows = min(max(_READ_BYTES * metadata.num_rows // max(size, 1), 1), _MAX_READ_ROWS)
            self._rest = self._file.iter_batches(rows, [group], self._wanted.names, use_threads=False)
            self._group, self._stop = group, int(self._group_starts[group])
        while row >= self._stop:
            piece = next(self._rest)
            arrays = [piece.column(field.name).cast(field.type) for field in self._wanted]
            self._piece = pa.RecordBatch.from_arrays(arrays, schema=self._wanted)
            self._start, self._stop = self._stop, self._stop + len(piece)


def _locate(uri: str) -> tuple["pa.fs.FileSystem", str]:
    parts = urlsplit(uri)
    filesystem, bucket = _filesystem(SCHEMES[parts.scheme], parts.netloc)
    return filesystem, bucket.rstrip("/") + unquote(parts.path)


@functools.lru_cache(16)
def _filesystem(scheme: str, authority: str) -> tuple["pa.fs.FileSystem", str]:
    from pyarrow.fs import FileSystem

    return FileSystem.from_uri(f"{scheme}://{authority}/")


def _is_list(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _as_lists(arrow_type: pa.DataType) -> pa.DataType:
    """The type without what Spark ignores: the kind of each list, and whether its elements may be null."""
    return pa.list_(_as_lists(arrow_type.value_type)) if _is_list(arrow_type) else arrow_type


def _element(arrow_type: pa.DataType) -> pa.DataType:
    return _element(arrow_type.value_type) if _is_list(arrow_type) else arrow_type
