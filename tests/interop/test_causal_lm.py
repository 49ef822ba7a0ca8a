"""Scoring texts with a pretrained model, without Spark: against transformers on each text alone."""

import json
import pickle
import shutil
import sys

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import tiny_language_models as tiny
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny_language_models import BEGIN, CONTEXT, END, TEXTS, VOCABULARY

from sparkdl_criteria.interop.causal_lm import heads, tokens, windows
from sparkdl_criteria.spark._perplexity import load_scorer

LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 4,
    "long_factor": [5.0] * 4,
    "original_max_position_embeddings": 4,
}
#: A model's type and settings, the way to its losses, and its window.
ARCHITECTURES = {
    "gpt2": ("gpt2", {}, heads.fused_softmax, CONTEXT),
    "untied": ("llama", {"tie_word_embeddings": False}, heads.fused_softmax, CONTEXT),
    "bias": ("phi", {}, heads.fused_softmax, CONTEXT),
    "dense-before-head": ("roberta", {"is_decoder": True}, heads.fused_softmax, CONTEXT - 2),
    "long-rope": (
        "phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 4}, heads.fused_softmax, CONTEXT,
    ),
    "soft-capped": ("gemma2", {"head_dim": 8, "final_logit_softcapping": 2.0}, heads.chunked_logits, CONTEXT),
    "barely-capped": ("gemma2", {"head_dim": 8, "final_logit_softcapping": 1e4}, heads.chunked_logits, CONTEXT),
    "scaled": ("cohere", {"logit_scale": 0.5}, heads.chunked_logits, CONTEXT),
}  # fmt: skip


def load(folder, window=None, stride=None):
    return load_scorer("test", folder, window, stride)


def check(scorer, model, texts=TEXTS, **settings):
    losses, counts = scorer.score(texts)
    expected = np.array([tiny.reference(model, text, **settings) for text in texts])
    assert counts.tolist() == expected[:, 1].tolist()
    np.testing.assert_allclose(losses / counts, expected[:, 0], atol=1e-5, rtol=0)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), model)


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_text_gets_the_loss_that_it_has_alone(name, tmp_path, monkeypatch):
    kind, settings, way, window = ARCHITECTURES[name]
    monkeypatch.setattr(heads, "_CHUNK_TOKENS", 20)
    monkeypatch.setattr(heads, "_CHUNK_LOGITS", 20 * VOCABULARY)
    scorer = load(tiny.save(tmp_path, model := tiny.model(kind, **settings)))
    assert (scorer._token_losses, scorer.window) == (way, window)
    check(pickle.loads(pickle.dumps(scorer)), model, window=window)


def test_a_head_that_cannot_be_run_apart(model, saved, monkeypatch):
    """The logits depend on the ids by a way that goes round the head."""
    forward = transformers.GPT2LMHeadModel.forward

    def copying(self, input_ids, **options):
        output = forward(self, input_ids, **options)
        output.logits = output.logits + 3 * torch.nn.functional.one_hot(input_ids, VOCABULARY)
        return output

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "forward", copying)
    scorer = load(saved)
    assert scorer._token_losses is heads.whole_logits
    check(scorer, model)


@pytest.mark.parametrize(("window", "stride"), [(2, 1), (9, 1), (9, 8), (9, None), (None, 5)])
def test_window_and_stride(model, saved, window, stride):
    check(load(saved, window, stride), model, TEXTS[-2:], window=window or CONTEXT, stride=stride)


@given(st.lists(st.integers(1, 700), max_size=30), st.integers(2, 600), st.floats(0, 1))
def test_each_token_is_scored_once_in_batches_within_the_budget(lengths, size, share):
    stride = max(round(share * (size - 1)), 1)
    cut = [w for text, n in enumerate(lengths) for w in windows.sliding_windows(text, np.arange(n), size, stride)]
    batches = list(windows.batches(cut, 1, sys.maxsize))
    scored = [(w.text, token) for batch in batches for w in batch for token in w.ids[w.context :].tolist()]
    assert sorted(scored) == [(text, token) for text, n in enumerate(lengths) for token in range(1, n)]
    assert all(1 <= w.context < len(w.ids) <= size for w in cut)
    for sizes in ([len(w.ids) for w in batch] for batch in batches if len(batch) > 1):
        assert sizes[0] == max(sizes)
        assert sum(sizes) + windows._MAX_PADDING >= len(sizes) * sizes[0] <= windows._BATCH_TOKENS


