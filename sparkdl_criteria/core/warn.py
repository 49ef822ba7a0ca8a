"""Warnings about data that gives a result, though probably not the one that the user means."""

import inspect
import warnings


def warn(message: str | Warning) -> None:
    """Issue a warning at the line of the user's code that led to it."""
    frame, level = inspect.currentframe(), 1
    while (
        frame and frame.f_back and frame.f_globals.get("__name__", "").startswith(("sparkdl_criteria.", "contextlib"))
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


class WarnOnce:
    """Warns at its first call only. A deep copy shares that state, and a copy on a worker starts anew.

    The message must not depend on the batch, so that the driver can merge those of all workers.
    """

    def __init__(self) -> None:
        self.is_due = True

    def __call__(self, message: str) -> None:
        if self.is_due:
            warn(message)
            self.is_due = False

    def __deepcopy__(self, memo: dict[int, object]) -> "WarnOnce":
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WarnOnce, ()
