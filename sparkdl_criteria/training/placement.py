"""Which worker computes each row, and where in its store it finds that row.

Rows are hashed into a fixed number of shards and sorted within each, so each row has a number that depends on neither
the partitions nor the workers. A worker holds whole shards. Identical rows share a hash, and so a shard. If they are
many, every worker gets one copy, and they take turns by number, which changes no batch.
"""

import numpy as np

from sparkdl_criteria.core.sequences import offsets_of
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.samples import Samples
from sparkdl_criteria.training.store import SHARDS, Store

# Identical rows stay together if they are less than this part of a worker's share. The shares then have a standard
# deviation of 3% at most, and the copies number at most 1,024 for each worker.
_SMALL_PART = 1 / 1024


class Placement:
    """The rows of all workers, by their numbers. With virtual workers, "worker" means those."""

    def __init__(self, group: ProcessGroup, store: Store, ranks: range, workers: int, batch_size: int) -> None:
        """Every member of `group` must call this. This one runs `ranks` of the `workers`."""
        self.store, self._ranks, self._workers = store, ranks, workers
        group.all_reduce(sums := np.append(store.shard_sizes, store.checksum))
        self._starts, self._local_starts = offsets_of(sums[:-1]), offsets_of(store.shard_sizes)
        #: The rows of all workers, and the sum of their hashes.
        self.rows, self.checksum = int(self._starts[-1]), int(sums[-1]) % 2**64
        is_local = store.shard_sizes > 0
        owners = np.arange(SHARDS) * workers // SHARDS if len(ranks) > 1 else np.full(SHARDS, ranks.start)
        if not np.isin(owners[is_local], ranks).all():
            raise RuntimeError("fit: this Spark does not partition by its hash function; leave virtual_workers out")
        self._owners = np.where(is_local, owners, -1)
        #: For each run of identical rows that the workers share: its first number, its end, and its copy in the store.
        self._shared = self._share_repeated(group, batch_size) if workers > 1 else np.empty((3, 0), np.int64)

    def locate(self, numbers: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """For each of this process's workers, a mask of the rows that it computes. And their numbers in the store."""
        shards = np.searchsorted(self._starts, numbers, side="right") - 1
        owners, stored = self._owners[shards], numbers - self._starts[shards] + self._local_starts[shards]
        firsts, ends, copies = self._shared
        if len(firsts):
            runs = np.searchsorted(firsts, numbers, side="right") - 1
            is_shared = (runs >= 0) & (numbers < ends[runs])
            owners[is_shared], stored[is_shared] = numbers[is_shared] % self._workers, copies[runs[is_shared]]
        return [owners == rank for rank in self._ranks], stored

    def _share_repeated(self, group: ProcessGroup, batch_size: int) -> np.ndarray:
        stored, counts = self.store.repeated(max(self._workers, int(self.rows / self._workers * _SMALL_PART)))
        shards = np.searchsorted(self._local_starts, stored, side="right") - 1
        firsts = stored - self._local_starts[shards] + self._starts[shards]
        runs = [message["runs"] for message in group.all_gather({"runs": np.array([firsts, firsts + counts])})]
        copies: list[list[int]] = [[] for _ in runs]
        at_once = max(batch_size // group.size, 1)
        for start in range(0, max(part.shape[1] for part in runs), at_once):
            for rank, message in enumerate(group.all_gather(self.store.take(stored[start:][:at_once]).to_message())):
                if len(message["origins"]):
                    copies[rank] += self.store.append_copies(Samples.from_message(self.store.roles, message))
        shared = np.vstack([np.hstack(runs), np.array([copy for part in copies for copy in part], np.int64)])
        return shared[:, shared[0].argsort()]
