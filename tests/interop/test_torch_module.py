"""A PyTorch module as a layer, without Spark. The reference is the module itself, on each row alone."""

import copy
import pickle
import sys
import threading
import types
from collections import namedtuple

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import chain
from torch import nn

import sparkdl_criteria as sdc
from sparkdl_criteria.interop.module import groups
from sparkdl_criteria.spark.cluster.shipping import ship


class Encoder(nn.Module):
    """Takes a mask, and keeps the shapes that it has seen."""

    def __init__(self, pool=None):
        super().__init__()
        self.embedding, self.pool, self.seen = nn.Embedding(20, 4), pool, []
        self.block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)

    def forward(self, ids, attention_mask):
        self.seen.append(tuple(ids.shape))
        hidden = self.block(self.embedding(ids), src_key_padding_mask=attention_mask == 0)
        if self.pool == "masked":
            return (hidden * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)
        return hidden.mean(1) if self.pool == "careless" else hidden


class Recurrent(nn.Module):
    """Takes no mask, and would start its backward direction in the padding."""

    def __init__(self):
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(20, 4), nn.GRU(4, 3, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.rnn(self.embedding(ids))[0]


class Strided(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.convolution = nn.Embedding(20, 4), nn.Conv1d(4, 2, 3, stride=2, padding=1)

    def forward(self, ids, attention_mask=None):
        return self.convolution(self.embedding(ids).transpose(1, 2)).transpose(1, 2)


class Returning(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def alone(module, row):
    ids = torch.tensor(row)[None]
    return (module(ids) if isinstance(module, Recurrent) else module(ids, torch.ones_like(ids)))[0]


def ragged(lengths, seed=0):
    return sdc.Sequences(np.random.default_rng(seed).integers(0, 20, sum(lengths), np.int32), lengths)


MODULES = {
    "per step": Encoder,
    "pooled": lambda: Encoder("masked"),
    "ignores its mask": lambda: Encoder("careless"),
    "no mask": Recurrent,
    "strided": Strided,
}


@pytest.mark.filterwarnings("ignore:TorchModule. padding changes")
@pytest.mark.parametrize("name", MODULES)
@settings(max_examples=8)
@given(lengths=st.lists(st.integers(1, 70), min_size=1, max_size=6))
def test_each_row_has_the_output_and_the_gradient_that_it_has_alone(name, lengths):
    torch.manual_seed(0)
    module, x = MODULES[name]().double(), ragged(lengths)
    layer = sdc.TorchModule(copy.deepcopy(module))
    y = layer.forward(x)
    layer.backward(x, sdc.Sequences(np.cos(y.values), y.lengths) if isinstance(y, sdc.Sequences) else np.cos(y))
    for k in range(len(x)):
        (expected := alone(module, x[k])).sin().sum().backward()
        np.testing.assert_allclose(y[k], expected.detach(), atol=1e-12)
    for grad, parameter in zip(layer.get_gradients(), module.parameters(), strict=True):
        np.testing.assert_allclose(grad, parameter.grad, atol=1e-10)


def test_a_module_that_ignores_its_mask_gets_a_warning():
    with pytest.warns(UserWarning, match="padding changes the module's output in spite of attention_mask"):
        sdc.TorchModule(Encoder("careless")).forward(ragged([3, 9]))


def test_rows_are_grouped_by_length():
    layer, x = sdc.TorchModule(Encoder()), ragged([200, 3, 4, 190, 5, 0, 4])
    assert layer.forward(x).lengths.tolist() == x.lengths.tolist()
    layer.module.seen.clear()
    layer.forward(x)
    assert layer.module.seen == [(4, 5), (2, 200)]


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 2)), min_size=1, max_size=40), st.booleans())
def test_groups_hold_each_row_once_and_pad_only_what_may_be_padded(rows, needs_grad):
    lengths = np.array(rows).T
    found = groups.by_length(lengths, np.array([True, False]), needs_grad)
    assert sorted(np.concatenate(found)) == list(range(len(rows)))
    assert all(np.ptp(lengths[1, group]) == 0 and len(set(lengths[0, group] > 0)) == 1 for group in found)


def test_as_many_classes_as_steps_are_not_taken_for_steps():
    y = sdc.TorchModule(Encoder("masked")).forward(ragged([4, 4]))
    assert type(y) is np.ndarray
    with pytest.raises(ValueError, match=r"gives \(2, 4\), which has no row for each step; pass per_step=False"):
        sdc.TorchModule(Encoder("masked"), per_step=True).forward(ragged([5, 6]))


