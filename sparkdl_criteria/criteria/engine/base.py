"""The criterion contract: the calls that every loss has, and `bind`, through which they all run."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar, cast

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.checks import COPY_TO_HOST, NotANumber, expected_for_nan
from sparkdl_criteria.core.configurable import config_repr
from sparkdl_criteria.core.devices import is_on_gpu
from sparkdl_criteria.core.sequences import Batch
from sparkdl_criteria.core.tables import Activity, ActivityLike, converted, leaves
from sparkdl_criteria.core.trainable import Trainable
from sparkdl_criteria.criteria.engine import by_shape
from sparkdl_criteria.criteria.engine.batch import PER_SAMPLE, WHOLE_BATCH, BatchInfo, weighted
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.numpy_loss import NumPyLoss
from sparkdl_criteria.criteria.engine.predictions import Predictions, of_elements
from sparkdl_criteria.criteria.engine.scores import BinaryKind, ScoreFormat, ScoreKind
from sparkdl_criteria.criteria.engine.totals import Totals
from sparkdl_criteria.criteria.engine.zero_padding import RealTarget
from sparkdl_criteria.layers.base import Layer


class Criterion(Trainable, abc.ABC):
    """A loss. To write your own in NumPy, subclass this with `forward` and `backward`, and set `size_average`.

    Inputs are never written to, results belong to the caller, and no answer depends on an earlier call.

    Attributes
    ----------
    size_average : bool
        True if `forward` is a mean over the samples, False if it is their sum. Batches cannot be joined without it.
    elementwise : bool, default False
        True if each input element is compared with one target element alone. A mask then drops single elements and
        passes the rest as vectors. Otherwise it drops the samples whose target is all padding.

    Examples
    --------
    >>> class Quartic(sdc.Criterion):
    ...     size_average = False
    ...     def forward(self, input, target):
    ...         return float(((input - target) ** 4).sum())
    ...     def backward(self, input, target):
    ...         return 4 * (input - target) ** 3
    >>> Quartic().forward_backward([1.0, 2.0], [0.0, 0.0])
    (17.0, array([ 4., 32.]))
    """

    size_average: bool | None = None
    elementwise: bool = False
    #: Holds only for the class that sets it, since a subclass may compute something else.
    _has_cuda_kernels: ClassVar[bool] = False
    #: False in a user's class that defines `forward` or `backward`. All other calls then go through those two.
    _built_in: ClassVar[bool] = False
    #: Whether the two classes have the labels 1 and -1.
    _signed_labels: ClassVar[bool] = False
    #: Why a time-distributed criterion cannot hold this one, and what to do instead, if it cannot.
    _not_over_time: ClassVar[str] = ""
    #: Whether the loss of a sample depends on the others of its batch, so that scoring must form batches too.
    _compares_samples: ClassVar[bool] = False

    # Any, so that a subclass may state narrower types.
    @abc.abstractmethod
    def forward(self, input: Any, target: Any) -> float:
        """The loss of a batch.

        Parameters
        ----------
        input, target : array-like, Sequences, or a list of them
            In the shapes that the class states.
        """

    @abc.abstractmethod
    def backward(self, input: Any, target: Any) -> Any:
        """The derivative of `forward`, with the shape and dtype of `input`. It needs no earlier `forward`.

        Parameters
        ----------
        input, target : array-like, Sequences, or a list of them
            As for `forward`.
        """

    def forward_backward(
        self, input: ActivityLike, target: "ActivityLike | None", out: "Activity | None" = None
    ) -> tuple[float, Any]:
        """The loss and its gradient, in one pass.

        Parameters
        ----------
        input, target : array-like, Sequences, or a list of them
            As for `forward`.
        out : array, Sequences, or a list of them, optional
            Where to write the gradient. It has the shape and dtype of `input`, and overlaps neither argument.
        """
        return bind(self, input, target, WHOLE_BATCH).loss_and_grad(self._name, target, out)

    def totals(
        self, input: ActivityLike, target: "ActivityLike | None", *, sample_weights: ArrayLike | None = None
    ) -> Totals:
        """The loss as sums and divisors, which add exactly across batches.

        Parameters
        ----------
        input, target : array-like, Sequences, or a list of them
            As for `forward`.
        sample_weights : array-like of shape [batch], optional
            A sample of weight 2 counts as that sample twice, and one of weight 0 is absent.
        """
        bound = bind(self, input, target, weighted(self._name, sample_weights))
        bound.run()
        return bound.totals

    def sample_losses(self, input: ActivityLike, target: "ActivityLike | None") -> np.ndarray:
        """For each sample, the loss that `forward` would give it alone, in float64.

        Parameters
        ----------
        input, target : array-like, Sequences, or a list of them
            As for `forward`.
        """
        bound = bind(self, input, target, PER_SAMPLE)
        bound.run()
        return bound.totals._group_losses(bound.group_offsets())

    # What containers, training and Spark ask of a criterion, in place of asking for its class.

    def _divisor(self, input: Activity, target: "Activity | None", count: int) -> float:
        """What a user's averaging `forward` divides by, given how many samples or elements it sees."""
        return count

    def _real_targets(self, target: Activity) -> list[RealTarget]:
        """The members of a checked target in which 0 is a value, which it is not among labels that count from 1."""
        arrays = leaves(target)[:1]
        return [RealTarget(array, self.elementwise) for array in arrays if self.elementwise or array.dtype.kind == "f"]

    def _masking_members(self, target: Activity) -> "list[tuple[Criterion, Activity]]":
        """Each criterion in this one that masks padding, with its part of the target."""
        return []

    def _masked_by_default(self, target: Activity) -> list[RealTarget]:
        """The targets in host memory that could lose true zeros to a padding value that the user never chose."""
        return []

    def _masks_elements(self) -> bool:
        """Whether a mask can drop any one number of the target, and not only whole time steps."""
        return self.elementwise

    def _nan_is_padding(self) -> bool:
        """Whether a NaN anywhere in the target is padding."""
        return False

    def _score_format(self) -> ScoreFormat | None:
        """How the input scores the classes, or None unless the highest score is the criterion's best guess."""
        return None

    def _binary_kind(self) -> BinaryKind | None:
        """What the input holds, if this is a binary cross entropy with labels of 0 and 1."""
        return None

    def _reads_binary_logits(self) -> bool:
        """Whether each element of the input is the logit of a yes."""
        return self._binary_kind() == "logits"

    def _predictions(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> Predictions:
        """The batch as metrics see it. The caller applies the weights of `info` to the result."""
        return by_shape.read(self._name, input, target, info, getattr(self, "index_base", 1), self._masks_elements())

    def _loss_warning(self, loss: float) -> str | None:
        """What a loss of this size shows to be wrong with the input, if anything."""
        return None

    def _needs_batches(self) -> bool:
        """Whether any member `_compares_samples`."""
        return any(member._compares_samples for member in self._members())

    def _only_decoder(self, owner: str) -> "Decoder":
        """The one member that turns a model's output into labels."""
        found = [member for member in self._members() if isinstance(member, Decoder)]
        if len(found) != 1:
            raise ValueError(
                f"{owner}: this {self._name} has {len(found)} of LinearCrossEntropyCriterion or other criteria that "
                "decode, expected exactly one; pass that one, or no criterion for the model's own output"
            )
        return found[0]

    def _require_additive(self, owner: str) -> None:
        """Raise unless the totals of several batches can be added."""
        for member in self._members():
            if member.size_average is None and not member._built_in:
                raise ValueError(
                    f"{owner}: {member._name} does not say whether it averages; "
                    "set its size_average to True (a mean over samples) or False (a sum)"
                )

    def _require_cuda_kernels(self, occasion: str, remedy: str) -> None:
        for member in self._members():
            if not vars(type(member)).get("_has_cuda_kernels"):
                raise TypeError(f"{occasion}, but {member._name} runs only on the CPU; {remedy}")


class BuiltInCriterion(Criterion):
    """A criterion of this package. It defines `_bind`, and every call follows from that."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._built_in = cls.forward is BuiltInCriterion.forward and cls.backward is BuiltInCriterion.backward

    __repr__ = config_repr

    def forward(self, input: ActivityLike, target: "ActivityLike | None") -> float:
        bound = bind(self, input, target, WHOLE_BATCH, ignore_overrides=True)
        bound.run()
        return bound.totals.loss

    def backward(self, input: ActivityLike, target: "ActivityLike | None") -> Any:
        return bind(self, input, target, WHOLE_BATCH, ignore_overrides=True).loss_and_grad(self._name, target, None)[1]

    @abc.abstractmethod
    def _bind(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> BoundLoss:
        """Check the batch and count its divisors. Only `bind` calls this."""

    def _predictions(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> Predictions:
        x, y = (
            converted(self._name, "input", input, checks.floats),
            converted(self._name, "target", target, checks.targets),
        )
        if len(leaves(y)) != 1 or len(leaves(predicted := self._predicted(x))) != 1:
            raise ValueError(
                f"{self._name}: a metric needs one predicted array and one target, which this criterion does not "
                "compare; store the scores in a column, and evaluate that with criterion=None"
            )
        return of_elements(
            self._name, leaves(predicted)[0], leaves(y)[0], info, self._score_kind(), self._masks_elements()
        )

    def _predicted(self, input: Activity) -> Activity:
        """What the checked input predicts for the target, such as the mean of a distribution."""
        return input

    def _score_kind(self) -> ScoreKind:
        """What the result of `_predicted` holds."""
        return "logits" if self._reads_binary_logits() else "values"


class Decoder(Criterion):
    """A criterion that also turns its input into labels, usually with weights of its own. `predict` uses it."""

    @abc.abstractmethod
    def decode(self, input: Batch) -> Batch:
        """The likeliest labels, in the shape of the input without its last axis."""

    def _ranked_classes(self) -> int:
        """The largest `k` that `_top_k` takes, or 0 if the criterion can only `decode`."""
        return 0

    def _top_k(self, input: Batch, k: int) -> tuple[Batch, Batch]:
        """The `k` likeliest labels along a new last axis, and their log-probabilities."""
        raise NotImplementedError

    def _output_layer(self) -> Layer | None:
        """A layer that shares the criterion's weights and gives a score for each class, if there is such a layer."""
        return None


def bind(
    criterion: Criterion,
    input: ActivityLike,
    target: "ActivityLike | None",
    info: BatchInfo,
    ignore_overrides: bool = False,
) -> BoundLoss:
    """Bind a criterion to a batch: check the batch and count its divisors. `run` on the result computes the rest.

    `ignore_overrides` serves `super().forward(...)` in a user's subclass of a built-in criterion.
    """
    built_in = cast(BuiltInCriterion, criterion)
    if info.gpu is not None or (type(input) is not np.ndarray and is_on_gpu(input)):
        criterion._require_cuda_kernels(f"{criterion._name}: input is on a GPU", COPY_TO_HOST)
        return _device_loss(criterion._name)(criterion._name, built_in._bind, input, target, info)
    if not (criterion._built_in or ignore_overrides):
        return NumPyLoss(criterion, input, target, info)
    try:
        return built_in._bind(input, target, info)
    except NotANumber as error:
        expected = expected_for_nan(lambda: built_in._bind(input, np.array(target, float), info))
        raise NotANumber(*error.args[:3], expected) from None


@functools.cache
def _device_loss(owner: str) -> Callable[..., BoundLoss]:
    from sparkdl_criteria.backend.cuda import require_cuda

    require_cuda(owner)
    from sparkdl_criteria.criteria.engine.cuda.device_loss import DeviceLoss  # Importing it loads CUDA.

    return DeviceLoss


def checked_criterion(owner: str, criterion: object) -> Criterion:
    """An argument that must be a criterion."""
    if not isinstance(criterion, Criterion):
        raise TypeError(f"{owner}: criterion is {criterion!r}, expected an instance of a subclass of Criterion")
    return criterion
