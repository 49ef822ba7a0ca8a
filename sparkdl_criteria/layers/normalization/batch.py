"""The batch normalisation layers."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.collective import Collective
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.parameter import Buffer, Initialiser, Parameter, checked_weights
from sparkdl_criteria.core.sequences import Batch, Sequences, describe_shape, like, values_of
from sparkdl_criteria.core.warn import WarnOnce
from sparkdl_criteria.layers.arithmetic import allow_nonfinite
from sparkdl_criteria.layers.base import PADDED, ArraySpec, Layer
from sparkdl_criteria.layers.batches import float_type, float_values, has_features, with_feature_axis
from sparkdl_criteria.layers.normalization import statistics
from sparkdl_criteria.layers.normalization.initial import ones, zeros
from sparkdl_criteria.layers.shapes import checked_format, checked_planes, rank_of

_PADDING_WARNING = (
    "the zeros of a LookupTable's padding count in the statistics of the batch, so padding changes them; "
    "pass ids without padding, as Sequences or ragged rows"
)
_ONE_VALUE_WARNING = (
    "the batch has one value for each channel, so in training mode its output is the bias, whatever the input; "
    "train on larger batches, and call evaluate() before you predict"
)


class _TrainingPass(NamedTuple):
    batch: statistics.Statistics
    sample_weights: np.ndarray | None
    collective: Collective


class _EvaluationPass(NamedTuple):
    """Copies of the running statistics, which may change before the backward pass."""

    mean: np.ndarray
    variance: np.ndarray


class BatchNormalization(Layer):
    """(x - mean) / sqrt(variance + eps) * weight + bias for each feature, which is the last axis.

    The input is [batch, features], [batch, time, features] or `Sequences`. Training uses the mean and the biased
    variance of all rows and steps, in `fit` those of all workers, and moves `running_mean` and `running_var` towards
    them. Evaluation uses these two. Training on a single value gives the bias, and leaves them as they are.

    Parameters
    ----------
    n_output : int
        The number of features.
    eps : float
        Added to the variance.
    momentum : float
        The share of a new batch in the running statistics, in [0, 1].
    affine : bool
        Whether there are a weight and a bias.
    init_weight, init_bias : array-like, optional
        Their first values, each (n_output,), by default 1 and 0.
    init_grad_weight, init_grad_bias : array-like, optional
        The first values of their gradients, by default 0.
    init_running_mean, init_running_var : array-like, optional
        The first running statistics, by default 0 and 1.

    Examples
    --------
    >>> layer = sdc.BatchNormalization(1)
    >>> layer.forward([[1.0], [5.0]]).round(3).tolist()
    [[-1.0], [1.0]]
    >>> layer.running_mean, layer.running_var
    (array([0.3]), array([1.7]))
    """

    def __init__(
        self,
        n_output: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        init_weight: ArrayLike | None = None,
        init_bias: ArrayLike | None = None,
        init_grad_weight: ArrayLike | None = None,
        init_grad_bias: ArrayLike | None = None,
        *,
        init_running_mean: ArrayLike | None = None,
        init_running_var: ArrayLike | None = None,
    ) -> None:
        owner = self._name
        self.n_output = checks.whole_number(owner, "n_output", n_output)
        self.eps = checks.real_number(owner, "eps", eps, "[0, inf)")
        self.momentum = checks.real_number(owner, "momentum", momentum, "[0, 1]")
        self.affine = checks.flag(owner, "affine", affine)
        self._weight = self._new_parameter("weight", ones, init_weight, init_grad_weight)
        self._bias = self._new_parameter("bias", zeros, init_bias, init_grad_bias)
        mean = np.zeros(self.n_output) if init_running_mean is None else init_running_mean
        self._running_mean = Buffer(self._checked_running("running_mean", mean))
        variance = np.ones(self.n_output) if init_running_var is None else init_running_var
        self._running_var = Buffer(self._checked_running("running_var", variance))
        self._warn_of_padding, self._warn_of_one_value = WarnOnce(), WarnOnce()

    @property
    def weight(self) -> np.ndarray | None:
        """The weight itself, not a copy, or None without `affine`."""
        return self._weight.value if self._weight else None

    @property
    def bias(self) -> np.ndarray | None:
        """The bias itself, not a copy, or None without `affine`."""
        return self._bias.value if self._bias else None

    @property
    def grad_weight(self) -> np.ndarray | None:
        """The gradient of the weight, summed over the backward passes since `zero_grad_parameters`."""
        return self._weight.grad if self._weight else None

    @property
    def grad_bias(self) -> np.ndarray | None:
        """The gradient of the bias, summed over the backward passes since `zero_grad_parameters`."""
        return self._bias.grad if self._bias else None

    @property
    def running_mean(self) -> np.ndarray:
        """The moving average of the batches' means, in float64. It is not a copy, and can be assigned."""
        return self._running_mean.value

    @running_mean.setter
    def running_mean(self, value: ArrayLike) -> None:
        self._running_mean.value = self._checked_running("running_mean", value)

    @property
    def running_var(self) -> np.ndarray:
        """The moving average of the batches' unbiased variances, in float64. It is not a copy, and can be assigned."""
        return self._running_var.value

    @running_var.setter
    def running_var(self, value: ArrayLike) -> None:
        self._running_var.value = self._checked_running("running_var", value)

    def _infer_output(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.rank, float_type(spec.dtype, self._type_for_integers))

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, _TrainingPass | _EvaluationPass]:
        self._check_shape(with_feature_axis(x, context), context)
        values = self._by_channel(float_values(x, self._type_for_integers))
        saved: _TrainingPass | _EvaluationPass
        if self._training:
            weights = _repeated(context.weights, x, len(values))
            y, batch = statistics.training_forward(
                values, self.weight, self.bias, self.eps, weights, context.collective
            )
            self._warn_of_doubtful(batch, context)
            batch.update_running(self.running_mean, self.running_var, self.momentum)
            saved = _TrainingPass(batch, weights, context.collective)
        else:
            saved = _EvaluationPass(self.running_mean.copy(), self.running_var.copy())
            y = statistics.normalize(values, saved.mean, saved.variance, self.weight, self.bias, self.eps)
        return like(x, y.reshape(values_of(x).shape)), saved

    def _backward(
        self, x: Batch, saved: _TrainingPass | _EvaluationPass, grad_output: Batch, needs_input_grad: bool
    ) -> Batch | None:
        grad = self._by_channel(values_of(grad_output))
        values = self._by_channel(values_of(x).astype(grad.dtype, copy=False))
        if isinstance(saved, _TrainingPass):
            batch, weights, collective = saved
            grads = statistics.training_backward(
                values, grad, batch, self.weight, self.eps, weights, collective, needs_input_grad
            )
        else:
            grads = statistics.normalize_backward(
                values, grad, saved.mean, saved.variance, self.weight, self.eps, None, needs_input_grad
            )
        with allow_nonfinite():
            for parameter, part in ((self._weight, grads.weight), (self._bias, grads.bias)):
                if parameter and not parameter.frozen:
                    parameter.grad += part
        return None if grads.input is None else like(x, grads.input.reshape(values_of(x).shape))

    @property
    def _type_for_integers(self) -> np.dtype:
        return self._weight.value.dtype if self._weight else checks.FLOAT32

    def _check_shape(self, x: Batch, context: Context) -> None:
        if not has_features(x, context) or rank_of(x) > 3 or values_of(x).shape[-1] != self.n_output:
            expected = f"[batch, {self.n_output}] or [batch, time, {self.n_output}]"
            if rank_of(x) > 3:
                expected += "; images need SpatialBatchNormalization, and volumes VolumetricBatchNormalization"
            raise checks.BadShape(self._name, describe_shape(x), expected)

    def _by_channel(self, values: np.ndarray) -> np.ndarray:
        """A view as [samples, channels, positions]."""
        return values.reshape(-1, self.n_output, 1)

    def _warn_of_doubtful(self, batch: statistics.Statistics, context: Context) -> None:
        if any(note is PADDED for note in context.notes.values()):
            self._warn_of_padding(f"{self._name}: {_PADDING_WARNING}")
        # In `fit`, the last batch of an epoch may have one row. That is no mistake if earlier batches had more.
        if batch.observations == 1 and not (context.replicated and (self.running_var != 1).any()):
            self._warn_of_one_value(f"{self._name}: {_ONE_VALUE_WARNING}")

    def _new_parameter(
        self, name: str, initialiser: Initialiser, value: ArrayLike | None, grad: ArrayLike | None
    ) -> Parameter | None:
        if not self.affine:
            if value is not None or grad is not None:
                raise ValueError(f"{self._name}: an initial {name} is given but affine is false; drop one of them")
            return None
        parameter = Parameter._drawn(self._name, name, (self.n_output,), initialiser, value)
        parameter._mark_changed()  # Its first value is no random draw.
        if grad is not None:
            parameter.grad = grad
        return parameter

    def _checked_running(self, name: str, value: ArrayLike) -> np.ndarray:
        """In float64, since float32 would lose the small steps of a mean that is large beside the spread."""
        array = checked_weights(self._name, name, checks.floats(self._name, name, value), (self.n_output,))
        if name == "running_var" and (array < 0).any():
            raise checks.bad_element(self._name, name, array, int(np.argmax(array < 0)), "a variance of at least 0")
        return array.astype(np.float64)


