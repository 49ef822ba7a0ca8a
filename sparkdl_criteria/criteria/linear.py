"""The criterion that holds a model's last layer."""

from typing import Any

import numpy as np

from sparkdl_criteria.backend.jit import kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.parameter import Parameter, checked_weights
from sparkdl_criteria.core.sequences import Batch, Sequences, describe_shape, like, values_of
from sparkdl_criteria.core.tables import ActivityLike
from sparkdl_criteria.core.trainable import Trainable
from sparkdl_criteria.criteria.engine.base import Decoder
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss, GradScales
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED, Labels, read_classes
from sparkdl_criteria.criteria.engine.labels import LabelReader
from sparkdl_criteria.criteria.engine.linear_softmax import Block, Head
from sparkdl_criteria.criteria.engine.loops import ReductionLoop
from sparkdl_criteria.criteria.engine.totals import SUM, Reduction, Totals
from sparkdl_criteria.layers.linear import Linear


@kernel
def _read_classes(given: Labels, classes: np.ndarray) -> None:
    read_classes(given, 0, classes)


class _LinearLoss(BoundLoss):
    """Tokens that do not count are left out before any matrix product."""

    def __init__(
        self, owner: "LinearCrossEntropyCriterion", x: np.ndarray, labels: Labels, loop: ReductionLoop
    ) -> None:
        self.input, self.totals = x, Totals._of([Reduction(owner.size_average)], [loop.sums])
        self._owner, self._labels, self._loop = owner, labels, loop

    def run(self, grad_scales: GradScales | None = None, grad_input: Any = None, accumulate: bool = False) -> None:
        owner, info, classes = self._owner, self._loop.info, np.empty(self._loop.samples, np.int64)
        _read_classes(self._labels, classes)
        weights = info.weights if len(info.weights) else np.ones(len(classes))
        kept = np.flatnonzero((classes != SKIPPED) & (weights != 0))
        labels, weights, segments = classes[kept], weights[kept], info.segment_ids(len(classes))[kept]
        class_weights = np.ones(len(kept)) if owner.weights is None else self._labels.weights[labels]
        label_weights = (1 - owner.label_smoothing) * class_weights
        x, head = self.input.reshape(-1, owner.input_size), owner._head(self.input.dtype)
        losses, buffer, parameters = np.empty(len(kept)), None, owner._local_parameters()
        if grad_scales is not None:
            scales, grad = grad_scales[0][segments] * weights, grad_input.reshape(x.shape)
            weight_grads = _gradients_in(x.dtype, parameters, len(head.bias))
            if not accumulate:
                grad[...] = 0
        with np.errstate(all="ignore"):
            for part in head.blocks(len(kept)):
                block = Block(head, x[kept[part]])
                buffer = block.new_room() if buffer is None and grad_scales is not None else buffer
                nll, smoothing_losses = block.score(labels[part], buffer)
                nll[(label_weights[part] == 0) & np.isinf(nll)] = 0
                losses[part] = label_weights[part] * nll + smoothing_losses
                if grad_scales is not None:
                    grad[kept[part]] += block.differentiate(
                        labels[part], label_weights[part], scales[part], *weight_grads
                    )
            self._loop.sums[SUM] += np.bincount(segments, weights * losses, info.n_segments)
            for parameter, summed in zip(parameters, weight_grads, strict=False) if grad_scales is not None else ():
                if parameter.value.dtype != summed.dtype:
                    parameter.grad_values[...] += summed.reshape(parameter.shape)


def _gradients_in(dtype: np.dtype, parameters: list[Parameter], classes: int) -> list[np.ndarray]:
    """The flat gradients of weight and bias, or zeros in place of one that has another type or does not exist."""
    sums = [
        own.grad_values.ravel() if own.value.dtype == dtype else np.zeros(own.value.size, dtype) for own in parameters
    ]
    return sums if len(sums) == 2 else [*sums, np.zeros(classes, dtype)]


