"""Criteria made of criteria. Each part keeps its own sums and divisors, so their totals add as exactly as any."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.configurable import Part
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.tables import (
    Activity,
    ActivityLike,
    clear,
    converted,
    copy_or_add,
    leaves,
    map_arrays,
    shapes_of,
)
from sparkdl_criteria.criteria.engine import by_shape
from sparkdl_criteria.criteria.engine.base import BuiltInCriterion, Criterion, bind, checked_criterion
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss, GradScales
from sparkdl_criteria.criteria.engine.operands import one_array
from sparkdl_criteria.criteria.engine.predictions import Predictions
from sparkdl_criteria.criteria.engine.scores import ScoreFormat
from sparkdl_criteria.criteria.engine.totals import Totals
from sparkdl_criteria.criteria.engine.zero_padding import RealTarget
from sparkdl_criteria.layers.base import Layer, checked_layer
from sparkdl_criteria.layers.batches import with_zeros

Container = TypeVar("Container", bound="WeightedSum")


class _SumLoss(BoundLoss):
    """The bound parts, which all read one input or each a member of it."""

    def __init__(self, parts: list[BoundLoss], weights: list[float], shared_input: bool) -> None:
        self._parts, self._shared_input = parts, shared_input
        self.input = parts[0].input if shared_input else [part.input for part in parts]
        reductions = [
            reduction._replace(weight=reduction.weight * weight)
            for part, weight in zip(parts, weights, strict=True)
            for reduction in part.totals._reductions
        ]
        self.totals = Totals._of(reductions, [sums for part in parts for sums in part.totals._sums])

    def run(
        self, grad_scales: GradScales | None = None, grad_input: "Activity | None" = None, accumulate: bool = False
    ) -> None:
        for k, part in enumerate(self._parts):
            if grad_scales is None:
                part.run()
                continue
            terms = len(part.totals._reductions)
            grad = grad_input if self._shared_input else cast("list[Activity]", grad_input)[k]
            part.run(grad_scales[:terms], grad, accumulate or (self._shared_input and k > 0))
            grad_scales = grad_scales[terms:]

    def group_offsets(self) -> list[np.ndarray]:
        return [offsets for part in self._parts for offsets in part.group_offsets()]


class WeightedSum(BuiltInCriterion):
    """A criterion that adds up its parts."""

    _parts: tuple[tuple[Criterion, float], ...] = ()

    def add(self: Container, criterion: Criterion, weight: float = 1.0) -> Container:
        """Append a part, and return this container.

        Parameters
        ----------
        criterion : Criterion
            The part. It is not copied.
        weight : float, default 1
            The factor of its loss.
        """
        if any(member is self for member in checked_criterion(self._name, criterion)._members()):
            raise ValueError(f"{self._name}: a container cannot hold itself; add its parts to a new one")
        self._parts += ((criterion, checks.real_number(self._name, "weight", weight)),)
        return self

    def _added_parts(self) -> list[Part]:
        return [Part(criterion, {"weight": weight}) for criterion, weight in self._parts]

    def _child_members(self) -> list[Criterion]:
        return [criterion for criterion, _ in self._parts]

    def _real_targets(self, target: Activity) -> list[RealTarget]:
        pairs = zip(self._parts, self._part_targets(target), strict=False)
        return [real for (part, _), part_target in pairs for real in part._real_targets(part_target)]

    def _masking_members(self, target: Activity) -> list[tuple[Criterion, Activity]]:
        targets = self._part_targets(target)
        pairs = zip(self._parts, targets if isinstance(targets, list) else [], strict=False)
        return [found for (part, _), part_target in pairs for found in part._masking_members(part_target)]

    def _masks_elements(self) -> bool:
        return all(part._masks_elements() for part, _ in self._parts)

    def _nan_is_padding(self) -> bool:
        return all(part._nan_is_padding() for part, _ in self._parts)

    def _part_targets(self, target: object) -> Any:
        """The target of each part. It is not yet checked to be a list of the right length."""
        return [target] * self._part_count()

    def _bind_parts(
        self, inputs: Sequence[ActivityLike], targets: Sequence[ActivityLike], info: BatchInfo, shared_input: bool
    ) -> BoundLoss:
        parts = [bind(part, x, y, info) for (part, _), x, y in zip(self._parts, inputs, targets, strict=True)]
        return _SumLoss(parts, [weight for _, weight in self._parts], shared_input)

    def _part_count(self) -> int:
        if not self._parts:
            raise ValueError(f"{self._name}: there are no parts; call add(criterion) first")
        return len(self._parts)


class MultiCriterion(WeightedSum):
    """The weighted sum of several criteria on the same input and target.

    Give it its parts with `add`. Each part keeps its own divisor.

    Examples
    --------
    >>> criterion = sdc.MultiCriterion().add(sdc.MSECriterion()).add(sdc.AbsCriterion(), 0.5)
    >>> criterion.forward_backward([3.0], [1.0])  # 2² + 0.5 * 2
    (5.0, array([4.5]))
    """

    def __init__(self) -> None:
        pass

    def _bind(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> BoundLoss:
        inputs = [converted(self._name, "input", input, checks.floats)] * self._part_count()
        return self._bind_parts(inputs, self._part_targets(target), info, True)

    def _predictions(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> Predictions:
        """Those of the first part that predicts with its own weights, else that reads class scores, else of any."""
        parts = [part for part, _ in self._parts[: self._part_count()]]
        chosen = min(parts, key=lambda part: (not part._parameters(), not part._score_format()))
        return chosen._predictions(input, target, info)

    def _score_format(self) -> ScoreFormat | None:
        formats = [format for part, _ in self._parts if (format := part._score_format())]
        # A part that takes any number of axes after the classes gets none if another part takes none.
        found = {format._replace(flat=any(other.flat for other in formats)) for format in formats}
        return found.pop() if len(found) == 1 else None


class ParallelCriterion(WeightedSum):
    """The weighted sum of criterion k on `input[k]` and `target[k]`, as for a model with several outputs.

    Give it its parts with `add`. Input and target are lists with a member for each part, and the gradient is such a
    list too. Each part keeps its own divisor. Metrics see the first part.

    Parameters
    ----------
    repeat_target : bool, default False
        Whether every part gets the whole target, which then need not be a list.

    Examples
    --------
    >>> criterion = sdc.ParallelCriterion(repeat_target=True).add(sdc.MSECriterion()).add(sdc.AbsCriterion(), 0.5)
    >>> criterion.forward_backward([np.array([3.0]), np.array([7.0])], np.array([1.0]))  # 2² + 0.5 * 6
    (7.0, [array([4.]), array([0.5])])
    """

    def __init__(self, repeat_target: bool = False) -> None:
        self.repeat_target = checks.flag(self._name, "repeat_target", repeat_target)

    def _part_targets(self, target: object) -> Any:
        return super()._part_targets(target) if self.repeat_target else target

    def _bind(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> BoundLoss:
        return self._bind_parts(*self._checked_tables(input, target), info, False)

    def _predictions(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> Predictions:
        inputs, targets = self._checked_tables(input, target)
        return self._parts[0][0]._predictions(inputs[0], targets[0], info)

    def _checked_tables(self, input: object, target: object) -> tuple[Sequence[ActivityLike], Sequence[ActivityLike]]:
        count, targets = self._part_count(), self._part_targets(target)
        for name, table in (("input", input), ("target", targets)):
            if not isinstance(table, list | tuple) or len(table) != count:
                found = f"{len(table)} members" if isinstance(table, list | tuple) else f"shape {shapes_of(table)}"
                raise ValueError(
                    f"{self._name}: {name} has {found}, expected a list with one for each of {count} parts"
                )
        return cast("Sequence[ActivityLike]", input), targets


class _TransformedLoss(BoundLoss):
    """Padded samples are left out before the transformers, which know nothing of masks."""

    _saved: object

    def __init__(self, outer: "TransformerCriterion", input: Activity, target: Activity, info: BatchInfo) -> None:
        self.input, self._layer, self._rows = input, outer.input_transformer, None
        if info.padding is not None:
            self._rows = rows = np.flatnonzero(info.unpadded(target, len(leaves(input)[0])))
            (input, target), info = map_arrays(lambda array: array[rows], [input, target]), info.subset(rows)
        self._x, context = input, Context(batched=info.batched, replicated=True, collective=info.collective)
        with checks.reindexing_errors(self._rows):
            if outer.target_transformer is not None:
                target, info = outer.target_transformer._call(target, context)[0], info._replace(padding=None)
            output, self._saved = (input, None) if self._layer is None else self._layer._call(input, context)
            self._inner = bind(outer.criterion, output, target, info)
        self.totals = self._inner.totals

    def run(
        self, grad_scales: GradScales | None = None, grad_input: "Activity | None" = None, accumulate: bool = False
    ) -> None:
        grad = None if grad_scales is None else self._inner.new_grad_input()
        with checks.reindexing_errors(self._rows):
            self._inner.run(grad_scales, grad)
        if grad is None:
            return
        if self._layer is not None:
            grad = self._layer._call_backward(self._x, self._saved, grad, True)
        if not accumulate:
            clear(grad_input)
        if grad is not None:
            rows = ... if self._rows is None else self._rows
            copy_or_add(grad_input, with_zeros(grad, self._x, checks.FLOAT64), accumulate, rows)

    def group_offsets(self) -> list[np.ndarray]:
        return self._inner.group_offsets()


class TransformerCriterion(BuiltInCriterion):
    """`criterion(input_transformer(input), target_transformer(target))`, as in a perceptual loss.

    The layers are copied when the criterion is made. The copies are never trained, and their dropout is off. The
    gradient flows back through `input_transformer`. Metrics see the input and the target without the layers.

    Parameters
    ----------
    criterion : Criterion
        The loss on the outputs of the layers.
    input_transformer, target_transformer : Layer, optional
        The layers. Without one, that argument reaches `criterion` as it is.

    Examples
    --------
    >>> criterion = sdc.TransformerCriterion(sdc.MSECriterion(), sdc.ReLU(), sdc.ReLU())
    >>> criterion.forward([[-5.0, 3.0]], [[-1.0, 1.0]])  # (0² + 2²) / 2
    2.0
    """

    def __init__(
        self, criterion: Criterion, input_transformer: Layer | None = None, target_transformer: Layer | None = None
    ) -> None:
        self.criterion = checked_criterion(self._name, criterion)
        self.input_transformer = self._frozen("input_transformer", input_transformer)
        self.target_transformer = self._frozen("target_transformer", target_transformer)

    def _frozen(self, name: str, layer: Layer | None) -> Layer | None:
        return None if layer is None else copy.deepcopy(checked_layer(self._name, name, layer)).evaluate().freeze()

    def _child_members(self) -> list[Criterion]:
        return [self.criterion]

    def _real_targets(self, target: Activity) -> list[RealTarget]:
        if self.target_transformer is None:
            return self.criterion._real_targets(target)
        return super()._real_targets(target)

    def _bind(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> BoundLoss:
        if self.input_transformer is None and self.target_transformer is None:
            return bind(self.criterion, input, target, info)
        x, y = (
            converted(self._name, name, value, convert)
            if layer is None or layer._takes_tables
            else one_array(self._name, name, value, convert, info.batched)
            for name, value, convert, layer in (
                ("input", input, checks.floats, self.input_transformer),
                ("target", target, checks.targets, self.target_transformer),
            )
        )
        return _TransformedLoss(self, x, y, info)

    def _predictions(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> Predictions:
        if self.input_transformer is None and self.target_transformer is None:
            return self.criterion._predictions(input, target, info)
        masks_elements = self.target_transformer is None and self.criterion._masks_elements()
        return by_shape.read(self._name, input, target, info, getattr(self.criterion, "index_base", 1), masks_elements)
