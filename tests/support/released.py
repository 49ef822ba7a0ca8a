"""What release 0.1.0 (commit 1fca24d) stored in fixtures/release-0.1.0. Later code must open all of it."""

from pathlib import Path

import numpy as np
from models import branches, chain

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import fit

FIXTURES = Path(__file__).parents[1] / "fixtures"
FOLDER = FIXTURES / "release-0.1.0"


def models():
    """Models that hold every layer of the release between them, each with an input."""
    rng, tied = np.random.default_rng(0), sdc.Linear(4, 4, wRegularizer=sdc.L1L2Regularizer(0.1, 0.2))
    pool, pool3 = sdc.SpatialMaxPooling(2, 2, 2, 2), sdc.VolumetricMaxPooling(2, 2, 2, 2, 2, 2)
    text = chain(
        sdc.LookupTable(9, 3, max_norm=1.5, wRegularizer=sdc.L2Regularizer(0.1)),
        sdc.TemporalConvolution(3, 4, 2),
        sdc.BiRecurrent(sdc.JoinTable(3)).add(sdc.LSTM(4, 2)),
        sdc.Recurrent().add(sdc.GRU(4, 4)),
        sdc.TimeDistributed(tied),
        sdc.TemporalMaxPooling(2),
        branches(sdc.ConcatTable, tied, sdc.Identity()),
        branches(sdc.ParallelTable, sdc.Tanh(), sdc.Sigmoid()),
        sdc.CAddTable(),
        sdc.Dropout(0.3),
        sdc.LogSoftMax(),
    )
    image = chain(
        sdc.SpatialConvolution(2, 3, 3, 3, 1, 1, 1, 1, bRegularizer=sdc.L1Regularizer(0.1)),
        sdc.ReLU(),
        pool,
        sdc.SpatialMaxUnpooling(pool),
        sdc.SpatialDilatedMaxPooling(2, 2, 1, 1, 0, 0, 2, 2),
        sdc.SpatialAveragePooling(2, 2, 1, 1, ceil_mode=True),
        sdc.SpatialAdaptiveMaxPooling(4, 3),
        sdc.SpatialAdaptiveAveragePooling(2, 2),
        sdc.Reshape([12]),
    )
    volume = chain(
        sdc.VolumetricConvolution(1, 2, 1, 3, 3, 1, 1, 1, 0, 1, 1),
        pool3,
        sdc.VolumetricMaxUnpooling(pool3),
        sdc.VolumetricDilatedMaxPooling(2, 2, 2, 1, 1, 1),
        sdc.VolumetricAveragePooling(2, 2, 2, 1, 1, 1),
        sdc.VolumetricAdaptiveMaxPooling(3, 3, 3),
        sdc.VolumetricAdaptiveAveragePooling(2, 2, 2),
    )
    return {
        "text": (text.reset(seed=1).evaluate(), rng.integers(1, 10, (2, 6))),
        "image": (image.reset(seed=2), rng.standard_normal((2, 2, 8, 8))),
        "volume": (volume.reset(seed=3), rng.standard_normal((2, 1, 6, 6, 6))),
    }


def optimizers():
    schedule = sdc.SequentialSchedule().add(sdc.Warmup(0.01), 3).add(sdc.Step(2, 0.5), 4).add(sdc.Cosine(9), 9)
    return {"sgd": sdc.SGD(0.1, 0.0, 0.01, 0.9, learning_rate_schedule=schedule), "adam": sdc.Adam(0.02, 0.1, 0.8)}


def sentences(spark):
    words = "sequence(int(id % 5) + 1, int(id % 5 + id % 4) + 1)"
    return spark.range(0, 40, 1, 2).selectExpr(f"{words} features", f"transform({words}, w -> w % 3 + 1) label")


def train(spark, folder, epochs):
    """Four steps to an epoch, with a criterion that has weights and a loss of several sums."""
    model = chain(sdc.LookupTable(9, 3), sdc.Dropout(0.2), sdc.Recurrent().add(sdc.GRU(3, 4))).reset(seed=0)
    parts = sdc.MultiCriterion().add(sdc.LinearCrossEntropyCriterion(4, 3), 2.0)
    criterion = sdc.TimeDistributedMaskCriterion(parts.add(sdc.CrossEntropyCriterion([1, 2, 3, 4]))).reset(seed=1)
    for trainable in (model, criterion):
        trainable.set_weights([weight.astype(np.float64) for weight in trainable.get_weights()])
    settings = {"batch_size": 10, "validation": sentences(spark), "checkpoint_seconds": 0, "progress": False}
    optimizer = optimizers()["sgd"]
    return fit(
        sentences(spark), model, criterion, optimizer=optimizer, epochs=epochs, checkpoint_dir=folder, **settings
    )
