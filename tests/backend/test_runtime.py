"""The kernel cache and the thread pool, as seen from new processes."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import sparkdl_criteria as sdc

PACKAGE = Path(sdc.__file__).parent
#: Prints a loss of 2.5, then whether anything was compiled for it.
PROGRAM = """
from numba.core import event
import sparkdl_criteria as sdc
with event.install_recorder("numba:run_pass") as passes:
    print(sdc.MSECriterion().forward([1.0, 3.0], [0.0, 1.0]), "compiled" if passes.buffer else "loaded")
"""


def start(folder, program=PROGRAM, **variables):
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(folder / "cache"), **{k: str(v) for k, v in variables.items()}}
    return subprocess.Popen(
        [sys.executable, "-c", program], cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
    )


def finish(process):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return output.strip()


def test_importing_loads_no_spark_and_compiles_nothing(tmp_path):
    assert finish(start(tmp_path, "import sparkdl_criteria, sys; print('pyspark' in sys.modules)")) == "False"
    assert not list(tmp_path.iterdir())


def test_cold_processes_fill_the_cache_together_and_damage_is_mended(tmp_path):
    assert [finish(process)[:3] for process in [start(tmp_path) for _ in range(4)]] == ["2.5"] * 4
    assert finish(start(tmp_path)) == "2.5 loaded"
    (entry,) = (tmp_path / "cache" / "sparkdl_criteria").iterdir()
    data = entry.read_bytes()
    for damaged in (data[: len(data) // 2], data[:-50] + bytes(50)):
        entry.write_bytes(damaged)
        assert finish(start(tmp_path)) == "2.5 compiled"
    assert finish(start(tmp_path)) == "2.5 loaded"


def test_an_edit_to_a_helper_in_another_file_expires_the_cache(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    assert finish(start(tmp_path)) == "2.5 compiled"
    source = copy / "backend" / "simd" / "intrinsics.py"
    source.write_text(source.read_text().replace("builder.fadd(", "builder.fsub("))
    assert finish(start(tmp_path)) == "-2.5 compiled"


def test_from_a_zip_with_no_home_to_write_in(tmp_path):
    archive = shutil.make_archive(tmp_path / "package", "zip", PACKAGE.parent, PACKAGE.name)
    program = PROGRAM + "assert '.zip' in sdc.__file__"
    variables = {
        "PYTHONPATH": archive,
        "NUMBA_CACHE_DIR": "",
        "XDG_CACHE_HOME": "",
        "HOME": os.devnull,
        "TMPDIR": tmp_path,
    }
    assert [finish(start(tmp_path, program, **variables)) for _ in range(2)] == ["2.5 compiled", "2.5 loaded"]


def test_a_folder_that_others_can_write_to_is_not_trusted(tmp_path):
    (shared := tmp_path / "sparkdl_criteria_home" / "sparkdl_criteria").mkdir(parents=True)
    shared.chmod(0o777)
    assert finish(start(tmp_path, NUMBA_CACHE_DIR="", XDG_CACHE_HOME=shared.parent, TMPDIR=tmp_path)) == "2.5 compiled"
    assert not list(shared.iterdir())


def test_the_pool_survives_a_fork(tmp_path):
    """A caller without helpers does all the work itself, so the right loss alone would prove nothing."""
    program = """
import os, threading, numpy as np, sparkdl_criteria as sdc
from sparkdl_criteria.backend.parallel import parallel_for
sdc.set_num_threads(2)

def run():
    loss = sdc.MSECriterion().forward(np.full(2**20, 2.0), np.zeros(2**20))
    alive, barrier = threading.active_count(), threading.Barrier(2, timeout=30)
    met = []
    parallel_for(lambda *_: met.append(barrier.wait()), 2, 2)
    print(loss, alive, sorted(met), flush=True)

run()
if os.fork():
    os.wait()
run()
"""
    assert finish(start(tmp_path, program)).splitlines() == ["4.0 2 [0, 1]"] * 3


def test_masks_and_streams_on_the_plainest_processor():
    tests = [
        Path(__file__).parents[1] / "criteria" / "test_criteria.py::test_cross_entropy_for_any_row_length",
        Path(__file__).parent / "test_large_results.py::test_activations",
    ]
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic"}
    subprocess.run([sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *tests], env=environment, check=True)


def test_callers_on_several_threads_share_the_helpers(rng):
    x, y = rng.standard_normal((8, 3000, 50)), rng.integers(1, 51, (8, 3000))
    criterion = sdc.CrossEntropyCriterion()
    sdc.set_num_threads(1)
    alone = [criterion.forward_backward(*batch) for batch in zip(x, y, strict=True)]
    sdc.set_num_threads(5)
    with ThreadPoolExecutor(3) as pool:
        for k, (loss, gradient) in enumerate(
            pool.map(lambda k: criterion.forward_backward(x[k % 8], y[k % 8]), range(200))
        ):
            assert loss == alone[k % 8][0]
            assert np.array_equal(gradient, alone[k % 8][1])


def test_the_first_fault_is_reported_whichever_thread_meets_one():
    class Picky(sdc.PointwiseCriterion):
        @staticmethod
        def formula(x, y):
            if x < 0:
                raise ValueError("below 0")
            if x > 9:
                raise ValueError("above 9")
            return x, y

    x = np.ones(2**20)
    x[[400_000, 530_000, -1]] = 10, -1, -1
    for _ in range(20):
        with pytest.raises(ValueError, match="above 9"):
            Picky().forward(x, x)
        with pytest.raises(ValueError, match=r"target\[400000\] is 10"):
            sdc.ClassNLLCriterion().forward(np.zeros((len(x), 1)), x)
    assert Picky().forward(abs(x) % 9, x) == 1


def test_kernels_run_while_python_shuts_down(tmp_path):
    program = """
import atexit, numpy as np, sparkdl_criteria as sdc
sdc.set_num_threads(2)
x, mse = np.ones((2**17, 2)), sdc.MSECriterion()
run = lambda: print(mse.forward(x, 2 * x), sdc.TimeDistributedCriterion(mse, fused=False).forward(x, 2 * x))
run()
atexit.register(run)
"""
    assert finish(start(tmp_path, program)).split() == ["1.0", "2.0"] * 2
