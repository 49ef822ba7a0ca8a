"""The host's time for a criterion call on a GPU, against the stand-in for the driver. It needs gcc and no GPU.

The stand-in runs no kernel and returns at once, so this is the time in Python, ours and numba's, without the driver's.
There are no results to compare: tests/criteria/test_cuda.py does that.

Usage: python benchmarks/gpu_host.py [--against ANOTHER_CHECKOUT] [--rounds 9]
"""

import argparse
import cProfile
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import race

ROOT = Path(__file__).parents[1]
CALLS_PER_ROUND = 100


def cases() -> dict[str, Callable[[], object]]:
    from numba import cuda

    import sparkdl_criteria as sdc

    x, out = (cuda.to_device(np.ones((32, 20, 100), np.float32)) for _ in range(2))
    y, labels = cuda.to_device(np.ones(x.shape, np.float32)), cuda.to_device(np.ones((32, 20), np.int64))
    rows = x.reshape(640, 100), labels.reshape(640), out.reshape(640, 100)
    weighted = sdc.CrossEntropyCriterion(np.arange(100), label_smoothing=0.1)
    batches = {
        "MSE": (sdc.MSECriterion(), x, y, out),
        "Masked MSE": (sdc.TimeDistributedMaskCriterion(sdc.MSECriterion(), np.nan), x, y, out),
        "Cross entropy": (sdc.CrossEntropyCriterion(), *rows),
        "Cross entropy, weighted and smoothed": (weighted, *rows),
        "Masked cross entropy": (sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion()), x, labels, out),
    }
    calls: dict[str, Callable[[], object]] = {}
    for name, (criterion, input, target, gradient) in batches.items():
        calls[f"{name} | forward"] = functools.partial(criterion.forward, input, target)
        calls[f"{name} | forward_backward"] = functools.partial(criterion.forward_backward, input, target)
        calls[f"{name} | with `out`"] = functools.partial(criterion.forward_backward, input, target, gradient)
    return calls


def serve() -> None:
    """Time a round of every case for each line of input, so that two checkouts can take turns."""
    calls, counts = cases(), {}
    for name, call in calls.items():
        call(), call()
        with cProfile.Profile() as profile:
            call()
        counts[name] = sum(entry.callcount for entry in profile.getstats())
    print(json.dumps(counts), flush=True)
    for _ in sys.stdin:
        times = {name: timeit.timeit(call, number=CALLS_PER_ROUND) / CALLS_PER_ROUND for name, call in calls.items()}
        print(json.dumps(times), flush=True)


def measure(checkouts: list[Path], rounds: int) -> tuple[list[Any], list[Any]]:
    """For each checkout the function calls of each case, and for each round and checkout their seconds."""
    sys.path.append(str(ROOT / "tests" / "support"))
    import stand_in_driver

    with tempfile.TemporaryDirectory() as folder:
        environment, command = stand_in_driver.build(Path(folder)), [sys.executable, __file__, "--serve"]
        workers: list[Any] = []
        counts = []
        for checkout in checkouts:
            variables = {**environment, "PYTHONPATH": str(checkout.resolve())}
            workers.append(subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            counts.append(json.loads(workers[-1].stdout.readline()))

        def one_round(worker: Any) -> dict[str, float]:
            worker.stdin.write(b"\n")
            worker.stdin.flush()
            return json.loads(worker.stdout.readline())

        times = [[one_round(worker) for worker in workers] for _ in range(rounds)]
        for worker in workers:
            worker.communicate()
    return counts, times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="a folder that holds another version of sparkdl_criteria")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve()
        return
    if options.against and not (options.against / "sparkdl_criteria").is_dir():
        parser.error(f"--against is {options.against}, which holds no sparkdl_criteria")
    counts, times = measure([ROOT, *filter(None, [options.against])], options.rounds)
    header = ["Criterion", "Call", "Function calls", "Time, µs"]
    header += ["The other's calls", "Its time, µs", "Its time over ours"] if options.against else []
    print(f"{race.machine('numba-cuda')}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name in counts[0]:
        seconds = [[turns[k][name] for turns in times] for k in range(len(counts))]
        cells = [f"{n[name]:,} | {1e6 * statistics.median(s):,.0f}" for n, s in zip(counts, seconds, strict=True)]
        cells += [race.ratio(seconds[1], seconds[0])] if options.against else []
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
