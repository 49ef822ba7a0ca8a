"""Compiling the kernels of `train-segmenter` without Spark."""

import numpy as np

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import warming
from sparkdl_criteria.apps.segmenter import job, network, patches
from sparkdl_criteria.apps.segmenter.losses import Loss
from sparkdl_criteria.core.sequences import as_sequences
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.samples import Roles, Samples

_CLASSES = 3


def warm_up(loss: Loss = Loss.CROSS_ENTROPY) -> None:
    """Put the kernels that train and apply a segmenter of images or volumes into the disk cache."""
    random = np.random.default_rng(0)
    for rank, width in job.WIDTHS.items():
        shape = [patches.SIDES[rank]] * rank  # The kernels of convolution and pooling are chosen by the size.
        images, labels = random.random((2, 1, *shape), np.float32), random.integers(_CLASSES, size=(2, *shape))
        rows = Samples(Roles("x", "y"), [as_sequences(images), as_sequences(labels.astype(np.int32))], np.arange(2))
        model = network.new_model(rank, 1, _CLASSES, width, seed=0)
        warming.train(Plan(model, loss.criterion(rank), sdc.Adam(), 2, 1, 0, 1.0), rows)
        classes = {label: str(label) for label in range(_CLASSES)}
        network.Segmenter(model.evaluate(), classes, rank, 1, network.Scaling(None, None)).segment(images[0])