class LinearCrossEntropyCriterion(LabelReader, Decoder):
    """`Linear(input_size, n_classes)` and `CrossEntropyCriterion` in one, without the logits of the whole batch.

    Input is [batch, input_size] and target [batch], or [input_size] and one number. `weights` are those of the classes.
    The weight and bias that are trained belong to `linear`. As in a layer, each `backward` or `forward_backward` adds
    to their gradients until `zero_grad_parameters`. Not in BigDL.
    """

    def __init__(
        self,
        input_size: int,
        n_classes: int,
        weights: Any = None,
        size_average: bool = True,
        *,
        with_bias: bool = True,
        index_base: int = 1,
        label_smoothing: float = 0.0,
        init_weight: Any = None,
        init_bias: Any = None,
    ) -> None:
        owner = self._name
        super().__init__(weights, size_average, index_base)
        self.input_size = checks.whole_number(owner, "input_size", input_size)
        self.n_classes = checks.whole_number(owner, "n_classes", n_classes, 1, 2**31 - 1)
        self.with_bias = checks.flag(owner, "with_bias", with_bias)
        self.label_smoothing = checks.real_number(owner, "label_smoothing", label_smoothing, "[0, 1]")
        self._class_weights(self.n_classes)
        if init_bias is not None and not self.with_bias:
            raise ValueError(f"{owner}: an initial bias is given but with_bias is false; drop one of them")
        # Checked here first, so that errors name this class.
        if init_weight is not None:
            init_weight = checked_weights(owner, "weight", init_weight, (self.n_classes, self.input_size))
        if init_bias is not None:
            init_bias = checked_weights(owner, "bias", init_bias, (self.n_classes,))
        self._linear = Linear(self.input_size, self.n_classes, with_bias, None, None, init_weight, init_bias)
        for parameter in self._linear._parameters():
            parameter.owner = owner

    @property
    def linear(self) -> Linear:
        """A layer that shares the weight and the bias. It gives the logits, and can be saved with a model."""
        return self._linear

    def predict(self, input: Any, k: int = 1) -> tuple[Any, Any]:
        """The `k` likeliest labels for each vector of [..., input_size] or `Sequences`, and their log-probabilities.

        Both have a last axis of `k`, the likeliest first, and the lower label first among equals.
        """
        owner, k = self._name, checks.whole_number(self._name, "k", k, 1, self.n_classes)
        values = checks.floats(owner, "input", values_of(input))
        batch: Batch = like(input, values)
        if values.shape[isinstance(batch, Sequences) :][-1:] != (self.input_size,):
            raise checks.BadShape(owner, describe_shape(batch), f"a last axis of {self.input_size} features")
        x, head = values.reshape(-1, self.input_size), self._head(values.dtype)
        labels, scores = np.empty((len(x), k), np.int64), np.empty((len(x), k), x.dtype)
        with np.errstate(all="ignore"):
            for part in head.blocks(len(x)):
                labels[part], scores[part] = Block(head, x[part]).rank(k)
        labels += self.index_base
        return like(batch, labels.reshape(*values.shape[:-1], k)), like(batch, scores.reshape(*values.shape[:-1], k))

    def decode(self, input: Batch) -> Batch:
        """The likeliest label for each vector, the lower one among equals.

        Parameters
        ----------
        input : array of shape [..., input_size], or Sequences

        Returns
        -------
        int64 array of shape [...], or Sequences
        """
        labels = self.predict(input)[0]
        return like(labels, values_of(labels)[..., 0])

    def _ranked_classes(self) -> int:
        return self.n_classes

    def _top_k(self, input: Batch, k: int) -> tuple[Batch, Batch]:
        return self.predict(input, k)

    def _output_layer(self) -> Linear:
        return self._linear

    def _local_parameters(self) -> list[Parameter]:
        return self._linear._local_parameters()

    def _parameter_holders(self) -> dict[str, Trainable]:
        return {"linear": self._linear}

    def _bind(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> BoundLoss:
        return _LinearLoss(self, *self._read(input, target, info))

    def _sizes(self, x: np.ndarray, y: np.ndarray, batched: bool) -> tuple[int, int, int]:
        samples, features, plane = super()._sizes(x, y, batched)
        if samples and features != self.input_size:
            raise self._bad_shapes(x, y, False)
        return samples, self.n_classes, plane

    @property
    def _class_axis(self) -> str:  # type: ignore[override]
        return str(self.input_size)

    def _head(self, dtype: np.dtype) -> Head:
        weights, bias = self._class_weights(self.n_classes), self._linear.bias
        shares = np.empty(0)
        if self.label_smoothing:
            shares = (weights if len(weights) else np.ones(self.n_classes)) * (self.label_smoothing / self.n_classes)
        arrays = self._linear.weight, np.zeros(self.n_classes) if bias is None else bias, shares
        with np.errstate(over="ignore"):
            return Head(*(np.ascontiguousarray(array, dtype) for array in arrays))
