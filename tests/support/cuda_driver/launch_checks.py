"""What the stand-in driver must see of our launches. tests/criteria/test_cuda_driver.py runs this file."""

import ctypes
import gc
import json
import os
import struct
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from criterion_records import RECORDS
from numba import cuda

import sparkdl_criteria as sdc
from sparkdl_criteria.backend.cuda import arrays
from sparkdl_criteria.criteria.engine.base import bind
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.cuda import kernels, tiles

LOG = Path(os.environ["STAND_IN_LOG"])
LEGACY_STREAM = 1
MSE, CROSS_ENTROPY = sdc.MSECriterion(), sdc.CrossEntropyCriterion()


class Array(NamedTuple):
    """An array argument, which does not keep its memory alive."""

    address: int
    dtype: np.dtype
    shape: tuple
    strides: tuple

    def parameters(self):
        """numba's layout: two unused pointers, size, item size, data, shape and strides."""
        return [0, 0, int(np.prod(self.shape)), self.dtype.itemsize, self.address, *self.shape, *self.strides]

    def span(self):
        offsets = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        first, last = sum(min(offset, 0) for offset in offsets), sum(max(offset, 0) for offset in offsets)
        return self.address + first, self.address + last + self.dtype.itemsize


def flattened(value):
    if isinstance(value, tuple):
        return [leaf for member in value for leaf in flattened(member)]
    if cuda.is_cuda_array(value):
        return [Array(address(value), value.dtype, value.shape, value.strides)]
    return [np.asarray(value)[()]]


def as_parameters(arguments):
    """[size, bits] of each, as the stand-in records them."""
    arrays_spread = [map(np.int64, leaf.parameters()) if isinstance(leaf, Array) else [leaf] for leaf in arguments]
    return [[n.nbytes, int.from_bytes(n.tobytes(), "little")] for numbers in arrays_spread for n in numbers]


def address(array):
    return array.__cuda_array_interface__["data"][0]


def handle(stream):
    return int(stream.handle)


class Driver:
    """The calls that the stand-in has recorded. Each launch is checked against what `Device.launch` was asked for."""

    def __init__(self):
        #: No kernel runs, so a test puts here what each `add_segments` in turn is to leave in its result.
        self.sums = []
        self._calls, self._allocations, self._types = [], {}, {}
        self._log = LOG.open("a+")
        self._log.seek(0)

    def during(self, function, *arguments):
        """The result of a call, and what it asked of the driver."""
        start = len(self.calls())
        return function(*arguments), self.calls()[start:]

    def calls(self):
        for line in self._log.readlines():
            self._calls.append(call := SimpleNamespace(**json.loads(line)))
            assert call.call != "refusal", line
            if call.call == "allocate":
                self._allocations[call.address] = call
            elif call.call == "free":
                del self._allocations[call.address]
        return self._calls

    def bytes_in_use(self):
        gc.collect()
        self.calls()
        return sum(allocation.size for allocation in self._allocations.values())

    def checking(self, launch):
        def checked_launch(device, kernel, threads, *arguments, **options):
            _, calls = self.during(lambda: launch(device, kernel, threads, *arguments, **options))
            (call,) = only("launch", calls)
            call.function, call.arguments = kernel, flattened(arguments)
            self._check(call, threads)
            if kernel is tiles.add_segments and self.sums:
                sums, out = np.array(self.sums.pop(0), np.float64), call.arguments[-1]
                assert out.shape == sums.shape
                ctypes.memmove(out.address, sums.ctypes.data, sums.nbytes)

        return checked_launch

    def _check(self, launch, threads):
        assert launch.parameters == as_parameters(launch.arguments)
        assert launch.grid * launch.block >= threads
        assert launch.shared >= 8 * launch.block, "group_reduce has a float64 for each thread"
        assert 0 < launch.registers <= 64, "any kernel may get a block of 1,024"
        # The parameters alone cannot tell that a kernel was compiled for other elements.
        types = [argument.dtype for argument in launch.arguments]
        assert self._types.setdefault(launch.kernel, types) == types
        for array in launch.arguments:
            if isinstance(array, Array) and all(array.shape):
                low, high = array.span()
                holders = [a for a in self._allocations.values() if a.address <= low and high <= a.address + a.size]
                assert [holder.gpu for holder in holders] == [launch.gpu]


