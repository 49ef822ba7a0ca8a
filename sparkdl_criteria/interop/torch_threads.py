"""Giving PyTorch the threads that our kernels have, which on Spark are the cores of the task."""

import contextlib
from collections.abc import Iterator

import torch

from sparkdl_criteria.backend.parallel import get_num_threads


@contextlib.contextmanager
def task_threads() -> Iterator[None]:
    """PyTorch has `get_num_threads()` threads in the block. Spark reuses its workers for other people's code."""
    before, wanted = torch.get_num_threads(), get_num_threads()
    if before != wanted:
        torch.set_num_threads(wanted)
    try:
        yield
    finally:
        if before != wanted:
            torch.set_num_threads(before)
