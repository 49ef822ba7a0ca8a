"""Tiny random language models in folders, and their losses as transformers gives them for one text at a time."""

import functools

import numpy as np
import tokenizers
import torch
import transformers

BEGIN, END, VOCABULARY, CONTEXT = 0, 1, 300, 24
TEXTS = [
    "the cat sat on the mat",
    "a",
    " ",
    "the dog sat",
    "Ünïcödé 😀",
    "one </s> two <s>",
    "the cat sat",
    "a cat\nand a dog sat on a log, and the mat sat on the cat, 1234567 times in all",
]
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.3,
    "bos_token_id": BEGIN,
    "eos_token_id": END,
    "pad_token_id": END,
}


@functools.cache
def _trained():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(TEXTS, VOCABULARY - 10, 1, False, ["<s>", "</s>"])
    return tokenizer.to_str()


def backend():
    return tokenizers.Tokenizer.from_str(_trained())


def tokenizer(given=None, **settings):
    settings = {"bos_token": "<s>", "eos_token": "</s>"} | settings
    return transformers.PreTrainedTokenizerFast(tokenizer_object=given or backend(), **settings)


def model(kind="gpt2", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | settings)
    built = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in built.named_parameters():
        if name.endswith("bias"):  # They start as zeros, which would hide one that is left out.
            torch.nn.init.normal_(parameter, std=0.3)
    return built


def save(folder, built, words=None, **options):
    transformers.logging.disable_progress_bar()
    built.save_pretrained(folder, **options)
    (words or tokenizer()).save_pretrained(folder)
    return folder


def reference(built, text, window=CONTEXT, stride=None, begin=BEGIN, words=None):
    """The mean loss and the number of tokens. Each token takes its loss from the first window that holds it."""
    ids = torch.tensor([begin, *(words or tokenizer())(text, add_special_tokens=False, verbose=False).input_ids])
    losses = {}
    for start in range(0, len(ids) - 1, stride or window // 2):
        if len(losses) < len(ids) - 1:
            part = ids[start : start + window]
            with torch.no_grad():
                log_p = built(part[None], use_cache=False).logits[0].double().log_softmax(-1)
            for at in range(1, len(part)):
                losses.setdefault(start + at, -log_p[at - 1, part[at]].item())
    return np.mean(list(losses.values())), len(losses)