def only(kind, calls):
    return [call for call in calls if call.call == kind]


def assert_finished(calls, stream=LEGACY_STREAM):
    """All work went to one stream, and the last of it was waited for."""
    work = [call for call in calls if call.call in ("upload", "launch", "download", "wait")]
    assert only("launch", work)
    assert {call.stream for call in work if call.call != "wait"} == {stream}
    assert (work[-1].call, work[-1].stream) == ("wait", stream)


@pytest.fixture(scope="module")
def driver():
    driver = Driver()
    assert [gpu.name for gpu in cuda.gpus] == ["stand-in"] * 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays.Device, "launch", driver.checking(arrays.Device.launch))
        yield driver


def ones(*shape, stream=0):
    return cuda.to_device(np.ones(shape, np.float32), stream)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "name", ["mse", "abs", "smooth-l1", "nll", "smoothed", "cross-entropy-from-0", "volumetric", "mask", "mask-nan"]
)
def test_each_kernel_is_loaded_once_and_nothing_leaks(name, dtype, driver, rng):
    criterion, (x, y) = RECORDS[name].criterion, RECORDS[name].sample(rng, 5)
    x, y = cuda.to_device(x.astype(dtype)), cuda.to_device(y)
    assert_finished(driver.during(criterion.forward_backward, x, y)[1])
    in_use, calls = driver.bytes_in_use(), driver.during(criterion.forward_backward, x, y)[1]
    assert not only("load", calls)
    assert len(only("launch", calls)) <= 5
    assert len(only("wait", calls)) <= 2
    assert driver.bytes_in_use() == in_use


def test_the_loss_comes_from_the_gpu_and_the_divisor_goes_there(driver):
    x = ones(4, 3)
    driver.sums = [[4, 4], [10, 0]]  # The divisor and the count, then the sum.
    (loss, gradient), calls = driver.during(CROSS_ENTROPY.forward_backward, x, [3, 1, 2, 2])
    assert (loss, gradient.shape, gradient.dtype) == (2.5, (4, 3), np.float32)
    parameters = only("launch", calls)[2].parameters
    for bits in (address(x), address(gradient), *struct.unpack("Q", struct.pack("d", 1 / 4))):
        assert [8, bits] in parameters
    assert [call.size for call in only("upload", calls)] == [4 * 8], "the labels alone"
    assert [call.size for call in only("download", calls)] == [16, 16], "the sums alone"


def test_each_time_step_gets_its_own_sums(driver):
    criterion = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion([1, 2, 3]))
    driver.sums = [[2, 4, 2, 2], [6, 4, 0, 0]]
    assert criterion.totals(ones(2, 2, 3), [[1, 2], [1, 2]]).per_step == [(3, 2), (1, 2)]


def test_an_upload_has_the_bytes_of_the_array(driver):
    device, values = arrays.Device("test", None), np.arange(12, dtype=np.int32).reshape(3, 4)
    vector = device.upload(values)
    assert ctypes.string_at(address(vector), values.nbytes) == values.tobytes()
    np.testing.assert_array_equal(device.download(vector), values.ravel(), strict=True)


@pytest.mark.parametrize("size", [1, 4097, 5_000_001])
def test_the_tiles_cover_the_batch(size, driver):
    x = cuda.device_array(size, np.float32)
    first, second = only("launch", driver.during(MSE.forward, x, x)[1])
    samples, width, tiles_per_sample, tile_length, lanes = (bits for _, bits in first.parameters[:5])
    assert samples * width == size
    assert tiles_per_sample * tile_length >= width
    assert first.grid * first.block >= samples * tiles_per_sample * lanes
    assert first.block % lanes == 0
    assert second.arguments[-2].shape == (2 * samples * tiles_per_sample,)


