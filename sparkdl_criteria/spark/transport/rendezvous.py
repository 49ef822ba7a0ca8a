"""Deciding which tasks of an ordinary Spark stage train together.

Spark may start these tasks at any time, repeat one that failed, and run a second copy of one that seems slow. The first
task of each rank waits until all ranks are there. From then on nobody else is let in.
"""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from sparkdl_criteria.spark.transport.link import Reply

#: Sends a reply to a task, or a ping for None, and says whether that task is connected.
Send = Callable[[bytes, Reply | None], bool]
# With `min_workers` present, how long to wait for one more. Executors that start together come within this time.
_GRACE_SECONDS = 15.0


@dataclasses.dataclass
class Wait:
    """When tasks that wait for others give their slots back."""

    min_workers: int
    #: What remains of `start_timeout`.
    seconds_left: float
    #: How long too few tasks may hold slots while no other comes, since another run may be waiting for those slots.
    patience: float

    def gives_up(self, present: int, quiet: float, elapsed: float) -> bool:
        """The last of the `present` tasks came `quiet` seconds ago, and `elapsed` have passed since the last call."""
        self.seconds_left -= elapsed
        return self.seconds_left <= 0 or quiet >= (_GRACE_SECONDS if present >= self.min_workers else self.patience)


class Rendezvous:
    """The state of one attempt. Tasks are known by the names of their links.

    A task that has joined gets one of these replies:

    - "start", with what each rank has announced;
    - "dismissed", with the number of ranks that were there and `Wait.seconds_left`;
    - "failed", with the cause, or "stopped" if a worker has met an error of the job, which it reports itself;
    - "repeated", once the task that has its rank has left. Spark would kill that one if its copy ended first.
    """

    def __init__(self, size: int, max_spares: int, wait: Wait, send: Send) -> None:
        self._size, self._max_spares, self._wait, self._send = size, max_spares, wait, send
        #: The rank and the announcement of each task that waits for its reply, the earliest first.
        self._waiting: dict[bytes, tuple[int, Any]] = {}
        #: By rank: the tasks that were let in and have not left, and their contributions to `exchange`.
        self._members: dict[int, bytes] = {}
        self._exchanged: dict[int, Any] = {}
        self._spares: set[bytes] = set()
        self._arrived = self._checked = time.monotonic()
        self.has_tasks = self.has_started = False
        #: The reply for all, once the attempt cannot succeed.
        self.verdict: Reply | None = None

    @property
    def is_training(self) -> bool:
        """Whether all workers are at work."""
        return len(self._members) == self._size and not self.verdict

    def has_connections(self) -> bool:
        """Whether a task is there."""
        return any(self._send(task, None) for task in (*self._waiting, *self._members.values()))

    def join(self, task: bytes, rank: int, attempt_number: int, announcement: object) -> None:
        """A task wants to be the worker of this rank. Spark numbers retries and speculative copies from 1."""
        # After the loss of shuffle files Spark starts all ranks anew, and leaves the earlier tasks in their slots.
        if not (attempt_number or self.has_started) and any(rank == other for other, _ in self._waiting.values()):
            self.verdict = self.verdict or Reply("failed", "Spark lost rows while the workers were gathering")
        self._waiting[task], self._arrived, self.has_tasks = (rank, announcement), time.monotonic(), True
        if len(self._waiting) >= self._size:
            self.update()

    def exchange(self, rank: int, value: object) -> None:
        """After the start: once each member has sent a value, all get the reply "start" with these."""
        self._exchanged[rank] = value
        if len(self._exchanged) == self._size:
            self._reply_to_exchange(Reply("start", [self._exchanged[k] for k in range(self._size)]))

    def leave(self, task: bytes, rank: int, verdict: list[Any] | None) -> None:
        """A task ends. If a member or a task that others wait for has a verdict, that ends the attempt."""
        is_member = self._members.get(rank) == task
        if is_member:
            del self._members[rank]
        if verdict and (is_member or not self.has_started):
            self.verdict = self.verdict or Reply(*verdict)
        self._send(task, Reply("left"))

    def offer(self, task: bytes) -> None:
        """A task without rows holds a slot for one more worker. It is answered when it may end."""
        if self.is_training and len(self._spares) < self._max_spares:
            self._spares.add(task)
        else:
            self._send(task, Reply("enough" if self.has_started else "early"))

    def count_spares(self, task: bytes) -> None:
        """The first worker asks whether it is worth pausing for more workers."""
        self._send(task, Reply("spares", sum(self._send(spare, None) for spare in self._spares)))

    def update(self) -> None:
        """Forget the tasks that have gone, and send the replies that are due. Call it several times a second."""
        self._waiting = {task: entry for task, entry in self._waiting.items() if self._send(task, None)}
        self._spares = {task for task in self._spares if self._send(task, None)}
        elapsed, self._checked = time.monotonic() - self._checked, time.monotonic()
        if not (self.has_started or self.verdict):
            self._gather(elapsed)
        # At other times the workers themselves notice a loss, and pings would only pile up.
        elif not self.verdict and (self._waiting or self._exchanged):
            gone = (rank for rank, task in self._members.items() if not self._send(task, None))
            self.verdict = next((Reply("failed", f"worker {rank} has gone") for rank in gone), None)
        for task, (rank, _) in list(self._waiting.items()):
            if self.verdict or (self.has_started and rank not in self._members):
                self._send(task, self.verdict or Reply("repeated"))
                del self._waiting[task]
        if self.verdict:
            self._reply_to_exchange(self.verdict)
        while self._spares and not self.is_training:
            self._send(self._spares.pop(), Reply("enough"))

    def _gather(self, elapsed: float) -> None:
        first = {rank: task for task, (rank, _) in reversed(self._waiting.items())}
        if len(first) == self._size:
            self._members, self.has_started = first, True
            start = Reply("start", [self._waiting.pop(first[rank])[1] for rank in range(self._size)])
            for task in first.values():
                self._send(task, start)
        elif first and self._wait.gives_up(len(first), time.monotonic() - self._arrived, elapsed):
            self.verdict = Reply("dismissed", [len(first), self._wait.seconds_left])

    def _reply_to_exchange(self, reply: Reply) -> None:
        for rank in self._exchanged.keys() & self._members.keys():
            self._send(self._members[rank], reply)
        self._exchanged = {}
