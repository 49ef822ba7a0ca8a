"""A transformer of PyTorch's own parts, which a worker imports in a fraction of the time that transformers takes."""

import torch
from torch import nn


class Encoder(nn.Module):
    """Two numbers for each sequence of up to 40 ids."""

    def __init__(self, vocabulary=50, dropout=0.0):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, 16), nn.Embedding(40, 16)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True)
        self.head = nn.Linear(16, 2)

    def forward(self, ids, attention_mask=None):
        hidden = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        padding = None if attention_mask is None else attention_mask == 0
        return self.head(self.block(hidden, src_key_padding_mask=padding)[:, 0])


def seeded(cls, *arguments, **options):
    torch.manual_seed(0)
    return cls(*arguments, **options)


def rows(spark, count=200):
    """Sequences of 1 to 37 ids below 50, each with two numbers as its target."""
    ids = "transform(sequence(0, id * 7 % 37), k -> (id + k * k) % 50) features"
    return spark.range(0, count, 1, 2).selectExpr(ids, f"array(float(id % 2), float(id / {count})) label")
