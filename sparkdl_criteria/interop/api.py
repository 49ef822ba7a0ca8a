"""The way into PyTorch, which is imported only when this way is taken."""

from typing import Any

from sparkdl_criteria.criteria.engine.base import Criterion


def as_torch_loss(criterion: Criterion) -> Any:
    """A `torch.nn.Module` that computes `criterion` on the memory of tensors, with autograd.

    The weights of a `LinearCrossEntropyCriterion` are its parameters. There are no second derivatives.
    """
    try:
        from sparkdl_criteria.interop.torch_loss import TorchLoss
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError("as_torch_loss: PyTorch is not installed; pip install torch") from None
    return TorchLoss(criterion)
