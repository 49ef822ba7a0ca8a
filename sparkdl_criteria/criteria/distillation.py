"""Training a student on the class distribution of a teacher."""

from typing import Any

import numpy as np

from sparkdl_criteria.backend.thread_pool import ParallelKernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.tables import ActivityLike
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.domains import OutOfDomain
from sparkdl_criteria.criteria.engine.predictions import Predictions, of_distributions
from sparkdl_criteria.criteria.engine.rowwise import RowCriterion
from sparkdl_criteria.criteria.engine.soft_targets import FEW_CLASSES, one_row, short_rows


class DistillationCriterion(RowCriterion):
    """Knowledge distillation: T² KL(softmax(y / T) || softmax(x / T)), averaged over rows. Not in BigDL.

    The input holds the student's logits and the target the teacher's, in the same shape, with the classes along the
    last axis. Log-probabilities serve as logits. The teacher may rule a class out with -inf, but not all of a row.

    Parameters
    ----------
    temperature : float, default 1
        T, which softens both distributions. The factor T² keeps the size of the gradient about the same for any T.
    size_average : bool, default True
        Whether to divide the sum by the number of rows.

    Examples
    --------
    >>> loss, grad = sdc.DistillationCriterion(2.0).forward_backward([[0.0, 0.0]], [[5.0, -np.inf]])
    >>> round(loss, 4), grad  # 2² log 2
    (2.7726, array([[-1.,  1.]]))
    """

    _last_axis = True

    def __init__(self, temperature: float = 1.0, size_average: bool = True) -> None:
        super().__init__(size_average)
        self.temperature = checks.real_number(self._name, "temperature", temperature, "[1e-15, 1e15]")

    @staticmethod
    def formula(x: np.ndarray, y: np.ndarray, grad: np.ndarray, scale: float, temperature: float) -> float:
        return one_row(x, y, grad, scale, temperature)

    def _kernel_across_rows(self, size: int) -> ParallelKernel | None:
        return short_rows if size <= FEW_CLASSES else None

    def _operands(self, owner: str, input: ActivityLike, target: object, batched: bool) -> tuple[Any, Any]:
        """The kernel's vectors hold both logits in one type."""
        x, y = super()._operands(owner, input, target, batched)
        if isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and y.dtype != x.dtype:
            with np.errstate(over="ignore"):
                y = y.astype(x.dtype)
        return x, y

    def _predictions(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> Predictions:
        return of_distributions(self._name, input, target, info, "logits")

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        y = targets[0].reshape(np.atleast_1d(inputs[0]).shape)
        no_class = np.broadcast_to((y == -np.inf).all(axis=-1, keepdims=True), y.shape)
        finite = "a finite logit somewhere in its row; if such rows are padding, make -inf the padding_value"
        return [
            OutOfDomain("target", targets[0], y == np.inf, "a finite logit, or -inf for a class that is ruled out"),
            OutOfDomain("target", targets[0], no_class, f"{finite} of a TimeDistributedMaskCriterion"),
        ]
