"""What `evaluate` and `with_loss` send to their tasks: a criterion, and perhaps a model that runs before it."""

from typing import NamedTuple

import numpy as np
from pyspark.sql import DataFrame

from sparkdl_criteria.core.tables import Activity
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.layers.base import Layer, checked_layer
from sparkdl_criteria.spark import binary_scores
from sparkdl_criteria.spark.cluster.shipping import Shipped, ship
from sparkdl_criteria.spark.data import columns, selection
from sparkdl_criteria.spark.data.chunks import Chunks
from sparkdl_criteria.spark.data.step_shapes import with_step_shapes
from sparkdl_criteria.training.samples import Roles, Samples


class Scorer(NamedTuple):
    """Computes the loss of some rows."""

    roles: Roles
    criterion: Shipped[Criterion]
    model: Shipped[Layer] | None

    @classmethod
    def of(
        cls,
        owner: str,
        df: DataFrame,
        criterion: Criterion,
        model: Layer | None,
        input_col: "columns.Names | None",
        target_col: "columns.Names | None",
        weight_col: str | None = None,
        lazy: bool = True,
    ) -> tuple["Scorer", list[columns.Numeric]]:
        """On the driver: the scorer for a user's arguments, and the columns that it reads. `lazy` is as in `ship`."""
        if input_col is None:
            input_col = "prediction" if model is None else "features"
        model = None if model is None else checked_layer(owner, "model", model)
        roles, sources = chosen = selection.select(owner, df, model, input_col, target_col, weight_col)
        if model is not None:
            model._check_input(chosen.input_specs)
            model = with_step_shapes(df, model, chosen)
        elif kind := binary_scores.kind_of(df, input_col):
            sources[0] = binary_scores.as_input_of(criterion, kind, sources[0]._replace(name=None))
        return cls(roles, ship(df, criterion, lazy), None if model is None else ship(df, model, lazy)), sources

    def bind(self, samples: Samples) -> BoundLoss:
        """Only for the error about a null label, which asks the criterion what it would have accepted."""
        return samples.bind(
            self.criterion.value, samples.input if self.model is None else Chunks().output(self.model, samples)
        )

    def run(
        self, samples: Samples, groups: np.ndarray | None, chunks: Chunks, gpu: int | None = None
    ) -> tuple[Activity, BoundLoss]:
        """The criterion's input, and the computed loss, whose totals keep `groups` apart."""
        x = samples.input if self.model is None else chunks.output(self.model, samples)
        with samples.naming_rows(after_model=self.model is not None):
            bound = samples.bind(self.criterion.value, x, groups, gpu)
            bound.run()
        return x, bound
