"""Running a program in a new Python process that has a kernel cache of its own."""

import os
import subprocess
import sys


def start(folder, program, **variables):
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(folder / "cache"), **{k: str(v) for k, v in variables.items()}}
    return subprocess.Popen(
        [sys.executable, "-c", program], cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
    )


def finish(process):
    try:
        output = process.communicate(timeout=900)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output.strip()


def run(folder, program, **variables):
    """What the program printed."""
    return finish(start(folder, program, **variables))
