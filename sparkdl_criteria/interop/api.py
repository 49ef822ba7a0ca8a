"""The public functions that need PyTorch. Each imports it when it is called."""

import importlib
from typing import Any

from sparkdl_criteria.criteria.engine.base import Criterion

_EXTRAS = {"torch": ("PyTorch", "torch"), "transformers": ("transformers", "huggingface")}


def require(owner: str, module: str) -> None:
    """Raise the error that names the extra, if "torch" or "transformers" is not installed."""
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        name, extra = _EXTRAS[module]
        raise ModuleNotFoundError(
            f"{owner}: {name} is not installed; pip install {module}, or this package with its extra: "
            f'pip install ".[{extra}]"'
        ) from None


def as_torch_loss(criterion: Criterion) -> Any:
    """Wrap a criterion as a PyTorch loss, which works on the memory of the tensors and supports autograd.

    There are no second derivatives, and no gradient for the target.

    Parameters
    ----------
    criterion : Criterion
        The loss. Its labels still start at its `index_base`.

    Returns
    -------
    torch.nn.Module
        Called with input and target, it gives the loss as a scalar tensor. Each may be a tensor, a jagged nested tensor
        of sequences, or a list of them. The module's parameters are the criterion's weights, if it has any, as
        `LinearCrossEntropyCriterion` and `CRFCriterion` do. Give them to the optimizer with those of the model.

    Examples
    --------
    >>> import torch
    >>> x = torch.tensor([1.0, 3.0], requires_grad=True)
    >>> loss = sdc.as_torch_loss(sdc.MSECriterion())(x, torch.zeros(2))
    >>> loss.backward()
    >>> loss.item(), x.grad
    (5.0, tensor([1., 3.]))
    """
    require("as_torch_loss", "torch")
    from sparkdl_criteria.interop.torch_loss import TorchLoss

    return TorchLoss(criterion)
