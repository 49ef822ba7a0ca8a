"""The calls that every criterion has."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from sparkdl_criteria.core.checks import COPY_TO_HOST, NotANumber, expected_for_nan
from sparkdl_criteria.core.devices import is_on_gpu
from sparkdl_criteria.core.sequences import Batch, Sequences, describe_shape, same_layout, values_of
from sparkdl_criteria.core.tables import copy_or_add, is_table, leaves, shapes_of
from sparkdl_criteria.core.trainable import Trainable
from sparkdl_criteria.criteria.engine import plain
from sparkdl_criteria.criteria.engine.batch import EACH, WHOLE, BatchInfo, cuda_binding, weighted
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.numpy_loss import CustomWork
from sparkdl_criteria.criteria.engine.totals import Totals
from sparkdl_criteria.criteria.engine.zero_padding import RealTarget
from sparkdl_criteria.layers.base import Layer


class Criterion(Trainable, abc.ABC):
    """A loss. To write your own, subclass this with NumPy `forward` and `backward`, and set `size_average`.

    Inputs are never written to, results belong to the caller, and no answer depends on an earlier call.
    """

    #: True if `forward` is a mean over the samples, False if it is their sum. Needed to join batches exactly.
    size_average: bool | None = None
    #: True if each input element is compared with one target element alone. A mask then drops single elements and
    #: passes the rest as vectors; otherwise it drops the samples whose target is all padding.
    elementwise: bool = False
    #: Holds only for the class that sets it, since a subclass may compute something else.
    _has_cuda_kernels: ClassVar[bool] = False
    #: False in a user's class that defines `forward` or `backward`, which is then what every route must call.
    _built_in: ClassVar[bool] = False

    @abc.abstractmethod
    def forward(self, input: Any, target: Any) -> float:
        """The loss."""

    @abc.abstractmethod
    def backward(self, input: Any, target: Any) -> Any:
        """The derivative of `forward`, with the shape and dtype of `input`. It needs no earlier `forward`."""

    def forward_backward(self, input: Any, target: Any, out: Any = None) -> tuple[float, Any]:
        """The loss and its gradient together. The gradient is written to `out` if that is given."""
        if out is None and self._built_in and (result := self._if_plain(input, target, True)):
            return result
        return _loss_and_gradient(self._name, self._bound(input, target, WHOLE, self._work), target, out)

    def totals(self, input: Any, target: Any, *, sample_weights: Any = None) -> Totals:
        """The loss as sums that add across batches. A sample of weight 2 counts as that sample twice."""
        work = self._bound(input, target, weighted(self._name, sample_weights), self._work)
        work.run()
        return work.totals

    def sample_losses(self, input: Any, target: Any) -> np.ndarray:
        """For each sample, the loss that `forward` would give it alone, in float64."""
        work = self._bound(input, target, EACH, self._work)
        work.run()
        return work.totals._group_losses(work.group_offsets())

    def _if_plain(self, input: Any, target: Any, differentiates: bool) -> plain.Result:
        """The result by the way of `plain`, if that is open."""
        return None

    def _work(self, input: Any, target: Any, frame: BatchInfo) -> BoundLoss:
        return CustomWork(self, input, target, frame)

    def _bound(self, input: Any, target: Any, frame: BatchInfo, on_host: Callable[..., BoundLoss]) -> BoundLoss:
        """The work on the device that holds the input."""
        if type(input) is np.ndarray or not is_on_gpu(input):
            return on_host(input, target, frame)
        self._require_cuda_kernels(f"{self._name}: input is on a GPU", COPY_TO_HOST)
        return self._work_on_gpu(input, target, frame)

    def _work_on_gpu(self, input: Any, target: Any, frame: BatchInfo, gpu: int | None = None) -> BoundLoss:
        return cuda_binding(self._name).Call(self, input, target, frame, gpu)

    def _require_cuda_kernels(self, occasion: str, remedy: str) -> None:
        for member in self._members():
            if not vars(type(member)).get("_has_cuda_kernels"):
                raise TypeError(f"{occasion}, but {member._name} runs only on the CPU; {remedy}")

    def _divisor(self, input: Any, target: Any, samples: int) -> float:
        """What a user's averaging `forward` has divided by, given how many samples or elements it saw."""
        return samples

    def _real_targets(self, target: Any) -> list[RealTarget]:
        """The members of a checked target in which 0 is a value, as it is not among labels that count from 1."""
        arrays = leaves(target)[:1]
        return [RealTarget(array, self.elementwise) for array in arrays if self.elementwise or array.dtype.kind == "f"]

    def _masks_elements(self) -> bool:
        """Whether a mask can drop any one number of the target, and not only whole steps."""
        return self.elementwise

    def _loss_warning(self, loss: float) -> str | None:
        """What a loss of this size says is wrong with the input, if anything."""
        return None

    def _nan_is_padding(self) -> bool:
        """Whether a NaN anywhere in the target is padding."""
        return False

    def _decoder(self, owner: str) -> "Decoder":
        """The one member that turns a model's output into labels."""
        found = [member for member in self._members() if isinstance(member, Decoder)]
        if len(found) != 1:
            raise ValueError(
                f"{owner}: this {self._name} has {len(found)} of LinearCrossEntropyCriterion or other criteria that "
                "decode, expected exactly one; pass that one, or no criterion for the model's own output"
            )
        return found[0]

    def _require_additive(self, owner: str) -> None:
        for member in self._members():
            if member.size_average is None and not member._built_in:
                raise ValueError(
                    f"{owner}: {member._name} does not say whether it averages; "
                    "set its size_average to True (a mean over samples) or False (a sum)"
                )


