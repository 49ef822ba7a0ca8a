"""One call of a module: its arguments from arrays, its output from what it returns, and the row that makes it fail."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import Sequences
from sparkdl_criteria.core.tables import Activity, leaves, map_leaves, shapes_of
from sparkdl_criteria.interop.module import groups
from sparkdl_criteria.interop.module.state import EMBEDDINGS, FLOAT_TYPES, OWNER
from sparkdl_criteria.layers.shapes import rank_of

#: What a module raises for an input that does not suit it. A failure of another worker is none of these.
INPUT_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError)
_MASK, _USUAL_FIELDS = "attention_mask", ("logits", "last_hidden_state")


class OutOfStep(ValueError):
    """The workers' copies of a module have taken different branches. No row is to blame."""


class Call(NamedTuple):
    """A finished call."""

    #: The rows of the batch that it covers, or None for a whole batch of arrays.
    rows: np.ndarray | None
    inputs: list[torch.Tensor]
    #: A tensor, or a table of them.
    output: Any


class Caller:
    """Calls a module on some rows of a batch."""

    def __init__(self, module: torch.nn.Module, output: object) -> None:
        self.module, self._output = module, output
        self._signature = inspect.signature(module.forward)
        # Hugging Face's classifiers on decoders find a row's last token by this id, and not by the mask.
        ids = (getattr(getattr(part, "config", None), "pad_token_id", None) for part in module.modules())
        self._padding_id = next((found for found in ids if isinstance(found, int) and found >= 0), 0)

    @property
    def takes_mask(self) -> bool:
        """Whether `forward` has an argument for the mask of its first input."""
        return _MASK in self._signature.parameters

    def __call__(self, x: Activity, rows: np.ndarray | None, input_grad: bool = False) -> Call:
        """With `input_grad`, the float inputs collect their gradients."""
        return _with_row_axis(self._select(self._invoke(x, rows, input_grad)))

    def checked(self, x: Activity, rows: np.ndarray | None, input_grad: bool, has_rows: bool) -> Call:
        """The same, but if the input `has_rows` and one of them makes the module fail, the error names it."""
        try:
            call = self._invoke(x, rows, input_grad)
        except INPUT_ERRORS as error:
            if not has_rows or isinstance(error, OutOfStep):
                raise
            if found := self._culprit(x, np.arange(len(leaves(x)[0])) if rows is None else rows):
                raise found from error
            hint = "; put a column of single numbers into array()" * any(rank_of(batch) == 1 for batch in leaves(x))
            raise ValueError(
                f"{OWNER}: {type(self.module).__name__} computes one row in evaluation mode, but on an input of "
                f"{shapes_of(x)} it raised {_reason(error)}{hint}"
            ) from error
        if not has_rows:
            return self._select(call)
        for tensor in leaves((call := _with_row_axis(self._select(call))).output):
            if tensor.shape[:1] != call.inputs[0].shape[:1]:
                raise ValueError(
                    f"{OWNER}: for {len(call.inputs[0])} rows the module gives the shape {tuple(tensor.shape)}, "
                    "expected the rows along axis 0; keep that axis, or choose a part of the result with output="
                )
        return call

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """Calls in the block change no buffer and build no graph."""
        modes = [(part, part.training) for part in self.module.modules()]
        try:
            for part, _ in modes:
                part.training = False
            with torch.no_grad():
                yield
        finally:
            for part, training in modes:
                part.training = training

    def _select(self, call: Call) -> Call:
        """The call with the chosen output in place of all that the module returned."""
        result, fields = call.output, self._output
        if fields is None and (names := _field_names(result)):
            fields = next((name for name in _USUAL_FIELDS if name in names), names[0] if len(names) == 1 else None)
            if fields is None:
                raise ValueError(f"{OWNER}: the module's result has the fields {names}; choose one with output=")
        chosen = result if fields is None else map_leaves(lambda field: _field(result, field), fields)
        if not leaves(chosen) or not all(map(torch.is_tensor, leaves(chosen))):
            raise TypeError(f"{OWNER}: the module gives {chosen!r:.80}, expected tensors; choose one with output=")
        return call._replace(output=_without_none(chosen))

    def _invoke(self, x: Activity, rows: np.ndarray | None, input_grad: bool) -> Call:
        members, dtype = leaves(x), self._float_type()
        arrays = members
        if rows is not None:
            is_ids = isinstance(members[0], Sequences) and members[0].values.dtype.kind in "iu"
            arrays = [
                groups.take(batch, rows, self._padding_id * (is_ids and not k)) for k, batch in enumerate(members)
            ]
        inputs = [_as_tensor(array, dtype, input_grad) for array in arrays]
        # A module may write to its input, which autograd allows only in a copy.
        copies = (tensor.clone() if tensor.requires_grad else tensor for tensor in inputs)
        arguments, options = map_leaves(lambda _: next(copies), x if isinstance(x, list) else [x]), {}
        if self._needs_mask(len(arguments), arrays[0], isinstance(members[0], Sequences)):
            is_ragged = isinstance(members[0], Sequences)
            real = groups.real_steps(members[0].lengths[rows]) if is_ragged else np.ones(arrays[0].shape[:2], bool)
            options[_MASK] = torch.tensor(real, dtype=torch.int64)
        return Call(rows, inputs, self.module(*arguments, **options))

    def _needs_mask(self, arguments: int, first: np.ndarray, is_sequences: bool) -> bool:
        """Rows of equal length get a mask too, since on Spark they may be so by chance. Images get none."""
        if not self.takes_mask:
            return False
        mask, filled = self._signature.parameters[_MASK], itertools.islice(self._signature.parameters, arguments)
        if _MASK in filled and mask.kind is not mask.KEYWORD_ONLY:
            return False
        return is_sequences or first.ndim in (2, 3) or mask.default is mask.empty

    def _float_type(self) -> type | None:
        tensors = itertools.chain(self.module.parameters(), self.module.buffers())
        return next((FLOAT_TYPES[tensor.dtype] for tensor in tensors if tensor.dtype in FLOAT_TYPES), None)

    def _culprit(self, x: Activity, rows: np.ndarray) -> checks.BadElement | None:
        """The error about a row that fails alone, found by bisection."""
        with self.quietly():
            while len(rows) > 1:
                first, second = np.array_split(rows, 2)
                rows = first if self._failure(x, first) else second
            return self._failure(x, rows)

    def _failure(self, x: Activity, rows: np.ndarray) -> checks.BadElement | None:
        """The error if these rows fail, worded for the first of them."""
        members, row, lookups = [groups.take(batch, rows[:1])[0] for batch in leaves(x)], int(rows[0]), []
        names = [f"input[{k}]" for k in range(len(members))] if isinstance(x, list) else ["input"]
        embeddings = [entry for entry in self.module.named_modules() if isinstance(entry[1], EMBEDDINGS)]
        with contextlib.ExitStack() as hooks:
            for path, part in embeddings:
                hook = part.register_forward_pre_hook(lambda *call, path=path: lookups.append((path, *call)))
                hooks.callback(hook.remove)
            try:
                self._invoke(x, rows, False)
            except INPUT_ERRORS as error:
                reason = _reason(error)
            else:
                return None
        for path, part, arguments in lookups[-1:]:
            for name, ids in zip(names, members, strict=True):
                wrong = np.argwhere((ids < 0) | (ids >= part.num_embeddings)).tolist()
                if wrong and arguments and np.array_equal(arguments[0].reshape(-1), ids.reshape(-1)):
                    expected = f"an id in 0..{part.num_embeddings - 1} for {path or 'the embedding'}"
                    return checks.BadElement(OWNER, name, (row, *wrong[0]), ids[tuple(wrong[0])], expected)
        expected = f"a row that {type(self.module).__name__} can compute, but it raised {reason}"
        if not embeddings and any(member.dtype.kind != "f" for member in members):
            expected += "; if it needs floats, cast the integers or booleans"
        return checks.BadElement(OWNER, f"the shape of {names[0]}", (row,), str(members[0].shape), expected)


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.400}"


