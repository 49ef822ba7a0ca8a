"""What the stand-in driver must see of our launches. tests/criteria/test_cuda_driver.py runs this file."""

import ctypes
import gc
import json
import os
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from criterion_records import RECORDS
from numba import cuda

import sparkdl_criteria as sdc
from sparkdl_criteria.backend.cuda.device import Device, copy
from sparkdl_criteria.core.devices import DeviceArray
from sparkdl_criteria.criteria.engine.base import bind
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.cuda import kernels

LOG = Path(os.environ["STAND_IN_LOG"])
LEGACY_STREAM = 1
MSE, CROSS_ENTROPY = sdc.MSECriterion(), sdc.CrossEntropyCriterion()


def as_parameter(value):
    """[size, bits], as the stand-in records them."""
    packed = struct.pack("d" if type(value) is float else "q", getattr(value, "address", value))
    return [8, int.from_bytes(packed, "little")]


def array_parameters(start, shape, strides):
    """numba's layout for float32: two unused pointers, size, item size, data, shape and strides."""
    return [as_parameter(n) for n in (0, 0, int(np.prod(shape)), 4, start, *shape, *strides)]


def address(array):
    return array.__cuda_array_interface__["data"][0]


def handle(stream):
    return int(stream.handle)


class Driver:
    """The calls that the stand-in has recorded. Each launch is checked against what `Device.launch` was asked for."""

    def __init__(self):
        #: No kernel runs, so a test puts here what each download in turn is to find. Otherwise it finds zeros.
        self.results = []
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
        def checked_launch(device, kernel, blocks, threads, *groups):
            _, calls = self.during(launch, device, kernel, blocks, threads, *groups)
            (call,) = only("launch", calls)
            # Without the owners, so that the record keeps no memory alive.
            call.function, call.groups = kernel, [[getattr(a, "address", a) for a in group] for group in groups]
            assert (call.grid, call.block) == (max(blocks, 128), threads)
            self._check(call, [argument for group in groups for argument in group])

        return checked_launch

    def answering(self, download):
        def answered_download(device, array):
            numbers = np.full(array.size, self.results.pop(0) if self.results else 0, array.dtype)
            ctypes.memmove(array.address, numbers.ctypes.data, numbers.nbytes)
            return download(device, array)

        return answered_download

    def _check(self, launch, arguments):
        assert launch.parameters == list(map(as_parameter, arguments))
        assert launch.shared >= 8 * launch.block, "group_reduce has a float64 for each thread"
        assert 0 < launch.registers <= 64, "any kernel may get a block of 1,024"
        # The parameters alone cannot tell that a kernel was compiled for other elements.
        types = [getattr(argument, "dtype", type(argument)) for argument in arguments]
        assert self._types.setdefault(launch.kernel, types) == types
        for array in arguments:
            if isinstance(array, DeviceArray) and array.size:
                low, high = array.address, array.address + array.size * array.dtype.itemsize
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
        patch.setattr(Device, "launch", driver.checking(Device.launch))
        patch.setattr(Device, "download", driver.answering(Device.download))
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
    in_use, out = driver.bytes_in_use(), cuda.device_array_like(x)
    launches = ["launch"] * (1 if criterion.elementwise else 2)
    for call, arguments in ((criterion.forward, ()), (criterion.forward_backward, (out,)), (criterion.backward, ())):
        calls = [made.call for made in driver.during(call, x, y, *arguments)[1]]
        if call == criterion.backward:
            assert calls.pop(0) == "allocate", "the gradient"
        assert calls[calls[0] == "upload" :] == [*launches, "download", "wait"]
    del out, arguments
    assert driver.bytes_in_use() == in_use


