"""Words as pieces, and sentences as windows, against transformers."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
import tiny_encoders
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import sparkdl_criteria as sdc
from sparkdl_criteria.interop.word_encoder.checkpoint import Checkpoint
from sparkdl_criteria.interop.word_encoder.layer import WordEncoder


@pytest.fixture(scope="module", params=["bert", "roberta"])
def folder(request, tmp_path_factory):
    return tiny_encoders.save(request.param, tmp_path_factory.mktemp(request.param))


def features(encoder, sentences):
    words = pa.array([word for sentence in sentences for word in sentence], pa.string())
    return sdc.Sequences(encoder.pieces.ids(words), list(map(len, sentences)))


def test_vectors_and_gradients_are_those_of_first_pieces_in_transformers(folder, rng):
    sentences = [["We", "saw", "Paris"], [], ["a"], ["to", "be"]]
    encoder = Checkpoint.load("job", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, add_prefix_space=True)
    module, expected = transformers.AutoModel.from_pretrained(folder, add_pooling_layer=False), []
    for words in filter(None, sentences):
        encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        firsts = [encoded.word_ids().index(k) for k in range(len(words))]
        expected.append(module(**encoded).last_hidden_state[0, firsts])
    vectors = encoder.layer.forward(x := features(encoder, sentences))
    assert (encoder.layer.window, vectors.lengths.tolist()) == (tiny_encoders.WINDOW, [3, 0, 1, 2])
    np.testing.assert_allclose(vectors.values, torch.cat(expected).detach(), atol=1e-5)
    grad = rng.standard_normal(vectors.values.shape, np.float32)
    encoder.layer.backward(x, sdc.Sequences(grad, x.lengths))
    torch.cat(expected).backward(torch.from_numpy(grad))
    for ours, theirs in zip(encoder.layer.get_gradients(), module.parameters(), strict=True):
        np.testing.assert_allclose(ours, theirs.grad, atol=1e-4)


def test_every_word_has_a_piece_and_none_a_special_token(folder):
    words = ["", " ", "\u200b", "猫", "[SEP]", "[PAD]", "<pad>", "</s>", "a" * 100_000]
    encoder, tokenizer = Checkpoint.load("job", folder), transformers.AutoTokenizer.from_pretrained(folder)
    ids = encoder.pieces.ids(pa.array(words))
    assert (ids[:, 0] >= 0).all()
    assert set(ids.ravel()) & set(tokenizer.all_special_ids) <= {tokenizer.unk_token_id}
    assert tokenizer.decode(ids[6][ids[6] >= 0]).replace(" ", "") == "<pad>"
    assert np.isfinite(encoder.layer.forward(features(encoder, [words * 5])).values).all()


class Surroundings(torch.nn.Module):
    """For each piece: its id, the number of pieces before it and after it, and the first and last id of its window."""

    def forward(self, ids):
        places = torch.arange(ids.shape[1]).expand_as(ids)
        parts = ids, places, ids.shape[1] - 1 - places, ids[:, :1].expand_as(ids), ids[:, -1:].expand_as(ids)
        return torch.stack(parts, dim=-1).double()


@given(st.lists(st.lists(st.integers(1, 3), max_size=60), min_size=1, max_size=3), st.integers(3, 40))
def test_each_word_gets_one_vector_from_a_window_with_context_on_both_sides(sentences, window):
    is_piece = np.arange(3) < np.array([count for counts in sentences for count in counts])[:, None]
    ids = np.where(is_piece, 2 + is_piece.cumsum().reshape(-1, 3), -1)
    layer = WordEncoder(sdc.TorchModule(Surroundings(), per_step=True), window, ([1], [2]))
    vectors = layer.forward(x := sdc.Sequences(ids, list(map(len, sentences))))
    for k in np.flatnonzero(x.lengths):
        (first, before, after, opening, closing), margin = vectors[k].T, (window - 2) // 8
        assert (first.tolist(), set(opening), set(closing)) == (x[k][:, 0].tolist(), {1}, {2})
        assert set(before + 1 + after) == {min(sum(sentences[k]) + 2, window)}
        assert (before - 1 >= np.minimum(first - x[k][0, 0], margin)).all()
        assert (after - 1 >= np.minimum(x[k].max() - first, margin)).all()


def test_recomputing_activations_changes_no_gradient_of_a_long_sentence(folder, rng):
    gradients = []
    for recomputes in (False, True):
        encoder = Checkpoint.load("job", folder)
        encoder.freeze_embeddings()
        if recomputes:
            encoder.recompute_activations()
        x = features(encoder, [["one", "of", "many"] * 9])
        encoder.layer.backward(x, encoder.layer.training().forward(x))
        gradients.append(np.concatenate([grad.ravel() for grad in encoder.layer.get_gradients()]))
    assert gradients[0].any()
    np.testing.assert_allclose(*gradients, atol=1e-5)


def test_what_is_no_safe_encoder_is_refused(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    config = json.loads((copy / "config.json").read_text())
    for changes, message in [
        ({"is_encoder_decoder": True}, "expected an encoder of text"),
        ({"model_type": "mine", "auto_map": {"AutoModel": "code.Model"}}, "own code is never run"),
        ({"num_hidden_layers": 2}, "no weights of the right shape for encoder.layer.1"),
    ]:
        (copy / "config.json").write_text(json.dumps(config | changes))
        with pytest.raises(ValueError, match=f"^job: .*{message}"):
            Checkpoint.load("job", copy)
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickle .* never read"):
        Checkpoint.load("job", copy)
