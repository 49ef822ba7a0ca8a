"""Seconds from the start of Python to a first result, with an empty kernel cache and then with that cache filled.

Usage: python benchmarks/first_call.py [ROUNDS]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import race

START = "import numpy as np, sparkdl_criteria as sdc; ones = lambda *shape: np.ones(shape, np.float32)\n"
SCRIPTS = {
    "The import alone": "",
    "`MSECriterion`": "sdc.MSECriterion().forward_backward(ones(4, 50), ones(4, 50))",
    "`CrossEntropyCriterion`, 50 classes": "sdc.CrossEntropyCriterion().forward_backward(ones(4, 50), [1] * 4)",
    "`CrossEntropyCriterion`, 5 classes": "sdc.CrossEntropyCriterion().forward_backward(ones(4, 5), [1] * 4)",
    "`SpatialCrossEntropyCriterion`": "sdc.SpatialCrossEntropyCriterion().backward(ones(1, 5, 4, 4), ones(1, 4, 4))",
}


def seconds(script: str, folder: str) -> float:
    started, settings = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": f"{folder}/cache"}
    subprocess.run([sys.executable, "-c", START + script], env=settings, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - started


def main(rounds: str = "3") -> None:
    print(f"{race.machine()}\n\n| First call | Empty cache | Filled cache |\n|---|---|---|")
    for name, script in SCRIPTS.items():
        pairs = []
        for _ in range(int(rounds)):
            with tempfile.TemporaryDirectory() as folder:
                pairs.append((seconds(script, folder), seconds(script, folder)))
        cells = (
            f"{statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})"
            for times in zip(*pairs, strict=True)
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