@pytest.mark.parametrize("pool", [None, "masked"])
def test_beside_our_layers_padded_ids_change_nothing(pool):
    class Mixer(Encoder):
        def __init__(self):
            super().__init__(pool)
            self.embedding = nn.ReLU(inplace=True)

        def forward(self, x, attention_mask):
            return super().forward(x, attention_mask)

    model, results = chain(sdc.LookupTable(9, 4, mask_zero=True), Mixer(), sdc.Linear(4, 2)), []
    for x in (sdc.Sequences([1, 2, 3, 4], [3, 1]), np.array([[1, 2, 3, 0, 0], [4, 0, 0, 0, 0]])):
        model.zero_grad_parameters()
        y = model.forward(x)
        is_ragged = isinstance(y, sdc.Sequences)
        model.backward(x, sdc.Sequences(y.values, y.lengths) if is_ragged else y)
        results.append([y.values if is_ragged else y if pool else y[x > 0], *model.get_gradients()])
    assert results[0][1].any()
    for first, second in zip(*results, strict=True):
        np.testing.assert_array_equal(first, second)


def test_several_inputs_and_outputs(rng):
    def both(ids, x, scale):
        assert (ids.dtype, x.dtype) == (torch.int64, torch.float64)
        return (x * scale[:, None]).sum(1) * ids.sum(1, keepdim=True), x.relu_()

    x = [ragged([2, 3, 2]), sdc.Sequences(rng.normal(size=(6, 2)), [1, 4, 1]), rng.normal(size=(3, 2))]
    layer, before = sdc.TorchModule(Returning(both)), x[1].values.copy()
    pooled, steps = layer.forward(x)
    np.testing.assert_array_equal(x[1].values, before)
    np.testing.assert_array_equal(steps.values, before.clip(0))
    np.testing.assert_allclose(pooled, [x[1][k].sum(0) * x[2][k] * x[0][k].sum() for k in range(3)])
    layer.output = 0
    layer.module.function = lambda ids, x, scale: both(ids, x, scale)[:1] if not x.requires_grad else ((x * 2).sum(1),)
    for _ in range(2):
        layer.forward(x)
        of_ids, of_steps, of_scale = layer.backward(x, np.ones((3, 2)))
        assert (of_ids.values.any(), of_scale.any(), set(of_steps.values.ravel())) == (False, False, {2})


Pair = namedtuple("Pair", "last_hidden_state pooler_output")


@pytest.mark.parametrize(
    ("result", "output", "expected"),
    [
        (lambda x: {"last_hidden_state": x, "logits": 2 * x}, None, 2),
        (lambda x: Pair(x, 2 * x), None, 1),
        (lambda x: Pair(x, 2 * x), "pooler_output", 2),
        (lambda x: (x, 2 * x), -1, 2),
        (lambda x: {"a": x, "b": 2 * x}, ["b", "a"], [2, 1]),
        (lambda x: {"a": x, "b": x}, None, r"has the fields \['a', 'b'\]; choose one with output="),
        (lambda x: {"a": x}, "logits", r"output is 'logits', expected one of \['a'\]"),
    ],
    ids=range(7),
)
def test_the_output_field(result, output, expected):
    layer = sdc.TorchModule(Returning(result), output)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            layer.forward(np.ones(1))
    else:
        assert np.squeeze(layer.forward(np.ones(1))).tolist() == expected


def test_memory_and_mode_are_shared():
    module = nn.Sequential(nn.Linear(2, 1), nn.Dropout())
    layer, x = sdc.TorchModule(module).evaluate(), np.ones((3, 2))
    assert (module[1].training, layer.forward(x).dtype) == (False, np.float32)
    before = module[0].weight.detach().clone()
    for _ in range(2):
        assert layer.backward(x, np.ones((3, 1))).dtype == np.float64
    sdc.clip_gradient_norm(layer, 1.0)
    assert module[0].bias.grad.item() == pytest.approx(3**-0.5)
    sdc.SGD(1.0).step(layer)
    torch.testing.assert_close(module[0].weight, before - module[0].weight.grad)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.criterion = nn.Embedding(20, 4), nn.Linear(4, 20)
        self.criterion.weight = self.embedding.weight
        self.norm = nn.BatchNorm1d(4)

    def forward(self, ids):
        return self.criterion(self.norm(self.embedding(ids)))


def test_a_file_has_the_state_dict_and_needs_like(tmp_path):
    layer = sdc.TorchModule(Tied(), per_step=False).freeze("norm").scale_learning_rate(0.5, "*.bias")
    layer.forward(ids := np.arange(6))
    layer.evaluate().save(path := tmp_path / "model")
    (plain := Tied()).load_state_dict(safetensors.torch.load_file(path))
    before = copy.deepcopy((like := Tied()).state_dict())
    loaded = sdc.load(path, like=like)
    torch.testing.assert_close(like.state_dict(), before)
    torch.testing.assert_close(loaded.module.state_dict(), plain.state_dict(), rtol=0, atol=0)
    np.testing.assert_array_equal(loaded.forward(ids), layer.forward(ids))
    assert loaded.module.criterion.weight is loaded.module.embedding.weight
    assert (loaded.per_step, loaded.module.norm.num_batches_tracked) == (False, 1)
    for model in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        assert [(p.frozen, p._rate_scale) for p in model._parameters()] == [(0, 1), (0, 0.5), (1, 1), (1, 0.5)]
    with pytest.raises(ValueError, match="holds a TorchModule, whose code no file stores; .* pass it as like="):
        sdc.load(path)
    like.norm = nn.BatchNorm1d(5)
    with pytest.raises(ValueError, match=r"its 'norm.bias' has shape \(4,\) where like has \(5,\)"):
        sdc.load(path, like=like)