@pytest.mark.parametrize(("classes", "block", "rows_per_block"), [(64, 256, 16), (2048, 512, 1), (32_001, 1024, 1)])
def test_a_group_of_threads_for_each_row(classes, block, rows_per_block, driver):
    x = cuda.device_array((3001, classes), np.float32)
    launches = only("launch", driver.during(CROSS_ENTROPY.forward, x, np.ones(3001, np.int64))[1])
    (launch,) = (launch for launch in launches if launch.function is kernels.cross_entropy[1])
    assert (launch.grid, launch.block) == (-(-3001 // rows_per_block), block)


def test_a_bad_label_is_looked_for_before_any_is_used(driver):
    driver.sums = [[np.nan, 2]]
    launches = only("launch", driver.during(CROSS_ENTROPY.forward, ones(2, 3), [1, 9])[1])
    assert [launch.function for launch in launches[:3]] == [
        kernels.count_labels,
        tiles.add_segments,
        kernels.find_bad_label,
    ]


def test_strided_arrays_are_copied_on_the_gpu(driver):
    wide, out = ones(4, 10), ones(4, 10)
    _, calls = driver.during(MSE.forward_backward, wide[:, 1::2], ones(4, 5), out[:, ::2])
    first, *_, last = only("launch", calls)
    assert first.function is last.function is arrays.copy
    assert first.arguments[0] == (address(wide) + 4, np.float32, (4, 5), (40, 8))
    assert last.arguments[1] == (address(out), np.float32, (4, 5), (40, 8))
    assert_finished(calls)


def test_work_goes_to_the_stream_of_the_input(driver):
    stream = cuda.stream()
    x = ones(4, 3, stream=stream)
    foreign = SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__)
    assert_finished(driver.during(CROSS_ENTROPY.forward_backward, x, [1, 2, 3, 1])[1], handle(stream))
    assert_finished(driver.during(CROSS_ENTROPY.forward_backward, foreign, [1, 2, 3, 1])[1], handle(stream))


def test_the_streams_of_other_arguments_are_waited_for(driver):
    streams = [cuda.stream() for _ in range(3)]
    _, calls = driver.during(MSE.forward_backward, *(ones(4, stream=stream) for stream in streams))
    before = calls[: calls.index(only("launch", calls)[0])]
    assert {call.stream for call in only("wait", before)} == {handle(streams[1]), handle(streams[2])}


def test_work_goes_to_the_gpu_of_the_input(driver):
    on_first = ones(4, 3)
    with cuda.gpus[1]:
        x = ones(4, 3)
    _, calls = driver.during(CROSS_ENTROPY.forward_backward, x, [1, 2, 3, 1])
    assert {call.gpu for call in only("launch", calls) + only("allocate", calls)} == {1}
    assert cuda.get_current_device().id == 0
    with pytest.raises(ValueError, match="target is on GPU 0 and the input on GPU 1"):
        MSE.forward(x, on_first)


def test_a_batch_on_the_host_goes_to_the_gpu_of_the_task(driver):
    """This is how `evaluate(device="cuda")` binds a batch."""
    x = np.ones((4, 3), np.float32)
    _, calls = driver.during(lambda: bind(MSE, x, x, BatchInfo(gpu=1)).run())
    assert_finished(calls)
    assert {call.gpu for call in only("launch", calls)} == {1}
    with pytest.raises(ValueError, match="GPU 2 is asked for, but numba finds 2"):
        bind(MSE, x, x, BatchInfo(gpu=2))


def test_the_stand_in_refuses_an_illegal_launch(driver):
    vector = ones(4)
    with pytest.raises(Exception, match="refused by the stand-in"):
        arrays.copy[128, 2048](vector, vector)
    with pytest.raises(AssertionError, match="MAX_THREADS"):
        driver.calls()
