"""The non-temporal stores themselves, which run here whether or not this processor gains from them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sparkdl_criteria.backend.jit import kernel
from sparkdl_criteria.backend.simd.streaming import finish_streams, stream, stream_value

pytestmark = pytest.mark.slow


@kernel
def write(values, copied, filled):
    stream(values, copied, (values,), 0)
    stream_value(0.5, filled)
    finish_streams()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_alignment_and_length(dtype):
    values = np.arange(1, 70, dtype=dtype)
    for start in range(17):
        for stop in range(start, start + len(values)):
            results, expected = np.full((2, 2, 100), -7, dtype)
            expected[0, start:stop], expected[1, start:stop] = values[: stop - start], 0.5
            write(values, results[0, start:stop], results[1, start:stop])
            assert np.array_equal(results, expected)


def test_masks_and_streams_on_the_plainest_processor():
    tests = [
        Path(__file__).parents[1] / "criteria" / "test_criteria.py::test_cross_entropy_for_any_row_length",
        Path(__file__).parent / "test_large_results.py::test_activations",
    ]
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic"}
    subprocess.run([sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *tests], env=environment, check=True)
