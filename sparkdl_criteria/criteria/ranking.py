"""Criteria that want a positive example to rank above a negative one, and so need no target."""

from sparkdl_criteria.backend.simd.vector_math import ONE, ZERO, exp_nonpositive, log1p_of_fraction
from sparkdl_criteria.backend.thread_pool import ParallelKernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.criteria.engine import triplets
from sparkdl_criteria.criteria.engine.pointwise import PointwiseCriterion
from sparkdl_criteria.criteria.engine.rowwise import RowCriterion


class BPRCriterion(PointwiseCriterion):
    """Bayesian personalised ranking: -log(sigmoid(positive - negative)), averaged over all pairs. Not in BigDL.

    The input is the list [positive, negative] of two arrays of scores in one shape. The target may be None, and is read
    only by a mask.

    Parameters
    ----------
    size_average : bool, default True
        Whether to divide the sum by the number of pairs.

    Examples
    --------
    >>> loss, grad = sdc.BPRCriterion().forward_backward([np.array([2.0]), np.array([2.0])], None)
    >>> round(loss, 4), grad  # log 2
    (0.6931, [array([-0.5]), array([0.5])])
    """

    _input_names, _target_counts = ("positive", "negative"), (0,)

    @staticmethod
    def formula(positive: float, negative: float) -> tuple[float, float, float]:
        lead = positive - negative
        odds = exp_nonpositive(-abs(lead))
        grad = (ONE if lead < ZERO else odds) / (ONE + odds)
        return (-lead if lead < ZERO else ZERO) + log1p_of_fraction(odds), -grad, grad


class TripletMarginCriterion(RowCriterion):
    """max(0, d(anchor, positive) - d(anchor, negative) + margin), averaged over the triplets. Not in BigDL.

    The input is the list [anchor, positive, negative] of three arrays in one shape, and d(a, b) is the p-norm of
    a - b + eps along the last axis. A vector is one sample. The target may be None, and is read only by a mask. At the
    hinge the derivative is 0.

    Parameters
    ----------
    margin : float, default 1
        How much further than the positive the negative must be to cost nothing.
    p : float, default 2
        The degree of the norm. It may be infinite.
    eps : float, default 1e-6
        Added to each difference, as in PyTorch.
    swap : bool, default False
        Whether to measure the negative from the positive, if it is nearer to that than to the anchor.
    size_average : bool, default True
        Whether to divide the sum by the number of triplets.

    Examples
    --------
    >>> anchor, positive, negative = np.array([[[0.0, 0.0]], [[3.0, 4.0]], [[0.0, 2.0]]])
    >>> round(sdc.TripletMarginCriterion().forward([anchor, positive, negative], None), 4)  # 5 - 2 + 1
    4.0
    """

    _input_names, _target_counts, _last_axis = ("anchor", "positive", "negative"), (0,), True

    def __init__(
        self, margin: float = 1.0, p: float = 2.0, eps: float = 1e-6, swap: bool = False, size_average: bool = True
    ) -> None:
        super().__init__(size_average)
        self.margin = checks.real_number(self._name, "margin", margin, "[0, inf)")
        self.p = checks.real_number(self._name, "p", p, "(0, inf]")
        self.eps = checks.real_number(self._name, "eps", eps, "[0, inf)")
        self.swap = checks.flag(self._name, "swap", swap)

    formula = staticmethod(triplets.formula_for_p_2)
    _formula_for_any_p = staticmethod(triplets.formula_for_any_p)

    def _kernel_across_rows(self, size: int) -> ParallelKernel | None:
        return triplets.short_rows if self.p == 2 and size <= triplets.FEW_FEATURES else None

    def _formula_name(self, targets: int) -> str:
        return "formula" if self.p == 2 else "_formula_for_any_p"
