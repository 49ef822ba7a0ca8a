"""Criteria made of criteria. Each part keeps its own sums and divisors, so their totals add as exactly as any."""

import copy
from typing import Any, TypeVar

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.configurable import Part
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.tables import clear, converted, copy_or_add, leaves, map_arrays, shapes_of
from sparkdl_criteria.criteria.engine.base import BuiltInCriterion, Criterion, checked_criterion
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.formulas import one_array
from sparkdl_criteria.criteria.engine.totals import Totals
from sparkdl_criteria.criteria.engine.zero_padding import RealTarget
from sparkdl_criteria.layers.base import Layer, checked_layer, with_zeros

Container = TypeVar("Container", bound="WeightedSum")


class _PartsWork(BoundLoss):
    """The works of the parts, which read one input or each a member of it."""

    def __init__(self, parts: list[BoundLoss], weights: list[float], shared_input: bool) -> None:
        self._parts, self._shared_input = parts, shared_input
        self.input = parts[0].input if shared_input else [part.input for part in parts]
        rules = [
            rule._replace(weight=rule.weight * weight)
            for part, weight in zip(parts, weights, strict=True)
            for rule in part.totals._reductions
        ]
        self.totals = Totals._of(rules, [table for part in parts for table in part.totals._tables])

    def run(self, coefficients: list[np.ndarray] | None = None, gradient: Any = None, add: bool = False) -> None:
        for k, part in enumerate(self._parts):
            if coefficients is None:
                part.run()
                continue
            terms = len(part.totals._reductions)
            own, coefficients = coefficients[:terms], coefficients[terms:]
            part.run(own, gradient if self._shared_input else gradient[k], add or (self._shared_input and k > 0))

    def group_offsets(self) -> list[np.ndarray]:
        return [offsets for part in self._parts for offsets in part.group_offsets()]


class WeightedSum(BuiltInCriterion):
    """A criterion that adds up its parts."""

    _parts: tuple[tuple[Criterion, float], ...] = ()

    def add(self: Container, criterion: Criterion, weight: float = 1.0) -> Container:
        """Append a part, and return this container."""
        if any(member is self for member in checked_criterion(self._name, criterion)._members()):
            raise ValueError(f"{self._name}: a container cannot hold itself; add its parts to a new one")
        self._parts += ((criterion, checks.real_number(self._name, "weight", weight)),)
        return self

    def _added_parts(self) -> list[Part]:
        return [Part(criterion, {"weight": weight}) for criterion, weight in self._parts]

    def _children(self) -> list[Criterion]:
        return [criterion for criterion, _ in self._parts]

    def _real_targets(self, target: Any) -> list[RealTarget]:
        pairs = zip(self._parts, self._part_targets(target), strict=False)
        return [real for (part, _), part_target in pairs for real in part._real_targets(part_target)]

    def _masks_elements(self) -> bool:
        return all(part._masks_elements() for part, _ in self._parts)

    def _nan_is_padding(self) -> bool:
        return all(part._nan_is_padding() for part, _ in self._parts)

    def _part_targets(self, target: Any) -> Any:
        return [target] * self._count()

    def _sum(self, inputs: list[Any], targets: list[Any], frame: BatchInfo, shared_input: bool) -> BoundLoss:
        works = [part._work(x, y, frame) for (part, _), x, y in zip(self._parts, inputs, targets, strict=True)]
        return _PartsWork(works, [weight for _, weight in self._parts], shared_input)

    def _count(self) -> int:
        if not self._parts:
            raise ValueError(f"{self._name}: there are no parts; call add(criterion) first")
        return len(self._parts)


class MultiCriterion(WeightedSum):
    """The weighted sum of several criteria on the same input and target."""

    def __init__(self) -> None:
        pass

    def _bind(self, input: Any, target: Any, frame: BatchInfo) -> BoundLoss:
        inputs = [converted(self._name, "input", input, checks.floats)] * self._count()
        return self._sum(inputs, self._part_targets(target), frame, True)


