"""What a layer or a criterion is told about a pass, beside its input."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.core.collective import SINGLE_WORKER, Collective
from sparkdl_criteria.core.hashing import derive


class Context(NamedTuple):
    """The circumstances of one forward pass. The default is that of a direct call such as `layer.forward(x)`."""

    #: Axis 0 is known to count samples, so the input is not one unbatched sample.
    batched: bool = False
    #: Other processes hold copies of the model. To keep them equal, weights change only in `Layer._finalize_grad`.
    replicated: bool = False
    #: A backward pass may follow.
    needs_grad: bool = True
    #: That pass may ask for the gradient of the input.
    needs_input_grad: bool = True
    #: A random key for each sample, or None to draw from NumPy's global state.
    keys: np.ndarray | None = None
    #: How many times each sample counts, or None for once.
    weights: np.ndarray | None = None
    #: By layer, what it left for later layers of this pass, as max pooling leaves its indices for unpooling.
    notes: Any = None
    #: The workers that hold the rest of the batch.
    collective: Collective = SINGLE_WORKER
    #: Inside a user's layer, numbers the calls of its inner layers, so that each draws its own random numbers.
    inner_calls: Iterator[int] | None = None

    def branch(self, number: int) -> "Context":
        """The context of a container's member, whose random draws must differ from those of the other members."""
        return self if self.keys is None else self._replace(keys=derive(self.keys, number))


#: The context of a forward pass without a backward pass, as in validation and prediction.
SCORING = Context(batched=True, replicated=True, needs_grad=False)