@pytest.mark.parametrize("kind", ["bytes", "metaspace", "digits in threes"])
def test_a_huge_text_is_tokenized_in_pieces_with_the_same_result(kind, model, rng, monkeypatch):
    backend = tiny.backend()
    if kind == "metaspace":
        backend = tokenizers.SentencePieceBPETokenizer()
        backend.train_from_iterator(TEXTS, 120, 1, ["<s>", "</s>", "<unk>"], show_progress=False)
        backend = tokenizers.Tokenizer.from_str(backend.to_str())
    elif kind != "bytes":
        threes = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}"), "isolated")
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([threes, backend.pre_tokenizer])
    words = tiny.tokenizer(backend)
    ours, sizes = tokens.TextTokenizer("test", words, model.config, VOCABULARY), []
    encode_part = ours._encode_part
    monkeypatch.setattr(ours, "_encode_part", lambda *part: sizes.append(part[2] - part[1]) or encode_part(*part))
    monkeypatch.setattr(tokens, "_PIECE", 200)
    monkeypatch.setattr(tokens, "_MARGIN", 16)
    for runs in ([], ["12" * 300, " " * 500, "at" * 400, "😀" * 300]):
        text = "".join(rng.choice([*TEXTS, *runs], 150))
        assert ours.encode(text).tolist() == [BEGIN, *words(text, add_special_tokens=False).input_ids]
        assert runs or max(sizes) < 600 < len(text) / 3


def test_the_tokenizer_adds_no_second_begin_token_and_cuts_no_text(model, folder):
    backend = tiny.backend()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", BEGIN), ("</s>", END)]
    )
    backend.enable_truncation(4)
    backend.enable_padding(length=30)
    backend.model.dropout = 0.5
    backend.save(str(folder / "tokenizer.json"))
    check(load(folder), model)


@pytest.mark.parametrize(("configured", "begin"), [(BEGIN, BEGIN), (70, END), (None, END)])
def test_a_tokenizer_without_a_begin_token(model, folder, configured, begin):
    tiny.tokenizer(bos_token=None).save_pretrained(folder)
    edit(folder / "config.json", bos_token_id=configured)
    check(load(folder), model, TEXTS[:2], begin=begin)


def test_an_added_token_without_an_embedding_is_read_as_plain_text(model, folder):
    words = tiny.tokenizer()
    words.add_tokens([f"[{k}]" for k in range(VOCABULARY - len(words))] + ["[PAD]"])
    words.save_pretrained(folder)
    check(load(folder), model, ["a [PAD]"])


def test_half_precision_shards_are_computed_in_float32(tmp_path):
    tiny.save(tmp_path, model := tiny.model().bfloat16(), max_shard_size="10KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    check(load(tmp_path), model.float())


def test_code_that_the_files_name_is_not_run(model, folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model", "AutoTokenizer": ["own.A", "own.A"]}
    kernels = dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "kernels-community/flash-attn2")
    edit(folder / "config.json", auto_map=classes, transformers_weights="adapter_model.bin", **kernels)
    edit(folder / "tokenizer_config.json", auto_map=classes)
    check(scorer := load(folder), model, TEXTS[:1])
    assert (scorer._model.config._attn_implementation, (folder / "ran").exists()) == ("sdpa", False)


def without(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def configured(**changes):
    return lambda folder: edit(folder / "config.json", **changes)


def written(name, text):
    return lambda folder: (folder / name).write_text(text)


def pickled_shard(folder):
    (folder / "model.safetensors").rename(folder / "a.bin")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "a.bin"}}')


