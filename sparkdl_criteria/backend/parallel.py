"""`parallel_for`, on one pool of Python threads. Unlike numba's threading layers, the pool survives Spark's fork."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import threadpoolctl

from sparkdl_criteria.backend import jit, thread_pool
from sparkdl_criteria.backend.thread_pool import MAX_CHUNKS, NO_THREADS, ParallelKernel
from sparkdl_criteria.core.checks import whole_number

if not hasattr(threadpoolctl, "ThreadpoolController"):  # Managed runtimes come with 2.2, and pip may leave it there.
    raise ImportError(
        f"sparkdl_criteria needs threadpoolctl 3.5 or later, but has {threadpoolctl.__version__}; "
        "pip install 'threadpoolctl>=3.5', and restart Python"
    )

# Grain sizes count the elements that a chunk reads. The threads that run a kernel are usually awake already.
_KERNEL_GRAIN = 1 << 15
#: The grain for a loop body written in Python. A chunk this large takes about as long as waking a thread.
PYTHON_GRAIN = 1 << 17


def _default_num_threads() -> int:
    """Spark sets OMP_NUM_THREADS to the task's cores in every Python worker."""
    setting = os.environ.get("OMP_NUM_THREADS", "")
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_num_threads = _default_num_threads()
_blas_limit_lock = threading.Lock()


def get_num_threads() -> int:
    """The number of threads that one call may use.

    It starts as `OMP_NUM_THREADS`, which Spark sets to the cores of a task, or else as the cores of this process.

    Examples
    --------
    >>> sdc.get_num_threads() >= 1
    True
    """
    return _num_threads


def set_num_threads(count: int) -> None:
    """Let each call use up to `count` threads, in kernels and in BLAS. The setting holds for the whole process.

    Parameters
    ----------
    count : int
        At least 1. The calling thread is one of them.

    Examples
    --------
    >>> sdc.set_num_threads(2)
    >>> sdc.get_num_threads()
    2
    """
    global _num_threads
    _num_threads = whole_number("set_num_threads", "count", count)
    _blas().limit(limits=_num_threads)


@contextlib.contextmanager
def limited_to(cores: float) -> Iterator[None]:
    """`set_num_threads` inside a `with` block, since Spark reuses its workers. A part of a core gets a thread too."""
    global _num_threads
    count = max(math.ceil(cores), 1)
    before, _num_threads = _num_threads, count
    try:
        with _blas().limit(limits=count):
            yield
    finally:
        _num_threads = before


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


class _Pool(ThreadPoolExecutor):
    """Its workers run chunks written in Python, or poll the job slot for those of a `ParallelKernel`."""

    def __init__(self, workers: int) -> None:
        super().__init__(workers, thread_name_prefix="sparkdl_criteria")
        self._slot, self._size = np.zeros(thread_pool.SLOT_SIZE, np.int64), workers + 1
        self._idle_ranks = list(range(workers, 0, -1))

    def start_polling(self, threads: int) -> np.ndarray:
        """Wake workers until they and the caller number `threads`, without waiting for them. Returns the job slot."""
        with contextlib.suppress(IndexError, RuntimeError):  # Another caller was quicker, or Python is shutting down.
            while len(self._idle_ranks) > max(self._size - threads, 0):
                # Compile here: on another thread, a fork could happen while that thread holds numba's lock.
                thread_pool.poll(self._slot, 0, 1, -1)
                self.submit(self._poll, self._idle_ranks.pop(), self._slot.item(thread_pool.GENERATION))
        return self._slot

    def stop_polling(self) -> None:
        """Free the workers for chunks written in Python."""
        self._slot[thread_pool.GENERATION] += 1

    def _poll(self, rank: int, generation: int) -> None:
        thread_pool.poll(self._slot, rank, self._size, generation)
        self._idle_ranks.append(rank)


_pool = functools.lru_cache(maxsize=1)(_Pool)
os.register_at_fork(after_in_child=_pool.cache_clear)


def parallel_for(body: ParallelKernel | Callable[..., None], size: int, chunks: int, *args: object) -> int:
    """Cut `range(size)` into even chunks, and call `body(chunk, start, stop, *args)` for each on the thread pool.

    The body is a `@parallel_kernel`, or a Python function that spends its time without the GIL. If it raises, the
    error of the first such chunk is passed on. Returns the first error code that a kernel returned, or 0.
    """
    if type(body) is ParallelKernel:
        threaded = chunks > 1 and _num_threads > 1 and jit.uses_internals()
        return body.run(
            _pool(_num_threads - 1).start_polling(chunks) if threaded else NO_THREADS, 0, size, chunks, args
        )
    assert callable(body)
    _run_in_python(lambda k: body(k, size * k // chunks, size * (k + 1) // chunks, *args), chunks)
    return 0


def chunk_count(size: int, cost: int, grain: int = 0) -> int:
    """Into how many chunks to cut `size` items that each read about `cost` elements, so that a chunk reads `grain`.

    The answer does not depend on the number of threads, so neither does the rounding of a sum over the chunks.
    """
    if size * cost < 2 * _KERNEL_GRAIN:
        return 1
    return min(size * cost // max(_KERNEL_GRAIN, grain), size, MAX_CHUNKS) or 1


@contextlib.contextmanager
def blas_chunks(size: int, cost: int) -> Iterator[int]:
    """The number of chunks for a body that calls BLAS: one for each thread, and BLAS is single-threaded meanwhile.

    With too few items to keep the threads busy there is one chunk, and BLAS keeps its threads.
    """
    chunks = min(_num_threads, size * cost // PYTHON_GRAIN)
    # The limit is one for the process, so a second caller must not save and restore it too.
    if chunks < 2 or size < _num_threads or not _blas_limit_lock.acquire(blocking=False):
        yield 1
        return
    try:
        with _blas().limit(limits=1):
            yield chunks
    finally:
        _blas_limit_lock.release()


def _run_in_python(run_chunk: Callable[[int], None], chunks: int) -> None:
    errors: dict[int, BaseException] = {}
    waiting = iter(range(chunks))

    def take_chunks() -> None:
        for chunk in waiting:
            try:
                run_chunk(chunk)
            except BaseException as error:
                errors[chunk] = error
            if errors:
                return

    # The caller works too and never waits for a thread that has not started, so nested calls cannot deadlock.
    futures: list[Future[None]] = []
    if (extra_threads := min(_num_threads, chunks) - 1) > 0:
        pool = _pool(_num_threads - 1)
        pool.stop_polling()
        with contextlib.suppress(RuntimeError):  # Once the main thread has ended, the pool takes no more work.
            futures.extend(pool.submit(take_chunks) for _ in range(extra_threads))
    take_chunks()
    for future in futures:
        if not future.cancel():
            future.result()
    if errors:
        raise errors[min(errors)]
