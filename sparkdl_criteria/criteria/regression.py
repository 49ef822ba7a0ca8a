"""Criteria for real-valued targets."""

from sparkdl_criteria.criteria.pointwise import PointwiseCriterion


class MSECriterion(PointwiseCriterion):
    """(x - y)², averaged over all elements, or summed if `size_average` is false. Input and target share a shape."""

    def __init__(self, *, size_average: bool = True) -> None:
        super().__init__(size_average)

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        error = x - y
        return error * error, error + error
