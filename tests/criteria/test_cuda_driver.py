"""The launch path of the GPU's kernels, through NVIDIA's real Python packages, against a stand-in for the driver.

NVIDIA's own compiler and linker make a cubin of each kernel, and tests/support/cuda_driver/libcuda.c takes the calls
that would go to a GPU. The checks are beside it, in a process of their own, since this one has loaded the simulator.

They show that each kernel compiles to a cubin for sm_80 and is loaded once; that a launch has a legal grid, block,
register count and shared memory, and goes to the input's GPU and stream; that its arguments have the number, sizes and
bytes that the cubin declares; that arrays and copies lie in live allocations; and that a call waits once, at its end.

They do not show that a kernel computes the right values, since none runs: test_cuda.py does that in the simulator. Nor
do they show races, speed, the arrays of PyTorch and CuPy, or that the real driver behaves as the stand-in does.
"""

import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.long


def test_launches_on_a_stand_in_driver(tmp_path):
    pytest.importorskip("cuda.pathfinder", reason="It needs pip install 'numba-cuda[cu13]'.")
    if not shutil.which("gcc"):
        pytest.skip("It needs gcc; on Debian, apt-get install gcc libc6-dev.")
    import stand_in_driver

    environment = {
        **stand_in_driver.build(tmp_path),
        # numba would put off freeing, and so hide a buffer that is dropped before its launch.
        "NUMBA_CUDA_MAX_PENDING_DEALLOCS_COUNT": "0",
        "STAND_IN_LOG": str(tmp_path / "calls.jsonl"),
    }
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", stand_in_driver.FOLDER / "launch_checks.py"]
    subprocess.run(command, env=environment, check=True)