def lacking_a_weight(folder):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del weights["transformer.ln_f.bias"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def without_special_tokens(folder):
    tiny.tokenizer(bos_token=None, eos_token=None).save_pretrained(folder)
    edit(folder / "config.json", bos_token_id=None)


FAULTS = {
    "no-config": (without("config.json"), "has no config.json"),
    "no-tokenizer": (without("tokenizer.json", "tokenizer_config.json"), "has no tokenizer.json; save"),
    "no-weights": (without("model.safetensors"), "no model.safetensors.*pytorch_model.bin are never read"),
    "pickled-shard": (pickled_shard, r"lists \['a.bin'\]"),
    "bad-config": (written("config.json", "{"), "damaged config.json"),
    "bad-tokenizer": (written("tokenizer.json", "{}"), "cannot read its tokenizer"),
    "bad-weights": (written("model.safetensors", "version https://git-lfs"), "cannot read its weights"),
    "adapter": (written("adapter_config.json", "{}"), "PEFT adapter; merge"),
    "bert": (configured(model_type="bert"), "is a bert model, expected a causal language model"),
    "t5": (configured(model_type="t5"), "is a t5 model, expected a causal language model"),
    "looks-ahead": (
        lambda folder: tiny.save(folder, tiny.model("bert-generation")), "lets a token see those after it",
    ),
    "own-code": (configured(model_type="mine", auto_map={"AutoConfig": "own.Config"}), "own code is never run"),
    "quantized": (configured(quantization_config={"quant_method": "gptq"}), "is quantized"),
    "missing-weight": (lacking_a_weight, "no weights of the right shape for transformer.ln_f.bias"),
    "wrong-shape": (configured(n_positions=30), "no weights of the right shape for transformer.wpe.weight"),
    "other-tokenizer": (lambda folder: tiny.save(folder, tiny.model(vocab_size=100)), "a model for 100 tokens"),
    "no-begin": (without_special_tokens, "name one as bos_token"),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_a_folder_that_cannot_be_used(name, folder):
    spoil, message = FAULTS[name]
    spoil(folder)
    with pytest.raises((ValueError, OSError), match=f"^test: {folder}.*{message}.*$"):
        load(folder)


def test_wrong_arguments(model, saved, monkeypatch):
    for arguments, message in [
        ((saved, CONTEXT + 1), rf"window is 25, expected a whole number in 2\.\.{CONTEXT}"),
        ((saved, 8, 8), r"stride is 8, expected a whole number in 1\.\.7"),
        ((model,), "model is a GPT2LMHeadModel.*save_pretrained"),
        (("distilbert/distilgpt2",), "is not a folder.*write hf://OWNER/NAME"),
        (("hf://a/b/c",), "is no model's name"),
    ]:
        with pytest.raises((ValueError, TypeError, OSError), match=f"^test: .*{message}"):
            load(*arguments)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match=r"not in this machine's cache.*HF_HUB_OFFLINE"):
        load("hf://nobody/nothing")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[huggingface\]"):
        load(saved)


def test_distilgpt2_from_the_hub_and_then_offline(monkeypatch):
    name = "distilbert/distilgpt2"
    texts = [*TEXTS, "The committee met on Tuesday, and agreed on nothing.", "the end<|endoftext|>A new start", "\n\n"]
    load(f"hf://{name}@main")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_kernels=False)
    words = transformers.AutoTokenizer.from_pretrained(name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    losses, counts = (scorer := load(f"hf://{name}")).score(texts)
    with torch.no_grad():
        rows = [words(words.bos_token + text, return_tensors="pt").input_ids for text in texts]
        expected = [model(ids, labels=ids).loss.item() for ids in rows]
    assert (scorer._token_losses, scorer.window, scorer.stride) == (heads.fused_softmax, 1024, 512)
    assert counts.tolist() == [ids.numel() - 1 for ids in rows]
    np.testing.assert_allclose(losses / counts, expected, atol=1e-4, rtol=0)
