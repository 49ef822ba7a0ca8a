"""When a run ends early, and which epoch was its best. Both follow from the history alone."""

import math
from typing import NamedTuple

from sparkdl_criteria.core import checks

History = list[dict[str, float]]


class Stopping(NamedTuple):
    """The arguments of `fit` that read the validation loss."""

    patience: int | None = None
    min_delta: float = 0.0
    keep_best: bool = False

    @classmethod
    def checked(cls, patience: int | None, min_delta: float, keep_best: bool | None, validates: bool) -> "Stopping":
        """Check a user's arguments. `validates` says whether the run has validation data."""
        stopping = cls(
            None if patience is None else checks.whole_number("fit", "patience", patience),
            checks.real_number("fit", "min_delta", min_delta, "[0, inf)"),
            patience is not None if keep_best is None else checks.flag("fit", "keep_best", keep_best),
        )
        if not validates and (stopping.patience or stopping.keep_best):
            name = "patience" if stopping.patience else "keep_best"
            raise ValueError(f"fit: {name} needs a validation loss; pass a DataFrame of held-out rows as validation")
        if stopping.min_delta and not stopping.patience:
            raise ValueError(f"fit: min_delta is {min_delta}, but only patience reads it; pass patience too")
        return stopping

    def last_epoch(self, history: History) -> int | None:
        """The epoch that ends the run: the first after `patience` in a row without a gain above `min_delta`."""
        lowest, reached = math.inf, 0
        for epoch, record in enumerate(history if self.patience else [], 1):
            if record["validation_loss"] < lowest - self.min_delta:
                lowest, reached = record["validation_loss"], epoch
            elif epoch - reached == self.patience:
                return epoch
        return None


def best_epoch(history: History) -> int | None:
    """The first epoch with the lowest validation loss, if any has a finite one."""
    losses = [(record.get("validation_loss", math.nan), epoch) for epoch, record in enumerate(history, 1)]
    return min(((loss, epoch) for loss, epoch in losses if math.isfinite(loss)), default=(0, None))[1]
