"""On a worker: running a model on an Arrow batch in chunks, so that a large output never fills the memory."""

from collections.abc import Iterator

from sparkdl_criteria.core.context import SCORING
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.core.tables import Activity, leaves
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.spark.cluster.shipping import Shipped
from sparkdl_criteria.training.samples import CHUNK_SIZE, Samples

# What is computed from a chunk of rows has about this many bytes at most, unless one row alone has more.
_MAX_OUTPUT_BYTES = 1 << 24


class Chunks:
    """Cuts the batches of one task. The first chunk is one row, which shows how large the output is."""

    def __init__(self) -> None:
        #: Input numbers for each chunk, and the bytes of the largest result of the present one.
        self._size, self._bytes = 1, 1
        self._model: Layer | None = None

    def of(self, samples: Samples) -> Iterator[Samples]:
        """Chunks of consecutive rows. Each has its size from what was made of the one before."""
        for chunk in samples.chunks(lambda: self._size):
            self._bytes = 1
            yield chunk
            if numbers := values_of(chunk.columns[0]).size:
                self._size = min(numbers * _MAX_OUTPUT_BYTES // self._bytes, CHUNK_SIZE)

    def made(self, size: int) -> None:
        """Count a result of so many bytes."""
        self._bytes = max(self._bytes, size)

    def output(self, model: Shipped[Layer], samples: Samples) -> Activity:
        """The model's output for the present chunk, in evaluation mode."""
        if (layer := model.value) is not self._model:
            self._model = layer.evaluate()
        with samples.naming_rows():
            y = layer._call(samples.input, SCORING)[0]
        self.made(sum(values_of(batch).nbytes for batch in leaves(y)))
        return y
