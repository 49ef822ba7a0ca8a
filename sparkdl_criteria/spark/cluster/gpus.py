"""The GPU that Spark assigned to a task."""

from collections.abc import Callable

from pyspark.sql import SparkSession

from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.spark.cluster import sessions, tasks


def chooser(owner: str, spark: SparkSession, criterion: Criterion, device: str) -> Callable[[], int | None]:
    """Check `device` on the driver, which needs no GPU. Returns a function that gives a task its GPU, or None."""
    if not (isinstance(device, str) and device in ("cpu", "cuda")):
        raise ValueError(f"{owner}: device is {device!r:.60}, expected 'cpu' or 'cuda'; Spark chooses among the GPUs")
    if device == "cpu":
        return lambda: None
    criterion._require_cuda_kernels(f"{owner}: device is 'cuda'", "pass device='cpu'")
    is_local = sessions.is_local(spark)

    def assigned() -> int:
        if (resource := tasks.context().resources().get("gpu")) is None:
            if is_local:  # Local mode schedules no GPUs.
                return 0
            raise ValueError(
                f"{owner}: device is 'cuda', but Spark gave this task no GPU; set spark.executor.resource.gpu.amount, "
                "spark.task.resource.gpu.amount and a discovery script"
            )
        if not (address := resource.addresses[0]).isdecimal():
            raise ValueError(
                f"{owner}: Spark assigned the GPU {address!r}, expected a number; "
                "let the discovery script list the GPUs by their indices"
            )
        return int(address)

    return assigned
