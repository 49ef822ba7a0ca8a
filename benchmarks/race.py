"""Fair timing: one allocator setting for every side, interleaved rounds, and medians with their spread."""

import importlib.metadata
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

# Without these, glibc returns each large buffer to the system, and the side that allocates most pays in page faults.
# The first two hold only for the main arena, and JAX allocates on other threads.
_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34), "MALLOC_ARENA_MAX": "1"}
# PyTorch's idle threads spin for a while after a call, and would take a core from whoever runs next.
_SETTLE_SECONDS = 0.05


def restart_with_fair_allocator() -> None:
    """glibc reads its settings when a process starts, so start again if they are missing."""
    if any(os.environ.get(name) != value for name, value in _ALLOCATOR.items()):
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **_ALLOCATOR})


def race(
    sides: dict[str, Callable[[], object]], rounds: int = 9, seconds: float = 0.1, settle: float = _SETTLE_SECONDS
) -> dict[str, list[float]]:
    """Seconds per call for each side, once a round. A round's figure is the median of calls that fill `seconds`."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, call in sides.items():
            time.sleep(settle)
            calls, end = [], time.perf_counter() + seconds
            while (start := time.perf_counter()) < end or len(calls) < 2:
                call()
                calls.append(time.perf_counter() - start)
            times[name].append(statistics.median(calls[1:]))  # The first call brings the data back into the cache.
    return times


def ratio(numerators: list[float], denominators: list[float]) -> str:
    """The median of the rounds' ratios, then the lowest and the highest."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def machine(*packages: str) -> str:
    """The processor and the versions that a figure belongs to."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())
    installed = {found.name.replace("_", "-"): found.version for found in importlib.metadata.distributions()}
    wanted = ("numba", "torch", "pyspark", *packages)
    versions = ", ".join(f"{package} {installed[package]}" for package in wanted if package in installed)
    return f"{name}, {os.cpu_count()} cores; Python {platform.python_version()}, {versions}"
