"""A run's losses, metrics, learning rate and speed as TensorBoard logs."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from sparkdl_criteria.core.files import local_path
from sparkdl_criteria.training.loop import Progress


class TensorBoardWriter:
    """Writes the logs on the driver, as the first worker's reports arrive."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        path = local_path("fit", folder)
        try:
            from tensorboardX import SummaryWriter
        except ModuleNotFoundError:
            raise ModuleNotFoundError("fit: TensorBoard logs need a library; pip install tensorboardX") from None
        self._writer, self._written = SummaryWriter(str(path), flush_secs=5), set[tuple[str, float]]()

    def stepped(self, state: Progress) -> None:
        """Log a step."""
        self._add("step/loss_of_epoch_so_far", state.loss, state.step)
        if state.timed:
            self._add("step/targets_per_second", state.targets_per_second, state.step)
        if state.ends_epoch:
            metrics = {f"validation_{name}": value for name, value in (state.validation_metrics or {}).items()}
            self.add_epochs([state._asdict() | metrics])

    def add_epochs(self, history: Iterable[Mapping[str, Any]]) -> None:
        """Log the epochs that are not logged yet.

        Those from a checkpoint are known only when the run ends, as are all for a remote Spark Connect client.
        """
        for record in history:
            for key, value in record.items():
                if (key in ("loss", "learning_rate") or key.startswith("validation_")) and isinstance(
                    value, int | float
                ):
                    self._add(f"epoch/{key}", value, record["step"])

    def close(self) -> None:
        """Flush the log and close it."""
        self._writer.close()

    def _add(self, tag: str, value: float, step: float) -> None:
        if (tag, step) not in self._written:
            self._written.add((tag, step))
            self._writer.add_scalar(tag, value, int(step))
