"""The thread pool: several callers, errors, forks and shutdown."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import run

import sparkdl_criteria as sdc
from sparkdl_criteria.backend import parallel


@pytest.mark.parametrize(("cores", "threads"), [(0, 1), (0.5, 1), (2.5, 3)])
def test_a_part_of_a_core_gets_a_thread(cores, threads):
    with parallel.limited_to(cores):
        assert repr(sdc.get_num_threads()) == str(threads)
    assert sdc.get_num_threads() == 2


def test_the_pool_survives_a_fork(tmp_path):
    """A caller without workers does all the work itself, so the right loss alone would prove nothing."""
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
    assert run(tmp_path, program).splitlines() == ["4.0 2 [0, 1]"] * 3


def test_callers_on_several_threads_share_the_workers(rng):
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


def test_the_first_error_is_reported_whichever_thread_meets_one():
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
    assert run(tmp_path, program).split() == ["1.0", "2.0"] * 2
