"""Connectionist temporal classification."""

import math

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.core.sequences import Sequences
from sparkdl_criteria.criteria.engine.ctc_kernels import negative_log_likelihoods
from sparkdl_criteria.criteria.engine.sequence_labels import LabelledSteps, SequenceCriterion, indices_where


class CTCCriterion(SequenceCriterion):
    """Connectionist temporal classification from logits: the summed -log p(target), over the number of target labels.

    p(target) is the probability, under a softmax in each frame, of all paths that give the target once runs of a label
    are merged and blanks are dropped. Input is [batch, time, classes] and target [batch, labels], each an array or
    `Sequences`. Log-probabilities serve as logits too. The label -1 is left out, and with `index_base=1` so are zeros
    at the end of a row. A target may be empty; a batch without any label is divided by 1.
    Not in BigDL.

    Parameters
    ----------
    size_average : bool, default True
        Whether to divide the sum by the number of labels in all targets. PyTorch's "mean" divides each row by its own.
    blank : int, optional
        The label of the blank, which no target may hold. By default it is the first class.
    zero_infinity : bool, default False
        A target needs a frame for each label, and one more between equal neighbours. If it has too few, or scores of
        -inf rule it out, that is an error. With this option its loss and gradient are 0, and its labels still count
        in the divisor.
    index_base : {0, 1}, default 1
        The label of the first class.
    padding_value : float, optional
        Another label that is left out as -1 is, such as -100 or the blank.
    input_padding_value : float, default -inf
        A frame whose scores all have this value is padding. It is left out, and its gradient is 0.

    Examples
    --------
    >>> criterion = sdc.CTCCriterion()
    >>> round(criterion.forward(np.zeros((1, 2, 2)), [[2]]), 4)  # -log(3 of the 4 paths)
    0.2877
    >>> criterion.decode(np.eye(3)[None, [1, 1, 0, 1, 2]])[0]
    array([2, 2, 3])
    """

    def __init__(
        self,
        size_average: bool = True,
        *,
        blank: int | None = None,
        zero_infinity: bool = False,
        index_base: int = 1,
        padding_value: float | None = None,
        input_padding_value: float = -math.inf,
    ) -> None:
        super().__init__(size_average, index_base, padding_value, input_padding_value)
        self.blank = None if blank is None else checks.whole_number(self._name, "blank", blank, 0, 2**31)
        if self.blank == 0 and self.index_base == 1:
            advice = Remedy.INDEX_BASE.text(0)
            raise ValueError(f"{self._name}: blank is 0, expected a label from 1; if yours count from 0, {advice}")
        self.zero_infinity = checks.flag(self._name, "zero_infinity", zero_infinity)

    def decode(self, input: ArrayLike | Sequences) -> Sequences:
        """Greedy decoding: the likeliest label of each frame, with runs merged and then blanks dropped.

        Parameters
        ----------
        input : array-like of shape [batch, time, classes], or Sequences
            The scores. The lower label wins among equals, and a NaN is an error.

        Returns
        -------
        Sequences of int64
        """
        x, steps = self._read_input(input)
        if not len(steps.values):
            return steps
        blank, best = self._blank_label(x.values.shape[1]), x.values.argmax(axis=1)[steps.values]
        if (is_nan := np.isnan(x.values[steps.values, best])).any():  # NumPy's argmax finds a NaN first.
            raise self._nan_score(x, steps.values[is_nan.argmax()])
        labels, starts_run = best + self.index_base, np.ones(len(best) + 1, np.bool_)
        starts_run[1:-1] = best[1:] != best[:-1]
        starts_run[steps._offsets] = True
        kept = indices_where(starts_run[:-1] & (labels != blank), steps)
        return kept._with(labels[kept.values])

    def _blank_label(self, n_classes: int) -> int:
        base = self.index_base
        if self.blank is not None and not base <= self.blank < base + n_classes:
            raise ValueError(
                f"{self._name}: blank is {self.blank}, expected a label in {base}..{base + n_classes - 1}; "
                "the input needs a class for the blank too"
            )
        return base if self.blank is None else self.blank

    def _pair(self, x: Sequences, kept_steps: np.ndarray, y: Sequences, labels: Sequences) -> LabelledSteps:
        return LabelledSteps(x.values, indices_where(kept_steps, x), self._class_numbers(y, labels))

    def _losses(self, batch: LabelledSteps, scales: np.ndarray, grad: np.ndarray) -> np.ndarray:
        blank = 0 if self.blank is None else self.blank - self.index_base
        losses = negative_log_likelihoods(batch, blank, scales, grad)
        if np.count_nonzero(is_infinite := losses == np.inf):
            if not self.zero_infinity:
                raise self._cannot_align(batch, int(is_infinite.argmax()))
            losses[is_infinite] = 0
        return losses

    def _cannot_align(self, batch: LabelledSteps, row: int) -> checks.BadElement:
        frames, classes = len(batch.steps[row]), batch.classes[row]
        needed = len(classes) + np.count_nonzero(classes[1:] == classes[:-1])
        remedy = "filter such rows out, or pass zero_infinity=True to give them the loss 0"
        if frames >= needed:
            expected = f"more than 0, but scores of -inf rule out every way to align this row; {remedy}"
            return checks.BadElement(self._name, "the probability of target", (row,), 0, expected)
        expected = f"at least {needed} frames to align this row's target of length {len(classes)}"
        expected += ", with a blank between equal labels" * bool(needed > len(classes))
        return checks.BadElement(self._name, "the length of input", (row,), frames, f"{expected}; {remedy}")
