"""The flags of `doctor`."""

import typer

from sparkdl_criteria.apps import doctor as diagnostics
from sparkdl_criteria.apps import flags
from sparkdl_criteria.apps.commands.shared import spark_session


def doctor(
    context: typer.Context, config: flags.Config = None, master: flags.Master = None, conf: flags.Conf = None
) -> None:
    """Check the driver and each executor.

    It shows versions, cores, vector instructions and the kernel cache, and fails if something is missing.
    """
    driver = diagnostics.show_driver()
    with spark_session(context) as spark:
        faults = diagnostics.show_executors(spark, driver)
    if faults:
        raise OSError(f"doctor: {faults[0]}" + f" (and {len(faults) - 1} more faults above)" * (len(faults) > 1))
    print("\nNo fault was found")