def test_a_module_in_two_places_takes_one_step():
    module = nn.Linear(2, 2)
    assert len(chain(module, sdc.Tanh(), module).get_weights()) == 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normalise", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm], ids=["old", "new"])
def test_a_module_with_computed_weights_is_copied_and_shipped(normalise):
    layer, x = sdc.TorchModule(normalise(nn.Linear(2, 3))), np.ones((1, 2))
    np.testing.assert_array_equal(ship(None, copy.deepcopy(layer)).unpack().forward(x), layer.forward(x))
    layer.module.lock = threading.Lock()
    with pytest.raises(TypeError, match="the module cannot be copied .*lock.*; remove that attribute"):
        copy.deepcopy(layer)


class GPTForSequenceClassification(nn.Module):
    config = types.SimpleNamespace(pad_token_id=None)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: nn.Linear(2, 2).half(),
            r"weight is torch.float16, expected float32 or float64; pass module.float\(\)",
        ),
        (lambda: nn.Linear(2, 2).bfloat16(), r"pass module.float\(\)"),
        (lambda: nn.Linear(2, 2, device="meta"), "weight is on meta, but the workers compute on the CPU"),
        (lambda: nn.LazyLinear(2), "weight has no shape yet; call the module once"),
        (lambda: nn.LSTM(2, 2), "make it with batch_first=True"),
        (lambda: torch.jit.script(nn.Linear(2, 2)), "TorchScript cannot be sent"),
        (GPTForSequenceClassification, "has no padding token, .* set its config.pad_token_id"),
        (lambda: nn.Sequential(nn.TransformerEncoderLayer(4, 2)), "make it with batch_first=True"),
        (lambda: nn.Linear, "expected an instance of torch.nn.Module"),
    ],
    ids=range(9),
)
def test_a_module_that_cannot_run_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sdc.TorchModule(make())


def test_errors_name_the_row():
    x = ragged([3, 5, 2, 5])
    x.values[9] = 20
    with pytest.raises(ValueError, match=r"input\[2, 1\] is 20, expected an id in 0..19 for embedding"):
        sdc.TorchModule(Encoder()).forward(x)
    with pytest.raises(ValueError, match=r"the shape of input\[1\] is \(3,\), expected a row that Linear can compute"):
        sdc.TorchModule(nn.Linear(2, 1)).forward(sdc.Sequences(np.ones(5), [2, 3]))


def test_without_pytorch_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match=r"TorchModule: PyTorch is not installed; .*\[torch\]"):
        sdc.TorchModule(None)


class TwoInputs(nn.Embedding):
    """The mask is that of the source. The output has a row for each step of the target, whose mean it reads."""

    def forward(self, source, target, attention_mask):
        source, target = super().forward(source) * attention_mask[..., None], super().forward(target)
        return target * target.mean(1, keepdim=True) + source.sum(1, keepdim=True)


@given(
    st.lists(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=3), min_size=1, max_size=4)
)
@settings(max_examples=25)
def test_two_inputs_whose_lengths_may_agree_by_chance(batches):
    layer = sdc.TorchModule(module := TwoInputs(20, 2).double())
    for lengths in ([(3, 1), (1, 2)], [(3, 3), (1, 1)], *batches):
        x = [ragged(side, seed) for seed, side in enumerate(zip(*lengths, strict=True))]
        for k, y in zip(range(len(lengths)), layer.forward(x), strict=False):
            source, target = (torch.tensor(side[k])[None] for side in x)
            np.testing.assert_allclose(y, module(source, target, torch.ones_like(source))[0].detach(), atol=1e-12)


def test_a_head_of_zeros_does_not_hide_that_padding_counts():
    class Zeroed(Encoder):
        def forward(self, ids, attention_mask):
            return super().forward(ids, attention_mask) @ self.head

    (module := Zeroed("careless")).head = nn.Parameter(torch.zeros(4, 2))
    with pytest.warns(UserWarning, match="padding changes the module's output"):
        assert not sdc.TorchModule(module).forward(ragged([3, 9])).any()


def test_only_a_frozen_part_stays_in_evaluation_mode():
    frozen, pretrained = (nn.BatchNorm1d(2).eval() for _ in range(2))
    sdc.TorchModule(nn.Sequential(frozen.requires_grad_(False), pretrained)).evaluate().training()
    assert (frozen.training, pretrained.training) == (False, True)


def test_a_rate_outlives_its_wrapper_and_a_complex_buffer_is_stored(tmp_path):
    (module := nn.Linear(1, 1)).register_buffer("turn", torch.tensor([1j]))
    sdc.TorchModule(module).scale_learning_rate(0.5, "bias")
    sdc.TorchModule(module).save(tmp_path / "model")
    module.turn.zero_()
    loaded = sdc.load(tmp_path / "model", like=module)
    assert ([p._rate_scale for p in loaded._parameters()], loaded.module.turn.item()) == ([1, 0.5], 1j)