def test_the_totals_come_from_the_gpu_in_one_copy(driver):
    x = ones(4, 3)
    driver.results = [[4, 4, 10]]  # The divisor, the count and the sum.
    (loss, gradient), calls = driver.during(CROSS_ENTROPY.forward_backward, x, [3, 1, 2, 2])
    assert (loss, gradient.shape, gradient.dtype) == (2.5, (4, 3), np.float32)
    assert only("launch", calls)[1].groups[-1][:2] == [address(x), address(gradient)]
    assert [call.size for call in only("upload", calls)] == [4 * 8], "the labels alone"
    assert [call.size for call in only("download", calls)] == [3 * 8], "the sums alone"


def test_each_time_step_gets_its_own_sums(driver):
    criterion = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion([1, 2, 3]))
    driver.results = [[2, 4, 2, 2, 6, 4]]
    assert criterion.totals(ones(2, 2, 3), [[1, 2], [1, 2]]).per_step == [(3, 2), (1, 2)]


def test_the_tables_go_up_in_one_copy(driver):
    criterion = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion([1, 2, 5], label_smoothing=0.75))
    x, y = sdc.Sequences(ones(3, 3), [2, 1]), sdc.Sequences(ones(3), [2, 1])
    (upload,) = only("upload", driver.during(lambda: criterion.totals(x, y, sample_weights=[7, 9]))[1])
    order = np.array([3, 5, 6, 0, 2, 1]).tobytes()
    assert (
        ctypes.string_at(upload.address, upload.size) == order + np.array([7, 7, 9, 1, 2, 5, 0.25, 0.5, 1.25]).tobytes()
    )


@pytest.mark.parametrize(("size", "tiles"), [(1, 1), (4097, 2), (50_000_001, 4096)])
def test_the_tiles_are_bounded(size, tiles, driver):
    x = cuda.device_array(size, np.float32)
    _, calls = driver.during(MSE.forward, x, x)
    assert [call.grid for call in only("launch", calls)] == [max(tiles, 128)]
    assert [call.size for call in only("download", calls)] == [8 * tiles]


@pytest.mark.parametrize(
    ("classes", "lanes", "block"), [(7, 1, 256), (64, 16, 256), (2048, 512, 512), (32_001, 1024, 1024)]
)
def test_a_group_of_threads_for_each_row(classes, lanes, block, driver):
    x = cuda.device_array((3001, classes), np.float32)
    _, launch = only("launch", driver.during(CROSS_ENTROPY.forward, x, np.ones(3001, np.int64))[1])
    assert (launch.function, launch.groups[1][0], launch.block) == (kernels.cross_entropy, lanes, block)


def test_a_bad_label_is_fetched_for_the_message(driver):
    driver.results = [[1, np.nan, 0], 1, 9]
    start = len(driver.calls())
    with pytest.raises(ValueError, match=r"target\[1\] is 9, expected a label in 1..3"):
        CROSS_ENTROPY.forward(ones(2, 3), [1, 9])
    assert only("launch", driver.calls()[start:])[-1].function is kernels.find_bad_label


def test_strided_arrays_are_copied_on_the_gpu(driver):
    wide, out = ones(4, 10), ones(4, 10)
    _, calls = driver.during(MSE.forward_backward, wide[:, 1::2], ones(4, 5), out[:, ::2])
    first, loss, last = only("launch", calls)
    x, gradient, _ = loss.groups[-1]
    assert first.parameters == array_parameters(address(wide) + 4, (4, 5), (40, 8)) + array_parameters(x, [20], [4])
    assert last.parameters == array_parameters(gradient, [20], [4]) + array_parameters(address(out), (4, 5), (40, 8))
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


def test_scratch_memory_is_not_used_after_a_reset(driver):
    with cuda.gpus[1]:
        MSE.forward(ones(4), ones(4))
        cuda.current_context().memory_manager.reset()
        assert_finished(driver.during(MSE.forward, ones(4), ones(4))[1])


def test_the_stand_in_refuses_an_illegal_launch(driver):
    vector = ones(4)
    with pytest.raises(Exception, match="refused by the stand-in"):
        copy[128, 2048](vector, vector)
    with pytest.raises(AssertionError, match="MAX_THREADS"):
        driver.calls()
