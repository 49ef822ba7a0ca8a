"""`fit` with a plain `Linear` layer on sparse vectors, which then gets the sparse gradient of a `SparseLinear`."""

from pyspark.sql import DataFrame

from sparkdl_criteria.core.parameter import Parameter
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.linear import Linear
from sparkdl_criteria.layers.row_gradient import ColumnParameter
from sparkdl_criteria.spark.cluster.cancelling import cancellable
from sparkdl_criteria.spark.data.selection import Selection, readers_by_column
from sparkdl_criteria.training.plan import Plan

#: In the fingerprint of a run that keeps `optional_columns` sparse. Their rows then have other hashes, and so batches.
FINGERPRINT_ENTRY = "the number of sparse columns that a Linear reads"


def optional_columns(model: Layer, selection: Selection) -> list[int]:
    """The positions of the sparse input columns that only plain `Linear` layers read."""
    return [
        k
        for k, readers in enumerate(readers_by_column(model, selection.roles.input))
        if selection.roles.sparse_size(k) and all(type(reader.layer) is Linear for reader in readers)
    ]


def has_sparse_row(df: DataFrame, selection: Selection, column: int) -> bool:
    """Dense vectors are better off with a dense gradient, which is all-reduced."""
    with cancellable(df.sparkSession):
        return not df.where(selection.sources[column].column["size"].isNotNull()).isEmpty()


def use_sparse_gradients(plan: Plan, selection: Selection) -> list[Linear]:
    """Change the plain `Linear` layers that read sparse vectors, and return them."""
    roles, in_criterion = selection.roles, plan.criterion._parameters()
    layers = dict.fromkeys(
        reader.layer
        for k, readers in enumerate(readers_by_column(plan.model, roles.input))
        for reader in readers
        if roles.sparse_size(k) and type(reader.layer) is Linear and reader.layer._weight not in in_criterion
    )
    for layer in layers:
        layer._weight = ColumnParameter._from(layer._weight)
    return list(layers)


def use_dense_gradients(layers: list[Linear]) -> None:
    """Undo `use_sparse_gradients`."""
    for layer in layers:
        layer._weight = Parameter._from(layer._weight)
