"""The records of the criteria over whole sequences."""

import numpy as np
import torch
import torch.nn.functional as F
from criterion_record import CLASSES, LABELS, Record, labelled

import sparkdl_criteria as sdc

# The kernels keep a few numbers for each step, which beside the scores of so few classes is not small.
_FUSED = False
_TRANSITIONS, _START, _END = np.split(np.random.default_rng(0).standard_normal((CLASSES + 2, CLASSES)), [-2, -1])


def _frames_and_labels(rng, n):
    """Up to three labels other than the last class, with padding after them, and enough frames for any."""
    labels = rng.integers(1, CLASSES, (n, 3))
    labels[1:][np.arange(3) >= rng.integers(4, size=(n, 1))[1:]] = -1
    return 3 * rng.standard_normal((n, 5, CLASSES)), labels


def _ctc(x, y):
    lengths = (y > 0).sum(1)
    frames = torch.full_like(lengths, x.shape[1])
    return (
        F.ctc_loss(x.log_softmax(2).transpose(0, 1), y[y > 0] - 1, frames, lengths, CLASSES - 1, "sum") / lengths.sum()
    )


def _crf(x, y):
    """The forward algorithm on all rows at once. A skipped step leaves a row's state as it is."""
    transitions, start, end = torch.tensor(_TRANSITIONS), torch.tensor(_START[0]), torch.tensor(_END[0])
    alpha, gold, last = torch.zeros_like(x[:, 0]), 0, torch.full_like(y[:, 0], -1)
    for scores, labels in zip(x.unbind(1), (y - 1).unbind(1), strict=True):
        kept, begun, labels = labels >= 0, last >= 0, labels.clamp(min=0)
        reached = torch.where(begun[:, None], (alpha[:, :, None] + transitions).logsumexp(1), start)
        alpha = torch.where(kept[:, None], reached + scores, alpha)
        entered = torch.where(begun, transitions[last, labels], start[labels])
        gold = gold + kept * (entered + scores.gather(1, labels[:, None])[:, 0])
        last = torch.where(kept, labels, last)
    return ((alpha + end).logsumexp(1) - gold - end[last])[last >= 0].sum() / (y > 0).sum()


RECORDS = {
    "ctc": Record(sdc.CTCCriterion(blank=CLASSES), _frames_and_labels, _ctc, LABELS, fused=_FUSED),
    "crf": Record(
        sdc.CRFCriterion(CLASSES, init_transitions=_TRANSITIONS, init_start=_START, init_end=_END),
        labelled(4),
        _crf,
        LABELS,
        fused=_FUSED,
    ),
}
