"""Times all kernels: forward and backward through the public API, in float32, beside each peer and a memory copy.

Usage: python benchmarks/single_kernels.py --help
"""

import itertools
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import race
import typer

ROUNDS, SECONDS = 5, 0.015


def measure(threads: int, only: str, eager_only: bool, out: Path) -> None:
    """Run in a separate process, because JAX takes as many threads as there are cores when it starts."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    import criterion_cases
    import layer_cases
    import numpy as np
    import sides
    import torch
    import torch._inductor.config

    import sparkdl_criteria as sdc

    sdc.set_num_threads(threads)
    torch.set_num_threads(threads)
    torch._inductor.config.cpp.dynamic_threads = True  # So that both thread counts can use one compilation.
    pool = ThreadPoolExecutor(threads)
    for case in itertools.chain(criterion_cases.cases(), layer_cases.cases()):
        if not re.search(only, title := f"{case.name} {'x'.join(map(str, case.shape))} {case.size} {case.group}"):
            continue
        makers, size = case.sides()
        calls = {name: make() for name, make in makers.items() if not eager_only or name in (sides.OURS, sides.EAGER)}
        ours = calls[sides.OURS]()
        wrong = [name for name, call in list(calls.items())[1:] if not sides.are_equal(ours, call)]
        if sides.EAGER in wrong:
            raise SystemExit(f"{title}: our result is not that of PyTorch")
        calls = {name: call for name, call in calls.items() if name not in wrong}
        # Waking a thread takes longer than a smaller copy.
        parts = threads if case.size == sides.LARGE else 1
        halves = np.ones((2, parts, size // 2 // parts), np.uint8)
        calls["copy"] = lambda halves=halves: list((pool.map if len(halves[0]) > 1 else map)(np.copyto, *halves))
        times = race.race(calls, ROUNDS, SECONDS, settle=0.01 * (threads > 1))
        with out.open("a") as file:
            print(
                json.dumps({**case._replace(sides=None)._asdict(), "threads": threads, "times": times, "wrong": wrong}),
                file=file,
            )
        ratios = "  ".join(f"{name} {race.ratio(t, times[sides.OURS])[:5]}" for name, t in list(times.items())[1:])
        print(f"{threads} {title:66} {1e3 * np.median(times[sides.OURS]):8.3f} ms  {ratios}", flush=True)


def main(
    only: Annotated[str, typer.Option(help="A regular expression for a case's name, shape, size or group.")] = "",
    threads: Annotated[list[int], typer.Option()] = [1, 2],  # noqa: B006
    eager_only: Annotated[bool, typer.Option(help="Leave out the peers that must be compiled.")] = False,
    out: Annotated[Path, typer.Option(help="Gets every round's times, for benchmarks/table.py.")] = Path(
        "out/race.jsonl"
    ),
    append: Annotated[
        bool, typer.Option(help="Keep what --out holds. Of two times of a case, the later counts.")
    ] = False,
    inner: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    if inner:
        return measure(threads[-1], only, eager_only, out)
    out.parent.mkdir(parents=True, exist_ok=True)
    if not append:
        out.write_text(json.dumps({"machine": race.machine("jax")}) + "\n")
    for count in threads:
        subprocess.run([sys.executable, *sys.argv, "--inner", "--threads", str(count)], check=True)
    return None


if __name__ == "__main__":
    race.restart_with_fair_allocator()
    typer.run(main)