def _with_row_axis(call: Call) -> Call:
    """A module that ends in `squeeze()` drops the axis of the rows too if there is only one."""
    if len(call.inputs[0]) != 1:
        return call
    return call._replace(output=map_leaves(lambda y: y if y.shape[:1] == (1,) else y[None], call.output))


@contextlib.contextmanager
def forward_replaced(parts: list[torch.nn.Module], forward: Callable[..., object]) -> Iterator[None]:
    """In the block, these parts call `forward(part, ...)` in place of their own."""
    before = [vars(part).get("forward") for part in parts]
    try:
        for part in parts:
            vars(part)["forward"] = functools.partial(forward, part)
        yield
    finally:
        for part, earlier in zip(parts, before, strict=True):
            del vars(part)["forward"]
            vars(part).update({"forward": earlier} if earlier else {})


def _as_tensor(array: np.ndarray, float_type: type | None, requires_grad: bool) -> torch.Tensor:
    """A copy, so that the caller's array is never written to."""
    if array.dtype.kind != "f":
        return torch.from_numpy(array.astype(np.int64))
    dtype = float_type or np.promote_types(array.dtype, np.float32)
    return torch.from_numpy(array.astype(dtype)).requires_grad_(requires_grad)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """An output in float32, float64 or int64. It may share the tensor's memory."""
    if tensor.dtype not in FLOAT_TYPES:
        tensor = tensor.float() if tensor.is_floating_point() else tensor.long()
    return tensor.detach().contiguous().numpy()


def _field_names(result: object) -> list[str]:
    """Of a dict, Hugging Face's `ModelOutput`, a named tuple or a dataclass: the fields that are set."""
    if isinstance(result, Mapping):
        return [name for name, value in result.items() if value is not None]
    if torch.is_tensor(result):
        return []
    names = getattr(result, "_fields", None) or getattr(result, "__dict__", ())
    return [name for name in names if getattr(result, name) is not None]


def _field(result: Any, field: str | int) -> object:
    names = _field_names(result)
    if field in names:
        return result[field] if isinstance(result, Mapping) else getattr(result, str(field))
    members = list(result) if isinstance(result, tuple | list) else [_field(result, name) for name in names]
    if isinstance(field, int) and -len(members) <= field < len(members):
        return members[field]
    expected = f"one of {names}" if names else f"a position below {len(members)}" if members else "None"
    raise ValueError(
        f"{OWNER}: output is {field!r}, expected {expected}, as the module returns a {type(result).__name__}"
    )


def _without_none(tree: object) -> Any:
    return [_without_none(member) for member in tree if member is not None] if isinstance(tree, list | tuple) else tree
