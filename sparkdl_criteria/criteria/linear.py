"""The criterion that holds a model's last layer."""

import dataclasses
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.backend.jit import kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import SCORING
from sparkdl_criteria.core.parameter import Parameter, checked_weights
from sparkdl_criteria.core.sequences import Batch, Sequences, describe_shape, like, values_of
from sparkdl_criteria.core.tables import Activity, ActivityLike
from sparkdl_criteria.core.trainable import Trainable
from sparkdl_criteria.criteria.engine import linear_few_classes as few_classes
from sparkdl_criteria.criteria.engine.base import Decoder
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss, GradScales
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED, Labels, read_classes
from sparkdl_criteria.criteria.engine.labels import LabelReader
from sparkdl_criteria.criteria.engine.linear_softmax import ChunkSoftmax, Projection
from sparkdl_criteria.criteria.engine.loops import ReductionLoop
from sparkdl_criteria.criteria.engine.predictions import Predictions
from sparkdl_criteria.criteria.engine.softmax import Smoothing
from sparkdl_criteria.criteria.engine.totals import SUM, Reduction, Totals
from sparkdl_criteria.layers.linear import Linear


@kernel
def _read_classes(labels: Labels, classes: np.ndarray) -> None:
    read_classes(labels, 0, classes)


class _LinearLoss(BoundLoss):
    """Tokens that do not count are left out before any matrix product."""

    def __init__(
        self, criterion: "LinearCrossEntropyCriterion", x: np.ndarray, labels: Labels, loop: ReductionLoop
    ) -> None:
        self.input, self.totals = x, Totals._of([Reduction(criterion.size_average)], [loop.sums])
        self._criterion, self._labels, self._loop = criterion, labels, loop

    def run(
        self, grad_scales: GradScales | None = None, grad_input: "Activity | None" = None, accumulate: bool = False
    ) -> None:
        criterion, info, classes = self._criterion, self._loop.info, np.empty(self._loop.samples, np.int32)
        _read_classes(self._labels, classes)
        weights = info.weights if len(info.weights) else np.ones(len(classes))
        kept = np.flatnonzero(is_kept := (classes != SKIPPED) & (weights != 0))
        segments = info.segment_ids(len(classes))
        if len(kept) < len(classes):
            classes, weights, segments = classes[kept], weights[kept], segments[kept]
        x, projection = self.input.reshape(-1, criterion.input_size), criterion._projection(self.input.dtype)
        scales, grads, parameters = weights, [], criterion._local_parameters()
        if grad_scales is not None:
            scales, grad = grad_scales[0].take(segments) * weights, cast(np.ndarray, grad_input).reshape(x.shape)
            grads = [grad.ravel(), *_grad_buffers(parameters, x.dtype, criterion.n_classes)]
            if not accumulate and len(kept) < len(x):
                grad[~is_kept] = 0
        with np.errstate(all="ignore"):
            if criterion.n_classes <= few_classes.MAX_CLASSES and projection.weight.size <= few_classes.MAX_WEIGHTS:
                tokens = few_classes.Tokens(kept, classes, scales.astype(x.dtype))
                losses = few_classes.losses_and_grads(
                    projection, x, tokens, self._labels.weights, criterion._smoothing(), grads, accumulate
                )
            else:
                losses = self._in_tiles(projection, x, kept, classes.astype(np.int64), scales, grads, accumulate)
            self._loop.sums[SUM] += np.bincount(segments, weights * losses, info.n_segments)
            for parameter, summed in zip(parameters, grads[1:], strict=False):
                if parameter.value.dtype != summed.dtype and not parameter.frozen:
                    parameter._grad_values[...] += summed.reshape(parameter.shape)

    def _in_tiles(
        self, projection: Projection, x: np.ndarray, rows: np.ndarray, classes: np.ndarray, scales: np.ndarray,
        grads: list[np.ndarray], accumulate: bool,
    ) -> np.ndarray:  # fmt: skip
        """As `losses_and_grads`, for any number of classes."""
        class_weights = self._labels.weights[classes] if len(self._labels.weights) else np.ones(len(rows))
        label_weights, losses, buffer = (1 - self._criterion.label_smoothing) * class_weights, np.empty(len(rows)), None
        for chunk in projection.chunks(len(rows)):
            softmax = ChunkSoftmax(projection, x[rows[chunk]])
            buffer = softmax.new_buffer() if buffer is None and grads else buffer
            nll, smoothing_losses = softmax.forward(classes[chunk], buffer)
            nll[(label_weights[chunk] == 0) & np.isinf(nll)] = 0
            losses[chunk] = label_weights[chunk] * nll + smoothing_losses
            if grads:
                part = softmax.backward(classes[chunk], label_weights[chunk], scales[chunk], *grads[1:])
                grad = grads[0].reshape(x.shape)
                grad[rows[chunk]] = grad[rows[chunk]] + part if accumulate else part
        return losses


