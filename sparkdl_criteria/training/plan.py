"""The settings of a run that every worker needs."""

from typing import NamedTuple

from sparkdl_criteria.core.parameter import Buffer, Parameter
from sparkdl_criteria.core.trainable import parameters_of
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.metrics.base import Metric
from sparkdl_criteria.training.checkpoints import Checkpointing
from sparkdl_criteria.training.optimizers import Optimizer
from sparkdl_criteria.training.stopping import Stopping


class Plan(NamedTuple):
    """What is to be trained, and how."""

    model: Layer
    criterion: Criterion
    optimizer: Optimizer
    batch_size: int
    epochs: int
    seed: int
    max_grad_norm: float
    checkpointing: Checkpointing | None = None
    stopping: Stopping = Stopping()
    virtual_workers: int | None = None
    #: For validation, by name.
    metrics: dict[str, Metric] = {}  # noqa: RUF012

    @property
    def trained(self) -> tuple[Layer, Criterion]:
        """The model and the criterion, both of which may have weights."""
        return self.model, self.criterion

    def parameters(self) -> list[Parameter]:
        """Those of the model, then those of the criterion."""
        return parameters_of("fit", self.trained)

    def state(self) -> list[Buffer]:
        """All that training changes: the parameters, then the buffers, each once."""
        return list(dict.fromkeys([*self.parameters(), *self.model._all_buffers(), *self.criterion._all_buffers()]))
