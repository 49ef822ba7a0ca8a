"""What must hold for every criterion."""

import pickle
import re
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from criterion_records import LABELS, REAL, RECORDS

import sparkdl_criteria as sdc

#: In the others a sample's loss depends on the rest of its batch. test_contrastive.py has what holds for them.
NO_NEGATIVES = [name for name, record in RECORDS.items() if not record.criterion._compares_samples]


@pytest.fixture(params=RECORDS)
def record(request):
    return RECORDS[request.param]


def each(function, tree):
    if isinstance(tree, list):
        return [each(function, member) for member in tree]
    return None if tree is None else function(tree)


def arrays(tree):
    if isinstance(tree, list | tuple):
        return [array for member in tree for array in arrays(member)]
    return [] if tree is None else [tree]


def take(batch, rows):
    return each(lambda array: array[rows], list(batch))


def assert_same(first, second, rtol=0.0):
    for one, other in zip(arrays(first), arrays(second), strict=True):
        np.testing.assert_allclose(one, other, rtol, rtol * np.abs(other).max(initial=0), equal_nan=False)


def test_every_public_criterion_has_a_record():
    public = {kind for kind in vars(sdc).values() if isinstance(kind, type) and issubclass(kind, sdc.Criterion)}
    assert public - {type(record.criterion) for record in RECORDS.values()} == {sdc.Criterion, sdc.PointwiseCriterion}


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_agrees_with_pytorch_as_the_batch_grows_and_shrinks(record, rng, dtype, rtol):
    for samples in (6, 700, 1, 2):
        x, y = record.sample(rng, samples)
        x = each(lambda array: array.astype(dtype), x)
        y = each(lambda array: array.astype(dtype) if array.dtype.kind == "f" else array, y)
        tensors = each(lambda array: torch.tensor(array, dtype=torch.float64, requires_grad=True), x)
        expected = record.peer(tensors, each(lambda a: torch.tensor(a.astype(float) if a.dtype == dtype else a), y))
        loss, gradient = record.criterion.forward_backward(x, y)
        assert type(loss) is float
        assert [(own.dtype, own.shape) for own in arrays(gradient)] == [(own.dtype, own.shape) for own in arrays(x)]
        assert loss == pytest.approx(expected.item(), rel=rtol, abs=rtol)
        for mine, theirs in zip(arrays(gradient), torch.autograd.grad(expected, arrays(tensors)), strict=True):
            np.testing.assert_allclose(mine, theirs, rtol, rtol * max(theirs.abs().max().item(), 1 / samples))


def test_backward_is_the_derivative_of_forward(record, rng):
    x, y = record.sample(rng, 3)
    for array, gradient in zip(arrays(x), arrays(record.criterion.backward(x, y)), strict=True):
        for index, value in np.ndenumerate(array.copy()):
            losses = []
            for array[index] in (value + 1e-6, value - 1e-6, value):
                losses.append(record.criterion.forward(x, y))
            slack = 1e-8 * max(abs(losses[2]), 1)
            assert gradient[index] == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-5, abs=slack)


def test_all_calls_agree_in_any_order_and_results_are_the_callers(record, rng):
    criterion, (x, y) = record.criterion, record.sample(rng, 9)
    first = criterion.backward(x, y)
    kept = each(np.copy, first)
    criterion.forward_backward(*record.sample(rng, 9))
    out = each(lambda array: np.full_like(array, np.nan), x)
    loss, gradient = criterion.forward_backward(x, y, out=out)
    assert gradient is out
    assert_same([first, gradient, criterion.backward(x, y)], [kept] * 3)
    assert_same([criterion.forward(x, y), criterion.totals(x, y).loss], [loss] * 2, 1e-14)