class SpatialBatchNormalization(BatchNormalization):
    """`BatchNormalization` of each channel of [batch, channels, height, width], over all images and pixels.

    Parameters
    ----------
    n_output : int
        The number of channels.
    eps, momentum : float
        As for `BatchNormalization`.
    affine : bool
        Whether there are a weight and a bias.
    init_weight, init_bias, init_grad_weight, init_grad_bias : array-like, optional
        As for `BatchNormalization`.
    data_format : {"NCHW", "NHWC"}
        With "NHWC" the channels come last.
    init_running_mean, init_running_var : array-like, optional
        As for `BatchNormalization`.

    Examples
    --------
    >>> sdc.SpatialBatchNormalization(1).forward([[[[1.0, 1.0], [5.0, 5.0]]]]).round(3).tolist()
    [[[[-1.0, -1.0], [1.0, 1.0]]]]
    """

    def __init__(
        self,
        n_output: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        init_weight: ArrayLike | None = None,
        init_bias: ArrayLike | None = None,
        init_grad_weight: ArrayLike | None = None,
        init_grad_bias: ArrayLike | None = None,
        data_format: str = "NCHW",
        *,
        init_running_mean: ArrayLike | None = None,
        init_running_var: ArrayLike | None = None,
    ) -> None:
        initial = init_weight, init_bias, init_grad_weight, init_grad_bias
        running = {"init_running_mean": init_running_mean, "init_running_var": init_running_var}
        super().__init__(n_output, eps, momentum, affine, *initial, **running)
        self.data_format = checked_format(self._name, "data_format", data_format)

    def _check_shape(self, x: Batch, context: Context) -> None:
        _check_channels(self, x, context, 2, self.data_format == "NHWC")

    def _by_channel(self, values: np.ndarray) -> np.ndarray:
        return super()._by_channel(values) if self.data_format == "NHWC" else _planes(values, 2)


