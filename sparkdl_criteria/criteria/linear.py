"""The criterion that holds a model's last layer."""

from typing import Any

import numpy as np

from sparkdl_criteria.backend.jit import kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.parameter import Parameter
from sparkdl_criteria.core.sequences import Batch, Sequences, describe_shape, like, values_of
from sparkdl_criteria.core.trainable import Trainable
from sparkdl_criteria.criteria.engine.base import Decoder
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.labels import SKIPPED, LabelReader, Labels, read_classes
from sparkdl_criteria.criteria.engine.linear_softmax import Block, Head
from sparkdl_criteria.criteria.engine.loops import CountedWork
from sparkdl_criteria.criteria.engine.totals import SUM, Reduction
from sparkdl_criteria.layers.linear import Linear


@kernel
def _read_classes(given: Labels, classes: np.ndarray) -> None:
    read_classes(given, 0, classes)


class _LinearWork(CountedWork):
    """Tokens that do not count are left out before any product."""

    def __init__(self, owner: "LinearCrossEntropyCriterion", x: np.ndarray, frame: BatchInfo, labels: Labels) -> None:
        super().__init__(Reduction(owner.size_average), x, frame, len(labels[0]), 1)
        self._owner, self._labels = owner, labels

    def run(self, coefficients: list[np.ndarray] | None = None, gradient: Any = None, add: bool = False) -> None:
        owner, frame, classes = self._owner, self._frame, np.empty(self._samples, np.int64)
        _read_classes(self._labels, classes)
        weights = frame.weights if len(frame.weights) else np.ones(len(classes))
        kept = np.flatnonzero((classes != SKIPPED) & (weights != 0))
        labels, weights, columns = classes[kept], weights[kept], frame.each_column(len(classes))[kept]
        pulls = (1 - owner.label_smoothing) * (np.ones(len(kept)) if owner.weights is None else self._labels[3][labels])
        x, head = self.input.reshape(-1, owner.input_size), owner._head(self.input.dtype)
        losses, room = np.empty(len(kept)), None
        if coefficients is not None:
            scales, slopes = coefficients[0][columns] * weights, gradient.reshape(x.shape)
            sums = _gradients_in(x.dtype, owner._parameters(), len(head.bias))
            if not add:
                slopes[...] = 0
        with np.errstate(all="ignore"):
            for part in head.blocks(len(kept)):
                block = Block(head, x[kept[part]])
                room = block.new_room() if room is None and coefficients is not None else room
                surprises, spreads = block.score(labels[part], room)
                surprises[(pulls[part] == 0) & np.isinf(surprises)] = 0
                losses[part] = pulls[part] * surprises + spreads
                if coefficients is not None:
                    slopes[kept[part]] += block.differentiate(labels[part], pulls[part], scales[part], *sums)
            self._table[SUM] += np.bincount(columns, weights * losses, frame.n_columns)
            for parameter, own in zip(owner._parameters(), sums, strict=False) if coefficients is not None else ():
                if parameter.value.dtype != own.dtype:
                    parameter.grad_values[...] += own.reshape(parameter.shape)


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
        try:
            self._linear = Linear(self.input_size, self.n_classes, with_bias, None, None, init_weight, init_bias)
        except (ValueError, TypeError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(owner + str(error).removeprefix("Linear")) from None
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

    def _work(self, input: Any, target: Any, frame: BatchInfo) -> BoundLoss:
        if not self._built_in:
            raise TypeError(
                f"{self._name}: a subclass that redefines forward or backward cannot scale its weights' gradient for "
                "other batches or steps; add your own term beside a LinearCrossEntropyCriterion in a MultiCriterion"
            )
        return super()._work(input, target, frame)

    def _layout(self, x: np.ndarray, y: np.ndarray, frame: BatchInfo) -> tuple[int, int, int]:
        samples, features, plane = super()._layout(x, y, frame)
        if samples and features != self.input_size:
            raise self._bad_shapes(x, y, False)
        return samples, self.n_classes, plane

    @property
    def _class_axis(self) -> str:  # type: ignore[override]
        return str(self.input_size)

    def _labelled(self, x: np.ndarray, frame: BatchInfo, samples: int, plane: int, labels: Labels) -> CountedWork:
        return _LinearWork(self, x, frame, labels)

    def _head(self, dtype: np.dtype) -> Head:
        weights, bias = self._class_weights(self.n_classes), self._linear.bias
        shares = np.empty(0)
        if self.label_smoothing:
            shares = (weights if len(weights) else np.ones(self.n_classes)) * (self.label_smoothing / self.n_classes)
        arrays = self._linear.weight, np.zeros(self.n_classes) if bias is None else bias, shares
        with np.errstate(over="ignore"):
            return Head(*(np.ascontiguousarray(array, dtype) for array in arrays))
