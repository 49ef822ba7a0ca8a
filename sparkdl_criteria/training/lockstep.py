"""Running the virtual workers of a process one after the other, although their layers may wait for each other."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")
#: Gives the answer for all, from what each has brought to a meeting.
Combine = Callable[[list[Any]], Any]
_OUT_OF_STEP = (
    "fit: the virtual workers made different calls of context.collective; let every layer make the same calls in the "
    "same order, whatever its rows are, and also without rows"
)


class Lockstep:
    """Calls a function for each of some workers. Only one of them runs at any time.

    Most models never `meet`, and run on the caller's thread. The other workers get threads once the first one waits.
    """

    def __init__(self, count: int) -> None:
        self._count, self._pool = count, ThreadPoolExecutor(count, thread_name_prefix="virtual worker")
        self._turn, self._barrier = threading.Lock(), threading.Barrier(count, self._combine)
        self._brought: list[tuple[Combine, object]] = [(list, None)] * count
        self._answer: object = None
        self._errors: list[BaseException] = []
        self._work: Callable[[int], object] = int
        self._others: list[Future[Any]] = []

    def run(self, work: Callable[[int], Result]) -> list[Result]:
        """`work(k)` for each worker. The first error is raised, and this object is of no more use then."""
        self._work, self._others = work, []
        first = self._take_part(0)
        if self._others:
            others = [future.result() for future in self._others]
        else:
            others = [self._take_part(k) for k in range(1, self._count) if not self._errors]
        if self._errors:
            raise self._errors[0]
        return [first, *others]

    def meet(self, k: int, combine: Combine, value: object) -> Any:
        """Called by worker k: wait until all have brought a value, and return `combine` of these."""
        if self._count > 1 and not self._others:
            if k:
                raise ValueError(_OUT_OF_STEP)
            self._others = [self._pool.submit(self._take_part, other) for other in range(1, self._count)]
        self._brought[k] = combine, value
        self._turn.release()
        try:
            self._barrier.wait()
            return self._answer
        finally:
            self._turn.acquire()

    def close(self) -> None:
        """End the threads."""
        self._pool.shutdown()

    def _take_part(self, k: int) -> Any:
        with self._turn:
            try:
                result = self._work(k)
                if self._others:  # A worker that still waits for another meeting must not wait for ever.
                    self.meet(k, list, None)
            except BaseException as error:
                self._errors.append(error)
                self._barrier.abort()
                return None
        return result

    def _combine(self) -> None:
        try:
            (combine, *others), values = zip(*self._brought, strict=True)
            if any(other != combine for other in others):
                raise ValueError(_OUT_OF_STEP)
            self._answer = combine(list(values))
        except BaseException as error:  # Noted before the others wake up with a BrokenBarrierError.
            self._errors.append(error)
            raise
