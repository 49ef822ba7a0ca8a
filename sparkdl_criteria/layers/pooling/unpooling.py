"""Max unpooling, which puts values back where a max pooling layer found its maxima."""

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, describe_shape, same_layout
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.batches import float_values
from sparkdl_criteria.layers.pooling.indices import gather, scatter
from sparkdl_criteria.layers.pooling.layout import Layout
from sparkdl_criteria.layers.pooling.maximum import MaxPooling


class _MaxUnpooling(Layer):
    _keeps_steps = False
    _rank: int

    def __init__(self, pooling_layer: Layer) -> None:
        if not (isinstance(pooling_layer, MaxPooling) and pooling_layer._rank == self._rank):
            expected = f"the max pooling layer to undo, such as a {self._name.replace('Unpooling', 'Pooling')}"
            raise TypeError(f"{self._name}: pooling_layer is {pooling_layer!r:.80}, expected {expected}")
        self.pooling_layer = pooling_layer
        pooling_layer._has_unpooling = True

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, tuple[Layout, np.ndarray]]:
        # On Spark, the positions of an earlier pass would belong to other rows.
        maxima = context.notes.get(self.pooling_layer, None if context.replicated else self.pooling_layer._note)
        if maxima is None or maxima.positions is None:
            raise ValueError(
                f"{self._name}: its pooling layer has no positions yet; put that very object earlier in the same "
                f"model{'' if context.replicated else ', or call its forward first'}"
            )
        layout, positions = maxima
        if not same_layout(x, positions):
            expected = f"{positions.shape}, that of its pooling layer's latest output"
            raise checks.BadShape(self._name, describe_shape(x), expected)
        return scatter(layout, positions, float_values(x), accumulate=False), (layout, positions)

    def _backward(
        self, x: np.ndarray, saved: tuple[Layout, np.ndarray], grad_output: np.ndarray, needs_input_grad: bool
    ) -> np.ndarray | None:
        return gather(*saved, grad_output) if needs_input_grad else None


class SpatialMaxUnpooling(_MaxUnpooling):
    """Undoes spatial max pooling: each value goes to where its window had its maximum, and the rest is 0.

    The input has the shape of the pooling layer's latest output, and the output that of its latest input. Where windows
    overlap and share a maximum, the last value is written, and it alone gets a gradient.

    Parameters
    ----------
    pooling_layer : Layer
        The spatial max pooling layer, be it plain, dilated or adaptive. On Spark it must be earlier in the same model.

    Examples
    --------
    >>> pool = sdc.SpatialMaxPooling(2, 2, 2, 2)
    >>> sdc.Sequential().add(pool).add(sdc.SpatialMaxUnpooling(pool)).forward([[[1.0, 9.0], [2.0, 3.0]]]).tolist()
    [[[0.0, 9.0], [0.0, 0.0]]]
    """

    _rank = 2


class VolumetricMaxUnpooling(_MaxUnpooling):
    """Undoes volumetric max pooling, as `SpatialMaxUnpooling` does for images.

    Parameters
    ----------
    pooling_layer : Layer
        The volumetric max pooling layer, be it plain, dilated or adaptive.

    Examples
    --------
    >>> pool = sdc.VolumetricMaxPooling(2, 2, 1, 2, 2, 1)
    >>> sdc.VolumetricMaxUnpooling(pool).forward(pool.forward([[[[1.0, 9.0]], [[2.0, 3.0]]]])).tolist()
    [[[[0.0, 9.0]], [[0.0, 0.0]]]]
    """

    _rank = 3