class BuiltInCriterion(Criterion):
    """A criterion of this package: it binds itself to a batch, and every call follows from that."""

    def __init_subclass__(cls) -> None:
        cls._built_in = cls.forward is BuiltInCriterion.forward and cls.backward is BuiltInCriterion.backward

    def forward(self, input: Any, target: Any) -> float:
        """The loss."""
        if result := self._if_plain(input, target, False):
            return result[0]
        work = self._bound(input, target, WHOLE, self._own_work)
        work.run()
        return work.totals.loss

    def backward(self, input: Any, target: Any) -> Any:
        """The derivative of `forward`, with the shape and dtype of `input`. It needs no earlier `forward`."""
        if result := self._if_plain(input, target, True):
            return result[1]
        return _loss_and_gradient(self._name, self._bound(input, target, WHOLE, self._own_work), target, None)[1]

    def _work(self, input: Any, target: Any, frame: BatchInfo) -> BoundLoss:
        return self._own_work(input, target, frame) if self._built_in else super()._work(input, target, frame)

    def _own_work(self, input: Any, target: Any, frame: BatchInfo) -> BoundLoss:
        try:
            return self._bind(input, target, frame)
        except NotANumber as error:
            expected = expected_for_nan(lambda: self._bind(input, np.array(target, float), frame))
            raise NotANumber(*error.args[:3], expected) from None

    @abc.abstractmethod
    def _bind(self, input: Any, target: Any, frame: BatchInfo) -> BoundLoss:
        """Check the batch and count its divisors."""


class Decoder(Criterion):
    """A criterion that also turns its input into labels, usually with weights of its own. `predict` uses it."""

    @abc.abstractmethod
    def decode(self, input: Batch) -> Batch:
        """The likeliest labels."""

    def _ranked_classes(self) -> int:
        """The largest `k` that `_top_k` takes, or 0 if the criterion can only `decode`."""
        return 0

    def _top_k(self, input: Batch, k: int) -> tuple[Batch, Batch]:
        """The `k` likeliest labels along a new last axis, and their log-probabilities."""
        raise NotImplementedError

    def _output_layer(self) -> Layer | None:
        """A layer that shares the criterion's weights and gives a score for each class, if there is such a layer."""
        return None


def bind(criterion: Criterion, input: Any, target: Any, info: BatchInfo) -> BoundLoss:
    """Check a batch and count its divisors."""
    if info.gpu is not None:
        return criterion._work_on_gpu(input, target, info, info.gpu)
    return criterion._work(input, target, info)


def checked_criterion(owner: str, criterion: Any) -> Criterion:
    """An argument that must be a criterion."""
    if not isinstance(criterion, Criterion):
        raise TypeError(f"{owner}: criterion is {criterion!r}, expected an instance of a subclass of Criterion")
    return criterion


def _loss_and_gradient(owner: str, work: Any, target: Any, out: Any) -> tuple[float, Any]:
    if out is not None and work.on_gpu:
        work.check_out(out)
    direct = out is not None and (work.on_gpu or _check_out(owner, out, work.input, target))
    gradient = out if direct else work.new_grad_input()
    work.run(work.totals._grad_scales(), gradient)
    if out is not None and not direct:
        copy_or_add(out, gradient, False)
    return work.totals.loss, gradient if out is None else out


def _check_out(owner: str, out: Any, input: Any, target: Any) -> bool:
    """Refuse an `out` that cannot take the gradient, and say whether kernels can write straight into it."""
    outs, inputs = leaves(out), leaves(input)
    if len(outs) != len(inputs) or not all(isinstance(array, np.ndarray | Sequences) for array in outs):
        raise TypeError(f"{owner}: out is {out!r:.60}, expected one NumPy array for each input")
    read = [*inputs, *(leaves(target) if is_table(target) else [target])]
    for k, (destination, source) in enumerate(zip(outs, inputs, strict=True)):
        array, dtype = values_of(destination), values_of(source).dtype
        if not same_layout(destination, source) or array.dtype != dtype:
            raise ValueError(
                f"{owner}: out is {array.dtype} of shape {describe_shape(destination)}, "
                f"expected {dtype} of shape {describe_shape(source)} like the input"
            )
        if not array.flags.writeable:
            raise ValueError(f"{owner}: out is read-only; pass a writable array")
        if any(
            np.may_share_memory(array, values_of(other))
            for other in read + outs[:k]
            if isinstance(other, np.ndarray | Sequences)
        ):
            raise ValueError(f"{owner}: out overlaps the input, the target or itself; pass a separate array")
    same_form = isinstance(out, list | tuple) == isinstance(input, list) and shapes_of(out) == shapes_of(input)
    return same_form and all(values_of(array).flags.carray for array in outs)
