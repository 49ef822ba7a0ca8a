"""When a run ends early, and which epoch was its best. Both follow from the history alone."""

import math
from typing import Any, NamedTuple

from sparkdl_criteria.core import checks
from sparkdl_criteria.metrics.base import Metric

#: A record for each epoch. All entries are numbers, but for a metric whose value is an array or a dict.
History = list[dict[str, Any]]


class Stopping(NamedTuple):
    """The arguments of `fit` that read the results of validation."""

    patience: int | None = None
    min_delta: float = 0.0
    keep_best: bool = False
    #: The name of a metric, or "loss".
    monitor: str = "loss"
    higher_is_better: bool = False

    @classmethod
    def checked(
        cls,
        patience: int | None,
        min_delta: float,
        keep_best: bool | None,
        validates: bool,
        metrics: dict[str, Metric],
        monitor: str | None,
    ) -> "Stopping":
        """Check a user's arguments. `validates` says whether the run has validation data."""
        stopping = cls(
            None if patience is None else checks.whole_number("fit", "patience", patience),
            checks.real_number("fit", "min_delta", min_delta, "[0, inf)"),
            patience is not None if keep_best is None else checks.flag("fit", "keep_best", keep_best),
        )
        if metrics and not validates:
            raise ValueError("fit: metrics are counted on held-out rows; pass a DataFrame of them as validation")
        if monitor is not None and monitor != "loss":
            if not isinstance(monitor, str) or monitor not in metrics:
                raise ValueError(
                    f"fit: monitor is {monitor!r:.60}, expected 'loss' or a name in metrics, which has {list(metrics)}"
                )
            if (higher_is_better := metrics[monitor].higher_is_better) is None:
                raise ValueError(
                    f"fit: monitor is {metrics[monitor]!r:.60}, whose value is not one number; choose another"
                )
            stopping = stopping._replace(monitor=monitor, higher_is_better=higher_is_better)
        if not validates and (stopping.patience or stopping.keep_best):
            name = "patience" if stopping.patience else "keep_best"
            raise ValueError(f"fit: {name} needs a validation loss; pass a DataFrame of held-out rows as validation")
        if stopping.min_delta and not stopping.patience:
            raise ValueError(f"fit: min_delta is {min_delta}, but only patience reads it; pass patience too")
        return stopping

    def last_epoch(self, history: History) -> int | None:
        """The epoch that ends the run: the first after `patience` in a row without a gain above `min_delta`."""
        lowest, reached = math.inf, 0
        for epoch, cost in enumerate(self._costs(history) if self.patience else [], 1):
            if cost < lowest - self.min_delta:
                lowest, reached = cost, epoch
            elif epoch - reached == self.patience:
                return epoch
        return None

    def best_epoch(self, history: History) -> int | None:
        """The first epoch with the best monitored value, if any has a finite one."""
        costs = [(cost, epoch) for epoch, cost in enumerate(self._costs(history), 1) if math.isfinite(cost)]
        return min(costs, default=(0, None))[1]

    def _costs(self, history: History) -> list[float]:
        """The monitored value of each epoch, with the sign that makes lower better."""
        sign = -1 if self.higher_is_better else 1
        return [sign * record.get(f"validation_{self.monitor}", math.nan) for record in history]
