"""Sums and copies across the workers of a run, in about log2(workers) rounds for any number of workers.

The workers form a ring. In each round, worker r sends to r + distance and receives from r - distance. The distances
come from halving the number of workers again and again, rounded up. Each part of a sum is computed on one worker and
then copied, so all get the same bits.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from sparkdl_criteria.core.collective import Message


def tree_nodes(leaves: range, count: int, arrays: list[np.ndarray]) -> dict[int, np.ndarray]:
    """Add up the arrays of some `leaves` of a binary tree that has `count`, in place, as far as siblings are there.

    Nodes are numbered as in a heap: 1 is the root, and node n is the sum of 2n and 2n + 1. The first entry of the
    result is the first array, which with all leaves is the root.
    """
    nodes: dict[int, np.ndarray] = {}
    leftmost = 1 << (count - 1).bit_length()
    for leaf, array in zip(leaves, arrays, strict=True):
        _insert(nodes, count + (leftmost + leaf) % count, array)
    return nodes


def _insert(nodes: dict[int, np.ndarray], node: int, array: np.ndarray) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        while (sibling := nodes.pop(node ^ 1, None)) is not None:
            array, node = np.add(sibling, array, out=sibling), node // 2
    nodes[node] = array


def _numbered(messages: list[Message]) -> Message:
    """Several messages as one."""
    return {f"{k} {name}": array for k, message in enumerate(messages) for name, array in message.items()}


def _by_number(joined: Message) -> dict[int, Message]:
    """The inverse of `_numbered`, without the messages that were empty."""
    messages: dict[int, Message] = {}
    for label, array in joined.items():
        k, _, name = label.partition(" ")
        messages.setdefault(int(k), {})[name] = array
    return messages


class ProcessGroup:
    """The `Collective` of a training run. All workers must make the same calls in the same order.

    A subclass supplies the transport in `_send` and `_receive`. This class alone is a group of one.
    """

    #: Whether messages cross a network.
    spans_hosts = False
    #: Whether another thread of this worker needs the core while a call waits.
    is_computing = False

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        #: Each distance, the longest first, with how many workers' parts travel over it.
        self._rounds: list[tuple[int, int]] = []
        while size > 1:
            self._rounds.append((-(-size // 2), size // 2))
            size = -(-size // 2)

    def all_gather(self, message: Message) -> list[Message]:
        """Every worker's message, by rank."""
        behind = [message]  # Entry k is the message of worker rank - k.
        for distance, count in reversed(self._rounds):
            self._send(distance, {f"{k} {name}": array for k in range(count) for name, array in behind[k].items()})
            behind += [{} for _ in range(count)]
            for label, array in self._receive(distance).items():
                k, _, name = label.partition(" ")
                behind[distance + int(k)][name] = array
        return [behind[(self.rank - rank) % self.size] for rank in range(self.size)]

    def all_gather_many(self, messages: list[Message]) -> list[Message]:
        """The messages of all workers, each of which has several, in the order of the ranks."""
        if self.size == 1:
            return messages
        gathered: list[Message] = []
        for received in self.all_gather(_numbered(messages) | {"count": np.array(len(messages))}):
            count, parts = received.pop("count"), _by_number(received)
            gathered += [parts.get(k, {}) for k in range(count)]
        return gathered

    def all_to_all(self, messages: dict[int, Message]) -> list[Message]:
        """Send each message to the worker of its rank. Returns those for this one, in the order of their senders."""
        ahead: list[Message] = [{} for _ in range(self.size)]  # Entry k has the arrays for worker rank + k.
        for rank, message in messages.items():
            ahead[(rank - self.rank) % self.size] = {f"{self.rank} {name}": array for name, array in message.items()}
        for distance, _ in self._rounds:
            self._send(distance, _numbered(ahead[distance:]))
            del ahead[distance:]
            for k, message in _by_number(self._receive(distance)).items():
                ahead[k] |= message
        return [message for _, message in sorted(_by_number(ahead[0]).items())]

    def all_reduce(self, vector: np.ndarray) -> None:
        """Replace a vector by its sum. A worker sends less than twice its length, however many workers there are."""
        for distance, count in self._rounds:  # Reduce-scatter: each worker ends with the sum of one part.
            self._send(distance, self._parts(vector, distance, count))
            received = self._receive(distance)
            with np.errstate(over="ignore", invalid="ignore"):
                for name, part in self._parts(vector, 0, count).items():
                    part += received[name]
        for distance, count in reversed(self._rounds):  # All-gather of these sums.
            self._send(distance, self._parts(vector, 1 - count, count))
            received = self._receive(distance)
            for name, part in self._parts(vector, 1 - count - distance, count).items():
                part[:] = received[name]

    def sum_tree(self, nodes: dict[int, np.ndarray]) -> np.ndarray:
        """The root of the tree whose `tree_nodes` the workers hold. It does not depend on who holds which.

        The rounds are those of `all_reduce`, but a part travels on without being added until it meets its sibling.
        """
        if self.size <= 2:
            sent = {str(node): vector for node, vector in nodes.items()}
            for message in self.swap([sent] * (self.size - 1)):
                for node, vector in message.items():
                    _insert(nodes, int(node), vector)
            return nodes[1]
        split = {node: np.array_split(vector, self.size) for node, vector in nodes.items()}
        ahead = [{node: split[node][(self.rank + k) % self.size] for node in nodes} for k in range(self.size)]
        for distance, count in self._rounds:
            self._send(distance, {f"{k} {n}": part for k in range(count) for n, part in ahead[distance + k].items()})
            for label, part in self._receive(distance).items():
                k, node_number = map(int, label.split())
                _insert(ahead[k], node_number, part)
        return np.concatenate([message["sum"] for message in self.all_gather({"sum": ahead[0][1]})])

    def swap(self, messages: Iterable[Message]) -> Iterator[Message]:
        """Of two workers: the other's message for each given one. This one sends one ahead, so that neither idles."""
        sent = 0
        for sent, message in enumerate(messages, 1):
            self._send(1, message)
            if sent > 1:
                yield self._receive(1)
        if sent:
            yield self._receive(1)

    def all_merge(self, message: Message, merge: Callable[[Message, Message], Message]) -> Message:
        """Reduce all workers' messages with `merge` and broadcast the result. They may differ in shape."""
        to_first = -self.rank % self.size
        for distance, count in self._rounds:
            if to_first < count:
                message = merge(message, self._receive(distance))
            elif distance <= to_first < distance + count:
                self._send(distance, message)
        return self.broadcast(message)

    def broadcast(self, message: Message) -> Message:
        """The first worker's message."""
        for distance, count in reversed(self._rounds):
            if self.rank < count:
                self._send(distance, message)
            elif distance <= self.rank < distance + count:
                message = self._receive(distance)
        return message

    def leave(self) -> None:
        """Call this after the last exchange."""

    def _parts(self, vector: np.ndarray, ahead: int, count: int) -> Message:
        """Views of the parts that `count` workers sum, from worker rank + `ahead` on. They may wrap around the end."""
        first = (self.rank + ahead) % self.size
        start, stop, wrapped = (len(vector) * k // self.size for k in (first, first + count, first + count - self.size))
        return {"end": vector[start:stop], "start": vector[: max(wrapped, 0)]}

    def _send(self, distance: int, message: Message) -> None:
        """Send to worker rank + `distance`, which may be sending too. Afterwards the arrays may be changed."""
        raise NotImplementedError

    def _receive(self, distance: int) -> Message:
        """Wait for the next message of worker rank - `distance`."""
        raise NotImplementedError
