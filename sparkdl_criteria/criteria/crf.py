"""A linear-chain conditional random field."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.parameter import Parameter
from sparkdl_criteria.core.sequences import Sequences
from sparkdl_criteria.core.tags import TagScheme
from sparkdl_criteria.criteria.engine.crf_kernels import Chain, best_paths, negative_log_likelihoods
from sparkdl_criteria.criteria.engine.sequence_labels import LabelledSteps, SequenceCriterion


class CRFCriterion(SequenceCriterion):
    """The negative log-likelihood of a linear-chain conditional random field, divided by the number of steps.

        score(y) = start[y[0]] + sum(x[t, y[t]]) + sum(transitions[y[t - 1], y[t]]) + end[y[-1]]
        loss = log(the sum of exp(score) over all paths) - score(target)

    Input is [batch, time, n_classes] and target [batch, time], each an array or `Sequences`. A step with the label -1
    is left out wherever it stands, so that its neighbours follow each other. With `index_base=1`, zeros at the end of
    a row are padding too. The scores of such steps do not count, and their gradient is 0.

    The weights are transitions [from, to], start and end, in this order, and begin at 0. As in a layer, each `backward`
    or `forward_backward` adds to their gradients until `zero_grad_parameters`. Not in BigDL.

    Parameters
    ----------
    n_classes : int
        The number of tags.
    size_average : bool, default True
        Whether to divide the sum over the sequences by the number of their steps.
    tags : list of str, optional
        The name of each class in BIO, BIOES or BILOU, such as "O", "B-PER" and "I-PER". Ill-formed paths are then
        ruled out, in the loss and in `decode`. An ill-formed target is read as the well-formed one with the spans that
        the CoNLL scorer finds in it. So an "I-PER" that opens an entity, as in IOB1 files, counts as "B-PER".
    index_base : {0, 1}, default 1
        The label of the first class.
    padding_value : float, optional
        Another label that is left out as -1 is, such as -100.
    input_padding_value : float, default -inf
        A step whose scores all have this value is padding. `decode` leaves it out, and it must have no label.
    init_transitions, init_start, init_end : array-like, optional
        The initial weights, [n_classes, n_classes], [n_classes] and [n_classes].

    Examples
    --------
    >>> criterion = sdc.CRFCriterion(3, tags=["O", "B-PER", "I-PER"])
    >>> round(criterion.forward(np.zeros((1, 2, 3)), [[2, 3]]), 4)  # log(5 well-formed paths) / 2 steps
    0.8047
    >>> criterion.decode([[[0.0, 1.0, 2.0], [0.0, 0.0, 2.0]]])[0]
    array([2, 3])
    """

    def __init__(
        self,
        n_classes: int,
        size_average: bool = True,
        *,
        tags: Sequence[str] | None = None,
        index_base: int = 1,
        padding_value: float | None = None,
        input_padding_value: float = -math.inf,
        init_transitions: ArrayLike | None = None,
        init_start: ArrayLike | None = None,
        init_end: ArrayLike | None = None,
    ) -> None:
        super().__init__(size_average, index_base, padding_value, input_padding_value)
        self.n_classes = size = checks.whole_number(self._name, "n_classes", n_classes)
        self._weights = [
            Parameter._drawn(self._name, name, shape, _zeros, np.zeros(shape, np.float32) if given is None else given)
            for name, shape, given in (
                ("transitions", (size, size), init_transitions),
                ("start", (size,), init_start),
                ("end", (size,), init_end),
            )
        ]
        self._tags = None if tags is None else self._checked_tags(tags)
        try:
            self._scheme = None if self._tags is None else TagScheme(self._tags)
        except ValueError as error:
            raise ValueError(f"{self._name}: in tags, {error}; leave tags out to allow every path") from None

    @property
    def tags(self) -> list[str] | None:
        """The name of each class, if they were given."""
        return None if self._tags is None else list(self._tags)

    def decode(self, input: ArrayLike | Sequences) -> Sequences:
        """The path with the highest score for each sequence, by the Viterbi algorithm.

        Among equal paths it takes the lowest last label, then the lowest before that, and so on.

        Parameters
        ----------
        input : array-like of shape [batch, time, n_classes], or Sequences
            The scores. A NaN is an error.

        Returns
        -------
        Sequences of int64
            A label for each step that is not padding.
        """
        x, steps = self._read_input(input)
        classes, bad = best_paths(self._chain(), x.values, steps)
        if bad >= 0:
            raise self._nan_score(x, bad)
        return steps._with(classes + self.index_base)

    def freeze(self) -> "CRFCriterion":
        """Keep training from moving the weights, and return this criterion."""
        for parameter in self._weights:
            parameter.frozen = True
        return self

    def unfreeze(self) -> "CRFCriterion":
        """Let training move the weights again, and return this criterion."""
        for parameter in self._weights:
            parameter.frozen = False
        return self

    def _checked_tags(self, tags: Sequence[str]) -> list[str]:
        is_list = isinstance(tags, Sequence | np.ndarray) and not isinstance(tags, str)
        if not (is_list and all(isinstance(tag, str) for tag in tags)):
            raise TypeError(f"{self._name}: tags is {tags!r:.60}, expected a list of names in the order of the classes")
        if len(tags) != self.n_classes:
            raise ValueError(f"{self._name}: tags has {len(tags)} names, expected one for each of {self.n_classes}")
        return list(map(str, tags))

    def _local_parameters(self) -> list[Parameter]:
        return list(self._weights)

    def _classes(self) -> int:
        return self.n_classes

    def _chain(self) -> Chain:
        weights, scheme = [parameter.value for parameter in self._weights], self._scheme
        if scheme is not None:
            allowed = scheme.may_follow, scheme.may_start, scheme.may_end
            weights = [np.where(mask, weight, -np.inf) for mask, weight in zip(allowed, weights, strict=True)]
        return Chain.of(*weights)

    def _pair(self, x: Sequences, kept_steps: np.ndarray, y: Sequences, labels: Sequences) -> LabelledSteps:
        steps = labels.values
        if not np.array_equal(x._offsets, y._offsets):  # One of them may have padding where the other has ended.
            if len(unlabelled := np.flatnonzero(kept_steps & (x._steps() >= np.repeat(y.lengths, x.lengths)))):
                row = int(np.searchsorted(x._offsets, unlabelled[0], side="right")) - 1
                raise self._bad_length(x, y, row)
            steps = steps + np.repeat((x._offsets - y._offsets)[:-1], labels.lengths)
            if len(beyond := np.flatnonzero(steps >= np.repeat(x._offsets[1:], labels.lengths))):
                raise self._bad_length(x, y, int(np.searchsorted(labels._offsets, beyond[0], side="right")) - 1)
        if not (has_step := kept_steps[steps]).all():
            expected = f"-1, since all scores of that step are the input_padding_value, {self.input_padding_value}"
            index = labels.values[has_step.argmin()]
            raise y._reindex_error(checks.bad_element(self._name, "target", y.values, index, expected))
        classes = self._class_numbers(y, labels)
        return LabelledSteps(
            x.values, labels._with(steps), classes if self._scheme is None else self._scheme.repaired(classes)
        )

    def _bad_length(self, x: Sequences, y: Sequences, row: int) -> checks.BadElement:
        expected = f"{len(x[row])}, a label for each step of the input; give the label -1 to steps that have none"
        return checks.BadElement(self._name, "the length of target", (row,), len(y[row]), expected)

    def _losses(self, batch: LabelledSteps, scales: np.ndarray, grad: np.ndarray) -> np.ndarray:
        losses, weight_grads = negative_log_likelihoods(self._chain(), batch, scales, grad)
        for parameter, weight_grad in zip(self._weights, weight_grads, strict=False):
            if not parameter.frozen:
                parameter._grad_values[...] += weight_grad
        return losses


def _zeros(random: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    return np.zeros(shape, dtype)
