"""One pool of Python threads for `nogil` kernels. Unlike numba's threading layers it survives Spark's fork."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import threadpoolctl

from sparkdl_criteria.backend import thread_pool
from sparkdl_criteria.core.checks import whole_number

Item = TypeVar("Item")
Result = TypeVar("Result")

# In elements read. A piece this large takes about as long as waking a thread, so less work than two runs inline.
_SMALLEST_PIECE = 1 << 17
# The same for `share`, whose helpers are usually awake.
_SMALLEST_SHARE = 1 << 15
#: The board of a kernel that gets no help.
ALONE = np.zeros(0, np.int64)


def _default_count() -> int:
    """Spark sets OMP_NUM_THREADS to the task's cores in every Python worker."""
    setting = os.environ.get("OMP_NUM_THREADS", "")
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_count = _default_count()
_limiting_blas = threading.Lock()


def get_num_threads() -> int:
    """The number of threads that one call may use."""
    return _count


def set_num_threads(count: int) -> None:
    """Let each call use up to `count` threads, in kernels and in BLAS. The setting holds for the whole process."""
    global _count
    _count = whole_number("set_num_threads", "count", count)
    _blas().limit(limits=_count)


@contextlib.contextmanager
def limited_to(count: int) -> Iterator[None]:
    """`set_num_threads` for a while. Spark reuses its workers for other people's code."""
    global _count
    before, _count = _count, count
    try:
        with _blas().limit(limits=count):
            yield
    finally:
        _count = before


@functools.cache
def _blas() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


class _Pool(ThreadPoolExecutor):
    """Its threads run tasks of Python, or watch the board for those of `team`."""

    def __init__(self, helpers: int) -> None:
        super().__init__(helpers, thread_name_prefix="sparkdl_criteria")
        self._board, self._ranks = np.zeros(thread_pool.FIELDS, np.int64), helpers + 1
        self._asleep = list(range(helpers, 0, -1))

    def watched_board(self, threads: int) -> np.ndarray:
        """Wake helpers until they and the caller are so many. Nobody waits for them."""
        with contextlib.suppress(IndexError, RuntimeError):  # Another caller was quicker, or Python is shutting down.
            while len(self._asleep) > max(self._ranks - threads, 0):
                thread_pool.serve(
                    self._board, 0, 1, -1
                )  # Compiling on a helper could meet a fork with numba's lock held.
                self.submit(self._serve, self._asleep.pop(), self._board.item(thread_pool.DISMISSALS))
        return self._board

    def dismiss(self) -> None:
        """Free the threads that watch the board."""
        self._board[thread_pool.DISMISSALS] += 1

    def _serve(self, rank: int, dismissals: int) -> None:
        thread_pool.serve(self._board, rank, self._ranks, dismissals)
        self._asleep.append(rank)


_pool = functools.lru_cache(maxsize=1)(_Pool)
os.register_at_fork(after_in_child=_pool.cache_clear)


def pieces_for(size: int, cost: int, smallest: int = 0) -> int:
    """Into how many pieces `share` should cut `size` items, each of which reads about `cost` elements."""
    if size * cost < 2 * _SMALLEST_SHARE:
        return 1
    return min(size * cost // max(_SMALLEST_SHARE, smallest), size, thread_pool.MOST_PIECES) or 1


def share(kernel: Callable[..., int], size: int, pieces: int, *arguments: Any) -> int:
    """Run a `team.shared` kernel on so many pieces of `range(size)`. Gives its first refusal, or 0."""
    board = _pool(_count - 1).watched_board(pieces) if pieces > 1 and _count > 1 else ALONE
    return kernel(board, 0, size, pieces, arguments)


def split(task: Callable[[int, int], Result], size: int, cost: int, smallest: int = 0) -> list[Result]:
    """Call `task(start, stop)` on pieces of `range(size)`, where one item reads about `cost` elements.

    The cuts do not depend on the number of threads, so neither does the rounding of a sum over the results.
    """
    pieces = min(size * cost // max(_SMALLEST_PIECE, smallest), size, thread_pool.MOST_PIECES)
    if pieces < 2:
        return [task(0, size)]
    return run_all(lambda k: task(size * k // pieces, size * (k + 1) // pieces), range(pieces))


def split_products(task: Callable[[int, int], Result], size: int, cost: int) -> list[Result]:
    """`split` into a piece for each thread, for tasks that call BLAS, which meanwhile uses no threads of its own.

    With too few items to keep the threads busy there is one piece, and BLAS has them instead.
    """
    pieces = min(_count, size * cost // _SMALLEST_PIECE)
    # The limit is one for the process, so a second caller must not save and restore it too.
    if pieces < 2 or size < _count or not _limiting_blas.acquire(blocking=False):
        return [task(0, size)]
    try:
        with _blas().limit(limits=1):
            return run_all(lambda k: task(size * k // pieces, size * (k + 1) // pieces), range(pieces))
    finally:
        _limiting_blas.release()


def run_all(task: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`[task(item) for item in items]` on the pool. If tasks raise, the first item's error is the one passed on."""
    helpers = min(_count, len(items)) - 1
    if helpers < 1:
        return [task(item) for item in items]
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    waiting = iter(range(len(items)))

    def work() -> None:
        for index in waiting:
            try:
                results[index] = task(items[index])
            except BaseException as error:
                errors[index] = error
            if errors:
                return

    # The caller works too and never waits for a helper that has not started, so nested calls cannot deadlock.
    pool, futures = _pool(_count - 1), list[Future[None]]()
    pool.dismiss()
    with contextlib.suppress(RuntimeError):  # Once the main thread has ended, the pool takes no more work.
        futures.extend(pool.submit(work) for _ in range(helpers))
    work()
    for future in futures:
        if not future.cancel():
            future.result()
    if errors:
        raise errors[min(errors)]
    return results
