"""Adding up the gradients of the last layers on a thread, while the backward pass goes on through the first.

Encrypting and adding need the core that also computes, so only the time on the network is hidden. The buckets are those
of the plain exchange, and so are the bits of the result.
"""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from sparkdl_criteria.core.collective import Message
from sparkdl_criteria.core.parameter import GradForm, Parameter
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.containers import Sequential
from sparkdl_criteria.training import replicas
from sparkdl_criteria.training.group import ProcessGroup


class Overlap:
    """A `Collective` whose calls wait for the buckets that are on their way, so that all workers keep one order."""

    def __init__(self, group: ProcessGroup, model: Sequential, parameters: list[Parameter]) -> None:
        self.rank, self.size, self._group, self._parameters = group.rank, group.size, group, parameters
        self._ready = _buckets_ready(group, model, parameters)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sparkdl_criteria_exchange")
        self._latest: Future[None] | None = None
        #: How many buckets of this step have been started.
        self.started = 0

    @classmethod
    def if_worthwhile(cls, group: ProcessGroup, model: Layer, parameters: list[Parameter]) -> "Overlap | None":
        """It needs a network, and a full bucket before the first layer. A user's code may touch any gradient late."""
        if group.spans_hosts and type(model) is Sequential and not model._holds_user_code():
            is_fixed = all(parameter._has_fixed_form for parameter in parameters)
            if is_fixed and any(_buckets_ready(group, model, parameters)):
                return cls(group, model, parameters)
        return None

    @contextlib.contextmanager
    def during_backward(self) -> Iterator[Callable[[int], None]]:
        """Gives the function to call with a layer's index before its backward pass."""
        buckets, self.started = replicas.dense_buckets(self._group, self._parameters), 0

        def before_layer(index: int) -> None:
            if (ready := self._ready[index]) > self.started:
                self._group.is_computing = True
                self._latest = self._thread.submit(self._sum, self._latest, buckets[self.started : ready])
                self.started = ready

        try:
            yield before_layer
            before_layer(0)  # A pass ends early where a gradient is 0.
        finally:
            self._wait()

    def all_reduce(self, vector: np.ndarray) -> None:
        """As in `Collective`."""
        self._wait()
        self._group.all_reduce(vector)

    def all_gather(self, message: Message) -> list[Message]:
        """As in `Collective`."""
        self._wait()
        return self._group.all_gather(message)

    def close(self) -> None:
        """End the thread."""
        self._thread.shutdown()

    def _sum(self, previous: Future[None] | None, buckets: list[replicas.Bucket]) -> None:
        if previous:
            previous.result()  # After an error, nothing more may be sent.
        replicas.sum_buckets(self._group, buckets)

    def _wait(self) -> None:
        latest, self._latest, self._group.is_computing = self._latest, None, False
        if latest:
            latest.result()


def _buckets_ready(group: ProcessGroup, model: Sequential, parameters: list[Parameter]) -> list[int]:
    """For each layer, the full buckets that neither it nor an earlier layer adds to."""
    left = {parameter: parameter.value.size for parameter in parameters if parameter._grad_form is GradForm.DENSE}
    ready = []
    for layer in model.layers:
        for parameter in layer._parameters():
            left.pop(parameter, None)
        ready.append(sum(left.values()) // replicas.bucket_size(group))
    return ready
