"""The workers that one process runs: itself, or its share of `virtual_workers`.

A virtual worker gets the same rows in every process, computes them alone on its own copy of the model, and its sums
are added in a fixed order. So no bit depends on the number of processes.
"""

import copy
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sparkdl_criteria.core.collective import Collective, Message
from sparkdl_criteria.core.parameter import Parameter
from sparkdl_criteria.core.tables import Activity
from sparkdl_criteria.core.trainable import parameters_of
from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.criteria.engine.totals import Totals
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.containers import Sequential
from sparkdl_criteria.training import replicas
from sparkdl_criteria.training.group import ProcessGroup, tree_nodes
from sparkdl_criteria.training.lockstep import Lockstep
from sparkdl_criteria.training.overlap import Overlap

Result = TypeVar("Result")


class Worker(NamedTuple):
    """What one worker computes with."""

    model: Layer
    criterion: Criterion
    parameters: list[Parameter]
    collective: Collective


class Workers:
    """Without virtual workers, a process is one worker."""

    def __init__(self, group: ProcessGroup, model: Layer, criterion: Criterion) -> None:
        self._group = group
        #: The number of workers in all processes, and the ranks of those in this one.
        self.size, self.ranks = group.size, range(group.rank, group.rank + 1)
        #: The first has the model that the optimizer steps.
        self.local = [Worker(model, criterion, parameters_of("fit", (model, criterion)), group)]
        self._overlap: Overlap | None = None

    def start(self) -> None:
        """Call this once the model has the state to train from."""
        (worker,) = self.local
        if overlap := Overlap.if_worthwhile(self._group, worker.model, worker.parameters):
            self._overlap, self.local = overlap, [worker._replace(collective=overlap)]

    def backward(self, model: Layer, x: Activity, saved: Any, grad_output: Activity) -> None:
        """The backward pass of a local worker's model. It may start on the work of `sum_gradients`."""
        if self._overlap and isinstance(model, Sequential):
            with self._overlap.during_backward() as before_layer:
                model._backward(x, saved, grad_output, False, before_layer)
        else:
            model._call_backward(x, saved, grad_output, False)

    def run(self, work: Callable[[int], Result]) -> list[Result]:
        """`work(k)` for each index of `local`. It may use the collective of that worker."""
        return [work(0)]

    def sum_totals(self, totals: list[Totals]) -> Totals:
        """The totals of all workers, given those of the local ones."""
        return replicas.all_reduce_totals(self._group, totals[0])

    def sum_gradients(self, totals: list[Totals]) -> Totals:
        """Give the first local worker the gradient of the whole batch, and return its totals."""
        summed = self._overlap.started if self._overlap else 0
        return replicas.all_reduce_gradients(self._group, self.local[0].parameters, totals[0], summed)

    def close(self) -> None:
        """Free what `start` has made."""
        if self._overlap:
            self._overlap.close()


class VirtualWorkers(Workers):
    """Worker k of K runs in process k * processes // K."""

    def __init__(self, group: ProcessGroup, model: Layer, criterion: Criterion, size: int) -> None:
        super().__init__(group, model, criterion)
        self.size, self.ranks = size, range(*(-(-rank * size // group.size) for rank in (group.rank, group.rank + 1)))
        self.lockstep = Lockstep(len(self.ranks))
        self._has_user_code = model._holds_user_code()
        self._is_unchecked = self._has_user_code and size > 1

    def start(self) -> None:
        """The copies share the memory of the weights. Each has its own gradients and buffers."""
        first = self.local[0]
        self.local = [first._replace(collective=_VirtualCollective(self, 0))]
        for k in range(1, len(self.ranks)):
            memo: dict[int, object] = {}
            for parameter in first.parameters:
                parameter._share_value(memo)
            model, criterion = copy.deepcopy((first.model, first.criterion), memo)
            parameters = parameters_of("fit", (model, criterion))
            self.local.append(Worker(model, criterion, parameters, _VirtualCollective(self, k)))

    def run(self, work: Callable[[int], Result]) -> list[Result]:
        if not self._is_unchecked:
            return self.lockstep.run(work)
        # Reading all weights twice is too slow for every step. A user's layer that writes them mostly does so always.
        self._is_unchecked, parameters = False, self.local[0].parameters
        before = [(value := parameter.value, zlib.crc32(value.data)) for parameter in parameters]
        results = self.lockstep.run(work)
        for parameter, (value, checksum) in zip(parameters, before, strict=True):
            if zlib.crc32(value.data) != checksum:
                warn(
                    f"fit: the forward pass writes into the weight {parameter._name}, which virtual workers share, so "
                    "the result depends on num_workers; compute a new tensor from it, or keep such state in a buffer"
                )
        return results

    def sum_totals(self, totals: list[Totals]) -> Totals:
        if self._group.size == 1:
            return sum(totals, Totals())
        return replicas.summed_totals(self.gather(list(map(replicas.totals_message, totals))))

    def sum_gradients(self, totals: list[Totals]) -> Totals:
        parameters = [worker.parameters for worker in self.local]
        # A module may have replaced the memory of a weight, as `weight.data = renorm(weight.data)` does.
        for original, *copies in zip(*parameters, strict=True) if self._has_user_code else ():
            for copied in copies:
                copied._follow(original)
        return replicas.all_reduce_in_order(self._group, self.ranks, self.size, parameters, totals)

    def close(self) -> None:
        self.lockstep.close()

    def gather(self, messages: list[Message]) -> list[Message]:
        """The messages of all workers by rank, given those of the local ones."""
        return self._group.all_gather_many(messages)

    def sum_vectors(self, vectors: list[np.ndarray]) -> np.ndarray:
        """The sum of all workers' vectors, given those of the local ones."""
        return self._group.sum_tree(tree_nodes(self.ranks, self.size, [vector.copy() for vector in vectors]))


class _VirtualCollective:
    """The `Collective` of one virtual worker."""

    def __init__(self, workers: VirtualWorkers, index: int) -> None:
        self.rank, self.size, self._workers, self._index = workers.ranks[index], workers.size, workers, index

    def all_reduce(self, vector: np.ndarray) -> None:
        vector[...] = self._workers.lockstep.meet(self._index, self._workers.sum_vectors, vector)

    def all_gather(self, message: Message) -> list[Message]:
        # Copied, as if they had come from another process: a worker may change its arrays before the next one runs.
        sent = {name: np.array(array) for name, array in message.items()}
        messages = self._workers.lockstep.meet(self._index, self._workers.gather, sent)
        return [{name: array.copy() for name, array in sorted(other.items())} for other in messages]