@pytest.mark.parametrize("numbers", [200, 200_000])
def test_an_out_changes_no_bit(record, rng, numbers):
    x, y = record.sample(rng, min(numbers // arrays(record.sample(rng, 1))[0].size + 1, record.max_samples))
    x = each(lambda array: array.astype(np.float32), x)
    y = each(lambda array: array.astype(np.float32) if array.dtype.kind == "f" else array, y)
    assert_same(record.criterion.forward_backward(x, y), record.criterion.forward_backward(x, y, each(np.copy, x)))
    assert record.criterion.forward(x, y) == record.criterion.totals(x, y).loss


def test_strided_and_read_only_arrays(record, rng):
    def strided(array):
        return np.repeat(array[::-1], 2, axis=-1)[::-1][..., ::2]

    def frozen(array):
        array = array.copy()
        array.flags.writeable = False
        return array

    batch = list(record.sample(rng, 8))
    expected = record.criterion.forward_backward(*batch)
    for change in (strided, np.asfortranarray, frozen):
        changed = each(change, batch)
        assert_same(record.criterion.forward_backward(*changed), expected)
        np.testing.assert_equal(changed, batch)
    assert_same(record.criterion.forward_backward(*batch, out=each(strided, batch[0])), expected)


def test_no_samples(record, rng):
    x, y = take(record.sample(rng, 2), slice(0))
    loss, gradient = record.criterion.forward_backward(x, y)
    assert (loss, each(np.shape, gradient)) == (0, each(np.shape, x))


@pytest.mark.parametrize("name", NO_NEGATIVES)
def test_totals_of_any_split_equal_the_whole(name, rng):
    record = RECORDS[name]
    batch = record.sample(rng, 23)
    for parts in (2, 5, 30):
        pieces = np.split(rng.permutation(23), np.sort(rng.integers(24, size=parts - 1)))
        joined = sum(record.criterion.totals(*take(batch, rows)) for rows in pieces)
        assert joined.loss == pytest.approx(record.criterion.forward(*batch), rel=1e-12)


def test_a_weight_counts_as_repeats(record, rng):
    batch, weights = record.sample(rng, 12), rng.permutation(12) % 4
    repeated = record.criterion.forward(*take(batch, np.repeat(np.arange(12), weights)))
    for array in arrays(batch[0]):
        array[weights == 0] = np.nan
    assert record.criterion.totals(*batch, sample_weights=weights).loss == pytest.approx(repeated, rel=1e-12)


def test_threads_change_no_bit(record, rng):
    batch = record.sample(rng, min(600_000 // arrays(record.sample(rng, 1))[0].size, record.max_samples))
    with ThreadPoolExecutor(2) as callers:
        together = list(callers.map(lambda _: record.criterion.forward_backward(*batch), range(2)))
    sdc.set_num_threads(1)
    assert_same(together, [record.criterion.forward_backward(*batch)] * 2)
    if record.criterion._compares_samples:
        return
    parts = (record.criterion.totals(*take(batch, rows)) for rows in np.array_split(range(len(arrays(batch)[0])), 9))
    assert sum(parts).loss == pytest.approx(together[0][0], rel=1e-11)


def test_pickling(record, rng):
    batch = record.sample(rng, 5)
    expected = record.criterion.forward_backward(*batch)
    assert_same(pickle.loads(pickle.dumps(record.criterion)).forward_backward(*batch), expected)


def test_nan_in_gives_nan_out(record, rng):
    x, y = record.sample(rng, 4)
    arrays(x)[0][0] = np.nan
    assert np.isnan(record.criterion.forward(x, y))


def test_arrays_of_different_batches_are_refused(record, rng):
    if not hasattr(record.criterion, "_bind"):
        pytest.skip("a NumPy criterion checks its own shapes")
    batch = list(record.sample(rng, 7))
    for short in arrays(batch) if len(arrays(batch)) > 1 else []:
        with pytest.raises(ValueError, match=r"^\w+: input has shape .*\(6,"):
            record.criterion.forward(*each(lambda array, short=short: array[:6] if array is short else array, batch))


def with_target(record, rng, value, samples=4, dtype=np.float64):
    """A batch whose last sample has this target, a criterion that has not yet warned, and the target's place."""
    x, y = each(lambda array: array.astype(dtype), list(record.sample(rng, samples)))
    place = (samples - 1, *[0] * (arrays(y)[0].ndim - 1)) if arrays(y) else ()
    for array in arrays(y)[:1]:
        array[place] = value
    return pickle.loads(pickle.dumps(record.criterion)), x, y, place


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_target_in_the_domain_passes_in_silence(record, rng, dtype):
    for value in record.domain.legal:
        criterion, x, y, _ = with_target(record, rng, value, dtype=dtype)
        assert np.isfinite(criterion.forward_backward(x, y)[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", [name for name, record in RECORDS.items() if record.domain.refused])
def test_a_bad_label_is_named_with_its_place(name, rng, dtype):
    for label in RECORDS[name].domain.refused:
        criterion, x, y, place = with_target(RECORDS[name], rng, label, 700, dtype)
        for call in (criterion.forward, criterion.backward, criterion.sample_losses):
            with pytest.raises(ValueError, match=rf"^\w+: target{re.escape(str(list(place)))} is \S+, expected"):
                call(x, y)


@pytest.mark.parametrize("name", [name for name, record in RECORDS.items() if record.domain.warned])
def test_a_doubtful_label_warns_once_at_the_callers_line(name, rng):
    for label, first in zip(RECORDS[name].domain.warned * 3, ["forward", "backward", "totals"] * 4, strict=False):
        criterion, x, y, _ = with_target(RECORDS[name], rng, label, 70_000)
        with pytest.warns(UserWarning, match=f"^{type(criterion).__name__}: ") as caught:
            getattr(criterion, first)(x, y)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            criterion.forward_backward(x, y), criterion.totals(x, y)
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "clones"])
@pytest.mark.parametrize("name", [name for name, own in RECORDS.items() if own.domain not in (REAL, LABELS)])
def test_a_target_outside_the_domain_may_be_padding_or_absent(name, rng, fused):
    domain = RECORDS[name].domain
    for value in domain.refused + domain.warned:
        criterion, x, y, _ = with_target(RECORDS[name], rng, domain.legal[0])
        expected, y[-1] = criterion.forward(*take([x, y], slice(3))), value
        assert criterion.totals(x, y, sample_weights=[1, 1, 1, 0]).loss == pytest.approx(expected, rel=1e-12)
        masked = sdc.TimeDistributedMaskCriterion(criterion, value, fused=fused)
        steps = each(lambda array: array[None], [x, y])
        assert masked.forward(*steps) == pytest.approx(masked.forward(*take(steps, np.s_[:, :3])), rel=1e-12)


@pytest.mark.parametrize("name", NO_NEGATIVES)
def test_sample_losses_are_the_losses_of_each_sample_alone(name, rng):
    record = RECORDS[name]
    batch = record.sample(rng, 7)
    alone = [record.criterion.forward(*take(batch, [row])) for row in range(7)]
    assert_same(record.criterion.sample_losses(*batch), np.array(alone), 1e-12)
    assert record.criterion.sample_losses(*take(batch, slice(0))).shape == (0,)


def test_as_a_later_part_of_a_container_its_gradient_is_added(record, rng):
    batch = record.sample(rng, 6)
    loss, gradient = record.criterion.forward_backward(*batch)
    thrice = sdc.MultiCriterion().add(record.criterion).add(record.criterion, 2).forward_backward(*batch)
    assert_same(thrice, [3 * loss, each(lambda array: 3 * array, gradient)], 1e-12)


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "clones"])
def test_inside_both_time_distributed_criteria(record, rng, fused):
    inner = record.criterion
    if any(member._not_over_time for member in inner._members()):
        with pytest.raises(ValueError, match=r"already runs over time|whole batch"):
            sdc.TimeDistributedMaskCriterion(inner, fused=fused)
        return
    x, y = each(lambda array: array.reshape(5, 3, *array.shape[1:]), list(record.sample(rng, 15)))
    steps = [inner.forward_backward(*take([x, y], (slice(None), step))) for step in range(3)]
    loss, gradient = sdc.TimeDistributedCriterion(inner, fused=fused).forward_backward(x, y)
    assert loss == pytest.approx(sum(own for own, _ in steps), rel=1e-12)
    assert_same([take([gradient], (slice(None), step)) for step in range(3)], [own for _, own in steps], 1e-12)

    lengths, y = np.array([3, 0, 1, 2, 2]), np.ones((5, 3)) if y is None else y
    padded, masked = np.arange(3) >= lengths[:, None], sdc.TimeDistributedMaskCriterion(inner, -9, fused=fused)
    ragged = masked.forward_backward(*each(lambda array: sdc.Sequences.from_padded(array, lengths), [x, y]))
    for side, value in ((x, np.nan), (y, -9)):
        for array in arrays(side):
            array[padded] = value
    loss, gradient = masked.forward_backward(x, y)
    assert loss == pytest.approx(ragged[0], rel=1e-12)
    assert_same(take([gradient], ~padded), each(lambda own: own.values, ragged[1]), 1e-12)
    assert not any(array[padded].any() for array in arrays(gradient))
    if inner.size_average is not None:
        kept = [take([x, y], (~padded[:, step], step)) for step in range(3)]
        counts = (~padded).sum(axis=0) * (record.targets_per_sample or arrays(y)[0][0, 0].size)
        sums = [inner.forward(*own) * (n if inner.size_average else 1) for own, n in zip(kept, counts, strict=True)]
        assert loss == pytest.approx(sum(sums) / counts.sum(), rel=1e-12)


def test_no_temporary_of_the_inputs_size(record, rng):
    if not record.fused:
        pytest.skip("runs NumPy code or layers")
    x, y = record.sample(rng, 2_000_000 // arrays(record.sample(rng, 1))[0].size)
    out = record.criterion.backward(x, y)
    tracemalloc.start()
    record.criterion.forward_backward(x, y, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < arrays(x)[0].nbytes / 4  # A few numbers per sample, and these samples are small.