class ParallelCriterion(WeightedSum):
    """The weighted sum of criterion k on member k of the input and of the target, or with `repeat_target` all of it."""

    def __init__(self, repeat_target: bool = False) -> None:
        self.repeat_target = checks.flag(self._name, "repeat_target", repeat_target)

    def _part_targets(self, target: Any) -> Any:
        return super()._part_targets(target) if self.repeat_target else target

    def _bind(self, input: Any, target: Any, frame: BatchInfo) -> BoundLoss:
        count, targets = self._count(), self._part_targets(target)
        for name, table in (("input", input), ("target", targets)):
            if not isinstance(table, list | tuple) or len(table) != count:
                given = f"{len(table)} members" if isinstance(table, list | tuple) else f"shape {shapes_of(table)}"
                raise ValueError(
                    f"{self._name}: {name} has {given}, expected a list with one for each of {count} parts"
                )
        return self._sum(list(input), list(targets), frame, False)


class _TransformedWork(BoundLoss):
    """Padded samples are left out before the transformers, which know nothing of masks."""

    def __init__(self, owner: "TransformerCriterion", input: Any, target: Any, frame: BatchInfo) -> None:
        self.input, self._layer, self._rows = input, owner.input_transformer, None
        if frame.padding is not None:
            self._rows = rows = np.flatnonzero(frame.unpadded(target, len(leaves(input)[0])))
            input, target = (map_arrays(lambda array: array[rows], side) for side in (input, target))
            frame = frame.taken(rows)
        context = Context(batched=frame.batched, replicated=True)
        with checks.reindexing_errors(self._rows):
            if owner.target_transformer is not None:
                target, frame = owner.target_transformer._call(target, context)[0], frame._replace(padding=None)
            self._x = input
            self._memo: Any
            output, self._memo = (input, None) if self._layer is None else self._layer._call(input, context)
            self._inner = owner.criterion._work(output, target, frame)
        self.totals = self._inner.totals

    def run(self, coefficients: list[np.ndarray] | None = None, gradient: Any = None, add: bool = False) -> None:
        slopes = None if coefficients is None else self._inner.new_grad_input()
        with checks.reindexing_errors(self._rows):
            self._inner.run(coefficients, slopes)
        if slopes is None:
            return
        if self._layer is not None:
            slopes = self._layer._backward(self._x, self._memo, slopes, True)
        if not add:
            clear(gradient)
        if slopes is not None:
            copy_or_add(
                gradient, with_zeros(slopes, self._x, checks.FLOAT64), add, ... if self._rows is None else self._rows
            )

    def group_offsets(self) -> list[np.ndarray]:
        return self._inner.group_offsets()


class TransformerCriterion(BuiltInCriterion):
    """`criterion` on the outputs of two layers, one for the input and one for the target, as in a perceptual loss.

    The layers are copied when the criterion is made. The copies are never trained, and their dropout is off.
    """

    def __init__(
        self, criterion: Criterion, input_transformer: Layer | None = None, target_transformer: Layer | None = None
    ) -> None:
        self.criterion = checked_criterion(self._name, criterion)
        self.input_transformer = self._frozen("input_transformer", input_transformer)
        self.target_transformer = self._frozen("target_transformer", target_transformer)

    def _frozen(self, name: str, layer: Layer | None) -> Layer | None:
        if layer is not None:
            layer = copy.deepcopy(checked_layer(self._name, name, layer)).evaluate()
            for parameter in layer._parameters():
                parameter.frozen = True
        return layer

    def _children(self) -> list[Criterion]:
        return [self.criterion]

    def _real_targets(self, target: Any) -> list[RealTarget]:
        if self.target_transformer is None:
            return self.criterion._real_targets(target)
        return super()._real_targets(target)

    def _bind(self, input: Any, target: Any, frame: BatchInfo) -> BoundLoss:
        if self.input_transformer is None and self.target_transformer is None:
            return self.criterion._work(input, target, frame)
        x, y = (
            converted(self._name, name, value, convert)
            if layer is None or layer._takes_tables
            else one_array(self._name, name, value, convert, frame)
            for name, value, convert, layer in (
                ("input", input, checks.floats, self.input_transformer),
                ("target", target, checks.targets, self.target_transformer),
            )
        )
        return _TransformedWork(self, x, y, frame)