def _grad_buffers(parameters: list[Parameter], dtype: np.dtype, n_classes: int) -> list[np.ndarray]:
    """The flat gradients of weight and bias, or zeros in place of one that is frozen, absent or of another dtype."""
    buffers = [
        parameter._grad_values.ravel()
        if parameter.value.dtype == dtype and not parameter.frozen
        else np.zeros(parameter.value.size, dtype)
        for parameter in parameters
    ]
    return buffers if len(buffers) == 2 else [*buffers, np.zeros(n_classes, dtype)]


class LinearCrossEntropyCriterion(LabelReader, Decoder):
    """`Linear(input_size, n_classes)` and `CrossEntropyCriterion` in one, without the logits of the whole batch.

        -weights[y] * log(softmax(weight @ x + bias)[y]), divided by the summed weights of the labels

    Input is [batch, input_size] and target [batch], or [input_size] and one number. A label of -1 is skipped, and if
    nothing is left the loss is 0. The weight and bias that are trained belong to `linear`. As in a layer, each
    `backward` or `forward_backward` adds to their gradients until `zero_grad_parameters`. Not in BigDL.

    Parameters
    ----------
    input_size, n_classes : int
        The numbers of features and of classes.
    weights : array-like of shape [n_classes], optional
        A weight of at least 0 for each class. By default all are 1.
    size_average : bool, default True
        Whether to divide the sum by the summed weights of the labels.
    with_bias : bool, default True
        Whether the linear layer has a bias.
    index_base : {0, 1}, default 1
        The label of the first class.
    label_smoothing : float in [0, 1], default 0
        The fraction of each label's loss that is spread evenly over all classes, each with its class weight, as in
        PyTorch. It does not change the divisor.
    init_weight, init_bias : array-like, optional
        The initial weight, [n_classes, input_size], and bias, [n_classes]. By default they are drawn as in `Linear`.

    Examples
    --------
    >>> criterion = sdc.LinearCrossEntropyCriterion(2, 2, with_bias=False, init_weight=np.eye(2))
    >>> round(criterion.forward([[1.0, 1.0]], [2]), 4)  # log 2
    0.6931
    >>> criterion.decode(np.array([[5.0, 1.0], [0.0, 3.0]]))
    array([1, 2])
    """

    def __init__(
        self,
        input_size: int,
        n_classes: int,
        weights: ArrayLike | None = None,
        size_average: bool = True,
        *,
        with_bias: bool = True,
        index_base: int = 1,
        label_smoothing: float = 0.0,
        init_weight: ArrayLike | None = None,
        init_bias: ArrayLike | None = None,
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
            parameter._owner = owner

    @property
    def linear(self) -> Linear:
        """A layer that shares the weight and the bias. It gives the logits, and can be saved with a model."""
        return self._linear

    def predict(self, input: Batch, k: int = 1) -> tuple[Batch, Batch]:
        """The `k` likeliest labels for each vector, and their log-probabilities.

        Parameters
        ----------
        input : array-like of shape [..., input_size], or Sequences
        k : int, default 1
            How many labels to give, at most `n_classes`.

        Returns
        -------
        labels, log_probabilities : arrays of shape [..., k], or Sequences
            The likeliest first, and the lower label first among equals.
        """
        owner, k = self._name, checks.whole_number(self._name, "k", k, 1, self.n_classes)
        values = checks.floats(owner, "input", values_of(input))
        batch: Batch = like(input, values)
        if values.shape[isinstance(batch, Sequences) :][-1:] != (self.input_size,):
            raise checks.BadShape(owner, describe_shape(batch), f"a last axis of {self.input_size} features")
        x, projection = values.reshape(-1, self.input_size), self._projection(values.dtype)
        labels, scores = np.empty((len(x), k), np.int64), np.empty((len(x), k), x.dtype)
        with np.errstate(all="ignore"):
            for chunk in projection.chunks(len(x)):
                labels[chunk], scores[chunk] = ChunkSoftmax(projection, x[chunk]).top_k(k)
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

    def _predictions(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> Predictions:
        return dataclasses.replace(super()._predictions(input, target, info), _output_layer=self._logits)

    def _logits(self, x: np.ndarray) -> np.ndarray:
        return values_of(self._linear._call(x, SCORING)[0])

    def _sizes(self, x: np.ndarray, y: np.ndarray, batched: bool) -> tuple[int, int, int]:
        samples, features, plane = super()._sizes(x, y, batched)
        if samples and features != self.input_size:
            raise self._bad_shapes(x, y, False)
        return samples, self.n_classes, plane

    @property
    def _class_axis(self) -> str:  # type: ignore[override]
        return str(self.input_size)

    def _smoothing(self) -> Smoothing | None:
        weights = self._class_weights(self.n_classes)
        return Smoothing.of(self.label_smoothing, self.n_classes, weights) if self.label_smoothing else None

    def _projection(self, dtype: np.dtype) -> Projection:
        bias, smoothing = self._linear.bias, found.per_class if (found := self._smoothing()) else np.empty(0)
        arrays = self._linear.weight, np.zeros(self.n_classes) if bias is None else bias, smoothing
        with np.errstate(over="ignore"):
            return Projection(*(np.ascontiguousarray(array, dtype).ravel() for array in arrays))
