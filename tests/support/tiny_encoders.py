"""Encoders with random weights and tokenizers of a few pieces, in folders such as `save_pretrained` writes."""

import string

import torch
import transformers

LETTERS = string.ascii_letters + "[]<>/?'"
#: Each takes 12 pieces, the two special ones included.
WINDOW = 12


def save(kind, folder):
    """BERT has word pieces, and RoBERTa bytes with the space as a part of a piece. No tokenizer states a limit."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"initializer_range": 0.2, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    if kind == "bert":
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
        tokenizer = transformers.BertTokenizer({piece: k for k, piece in enumerate(pieces)}, do_lower_case=False)
        config = transformers.BertConfig(vocab_size=len(pieces), max_position_embeddings=WINDOW, **sizes)
    else:
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *LETTERS, *(f"Ġ{letter}" for letter in LETTERS)]
        merges = [("Ġ", letter) for letter in LETTERS]
        tokenizer = transformers.RobertaTokenizer({piece: k for k, piece in enumerate(pieces)}, merges)
        config = transformers.RobertaConfig(vocab_size=len(pieces), max_position_embeddings=WINDOW + 2, **sizes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