class VolumetricBatchNormalization(BatchNormalization):
    """`BatchNormalization` of each channel of [batch, channels, depth, height, width], over all volumes and voxels.

    Parameters
    ----------
    n_output : int
        The number of channels.
    eps, momentum : float
        As for `BatchNormalization`.
    affine : bool
        Whether there are a weight and a bias.
    init_weight, init_bias, init_grad_weight, init_grad_bias, init_running_mean, init_running_var : array-like, optional
        As for `BatchNormalization`.

    Examples
    --------
    >>> sdc.VolumetricBatchNormalization(3).forward(np.ones((2, 3, 4, 5, 6))).shape
    (2, 3, 4, 5, 6)
    """

    def _check_shape(self, x: Batch, context: Context) -> None:
        _check_channels(self, x, context, 3, False)

    def _by_channel(self, values: np.ndarray) -> np.ndarray:
        return _planes(values, 3)


def _check_channels(layer: BatchNormalization, x: Batch, context: Context, rank: int, channels_last: bool) -> None:
    planes = checked_planes(layer._name, x, context, rank, channels_last)
    if planes.shape[-1 if channels_last else -rank - 1] != layer.n_output:
        place = "last axis" if channels_last else f"axis before the last {rank}"
        raise checks.BadShape(layer._name, describe_shape(x), f"{layer.n_output} channels in the {place}")


def _planes(values: np.ndarray, rank: int) -> np.ndarray:
    """A batch or one sample, with the channels before `rank` spatial axes, as [samples, channels, positions]."""
    *batch, channels = values.shape[:-rank]
    return values.reshape(math.prod(batch), channels, math.prod(values.shape[-rank:]))


def _repeated(weights: np.ndarray | None, x: Batch, samples: int) -> np.ndarray | None:
    """The weights of the rows of `x`, for the steps or pixels that count as its `samples`."""
    if weights is None:
        return None
    return np.repeat(weights, x.lengths if isinstance(x, Sequences) else samples // max(len(weights), 1))
