"""`TorchModule`. This file loads without PyTorch."""

import copy
import sys
from typing import TYPE_CHECKING, Any

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.parameter import Buffer
from sparkdl_criteria.core.tables import Activity, leaves
from sparkdl_criteria.interop.api import require
from sparkdl_criteria.layers.base import WRAPPERS, Layer

if TYPE_CHECKING:
    import torch

    from sparkdl_criteria.interop.module.runner import Runner, Saved


class TorchModule(Layer):
    """A `torch.nn.Module` as a layer. Wherever a layer is expected, a bare module is wrapped in one for you.

    Nothing is copied: the layer's weights, gradients and training mode are the module's, and `requires_grad=False`
    means frozen. `fit`, `predict` and `evaluate` work on a copy, as they do with any layer.

    The members of a table become positional arguments: integers as int64, and floats in the type of the module's
    weights. `Sequences` are run in groups of similar length. If `forward` has an argument `attention_mask`, a group is
    padded on the right, and the mask has 1 for the real steps of the first input. Otherwise only rows of equal length
    share a call. Either way each row gets the output that it has alone.

    Parameters
    ----------
    module : torch.nn.Module
        On the CPU, in float32 or float64. Axis 0 of its inputs and outputs counts the rows.
    output : str, int or a list of them, optional
        The field or position of the output in what `forward` returns. A list gives a table. By default a result with
        fields gives its `logits`, or else its `last_hidden_state`, and a tuple gives a table.
    per_step : bool, optional
        Whether the output has a row for each step of a sequence, and so becomes `Sequences`. By default a trial tells.

    Attributes
    ----------
    module : torch.nn.Module
        The module. In the model that `fit` returns it is the trained copy.

    Examples
    --------
    >>> import torch
    >>> layer = sdc.TorchModule(torch.nn.GRU(3, 8, batch_first=True), output=0)
    >>> y = layer.forward(sdc.Sequences(np.ones((7, 3)), [5, 2]))
    >>> y.values.shape, y.lengths.tolist()
    ((7, 8), [5, 2])
    """

    _takes_tables = True
    _runs_user_code = True
    _runner: "Runner | None" = None

    def __init__(
        self, module: "torch.nn.Module", output: str | int | list[str | int] | None = None, per_step: bool | None = None
    ) -> None:
        require(self._name, "torch")
        if not _is_module(module):
            raise TypeError(f"{self._name}: module is {module!r:.80}, expected an instance of torch.nn.Module")
        if output is not None and not (leaves(output) and all(type(field) in (str, int) for field in leaves(output))):
            raise TypeError(f"{self._name}: output is {output!r:.60}, expected a name, a position or a list of them")
        _check_module(self._name, module)
        self.module, self.output = module, output
        self.per_step = None if per_step is None else checks.flag(self._name, "per_step", per_step)
        self._in_eval_mode = {path for path, part in module.named_modules() if module.training and not part.training}
        self._local_state()

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._stored_options().items() if value is not None)
        return f"{type(self).__name__}({type(self.module).__name__}(...){options})"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_runner": None}

    def __deepcopy__(self, memo: dict[int, object]) -> "TorchModule":
        # PyTorch refuses to copy a tensor with a history, such as the weight that the older `weight_norm` computes.
        for part in self.module.modules():
            for tensor in leaves([*vars(part).values(), *part._buffers.values()]):
                if isinstance(tensor, sys.modules["torch"].Tensor) and not tensor.is_leaf:
                    memo.setdefault(id(tensor), tensor.detach().clone())
        memo[id(self)] = copied = object.__new__(type(self))
        try:
            vars(copied).update(copy.deepcopy(self.__getstate__(), memo))
        except (TypeError, RuntimeError) as error:
            raise TypeError(
                f"{self._name}: the module cannot be copied ({error}); remove that attribute, or create it in forward"
            ) from error
        return copied

    @property
    def _training(self) -> bool:
        return self.module.training

    @_training.setter
    def _training(self, is_training: bool) -> None:
        self.module.train(is_training)
        for path, part in self.module.named_modules() if is_training and self._in_eval_mode else ():
            # Only a frozen part was surely meant to stay so: `from_pretrained` leaves any model in that mode.
            if path in self._in_eval_mode and {tensor.requires_grad for tensor in part.parameters()} == {False}:
                part.eval()

    def _local_state(self) -> dict[str, Buffer]:
        from sparkdl_criteria.interop.module.state import state_of

        # Found anew, since the user may change the module. Kept, since optimizers go by these objects.
        self._state = state_of(self.module)
        return self._state

    def _stored_options(self) -> dict[str, Any]:
        return {"output": self.output, "per_step": self.per_step}

    def _foreign_code(self) -> str:
        # A module's whole repr may hold the address of a function, so only classes and plain settings count.
        return repr([(type(part).__name__, _plain_settings(part)) for part in self.module.modules()])

    def _current_runner(self) -> "Runner":
        from sparkdl_criteria.interop.module.runner import Runner

        if self._runner is None or self._runner.settings != (self.module, self.output, self.per_step):
            self._runner = Runner(self.module, self.output, self.per_step)
        return self._runner

    def _forward(self, x: Activity, context: Context) -> "tuple[Activity, Saved]":
        return self._current_runner().forward(x, context)

    def _backward(self, x: Activity, saved: "Saved", grad_output: Activity, needs_input_grad: bool) -> Any:
        return self._current_runner().backward(x, saved, grad_output, needs_input_grad)


def _check_module(owner: str, module: "torch.nn.Module") -> None:
    """Refuse what would fail only on the workers, or mix the rows."""
    if _reads_time_first(module):
        raise ValueError(
            f"{owner}: this {type(module).__name__} reads axis 0 as time, which would mix the rows; "
            "make it with batch_first=True"
        )
    for part in module.modules():
        name, config = type(part).__name__, getattr(part, "config", None)
        if isinstance(part, sys.modules["torch"].jit.ScriptModule):
            raise TypeError(
                f"{owner}: TorchScript cannot be sent to the workers; pass the module that it was made from"
            )
        if name.endswith("ForSequenceClassification") and getattr(config, "pad_token_id", 0) is None:
            raise ValueError(
                f"{owner}: this {name} has no padding token, without which it takes only one row at a time; "
                "set its config.pad_token_id, for example to config.eos_token_id"
            )


def _reads_time_first(module: "torch.nn.Module") -> bool:
    """A user's class may swap the axes for its parts, but PyTorch's own do not."""
    is_stock = type(module).__module__.startswith("torch.nn.")
    return is_stock and (
        getattr(module, "batch_first", True) is False or any(map(_reads_time_first, module.children()))
    )


def _plain_settings(module: "torch.nn.Module") -> list[tuple[str, object]]:
    """Its public numbers, strings and tuples of them, apart from its mode and the place that it was loaded from."""
    return sorted(
        (name, value)
        for name, value in vars(module).items()
        if name[0] != "_" and name not in ("training", "name_or_path")
        if all(isinstance(item, int | float | str) for item in (value if isinstance(value, tuple) else [value]))
    )


def _is_module(value: object) -> bool:
    return "torch" in sys.modules and isinstance(
        value, getattr(getattr(sys.modules["torch"], "nn", None), "Module", ())
    )


WRAPPERS.append(lambda value: TorchModule(value) if _is_module(value) else None)
