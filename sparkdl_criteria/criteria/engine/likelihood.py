"""The kernels of negative log-likelihood."""

from typing import Any

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of, scratch
from sparkdl_criteria.backend.simd.streaming import BUFFER_SIZE, BUFFER_STEP, is_large, stream
from sparkdl_criteria.backend.simd.vector_math import ZERO, log
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED, Labels, class_weight, plane_run, read_classes, weigh
from sparkdl_criteria.criteria.engine.loops import BLOCK, clear, loss_kernel

_LEAST_PROBABILITY = 1e-8


@helper
def likelihood(score: float, logarithmic: bool) -> tuple[float, float]:
    """The negative log-likelihood of a label's score, and its derivative."""
    if logarithmic:
        return -score, -1.0
    if score < _LEAST_PROBABILITY or score > 1:
        return -log(_LEAST_PROBABILITY if score < 1 else 1.0), 0.0
    return -log(score), -1 / score


@loss_kernel
@helper
def rows(first: int, scales: Any, losses: Any, grads: Any, inputs: Any, given: Labels, logarithmic: bool) -> None:
    """The gradient is nearly all zeros, so a stage is cleared once and then only where it was written."""
    size, weights = given.n_classes, given.weights
    labels, pulls = read_classes(given, first, scratch(BLOCK, np.int32(0))[: len(losses)]), scratch(BLOCK, losses)
    x, slopes = inputs[0][first * size :], grads[0][first * size :][: len(labels) * size]
    for k, label in enumerate(labels):
        losses[k] = pulls[k] = ZERO
        if label != SKIPPED:
            loss, slope = likelihood(np.float64(x[k * size + label]), logarithmic)
            weight = class_weight(weights, label)
            losses[k], pulls[k] = weigh(weight, loss), weight * slope * scales[k]
    stages = is_large(grads[0]) and size <= BUFFER_SIZE
    step = max(BUFFER_STEP // size, 1) if stages else len(labels)
    room = scratch(BUFFER_SIZE, losses)[: step * size] if stages else slopes
    clear(room)
    for done in range(0, len(labels) if len(slopes) else 0, step):
        some = labels[done : done + step]
        for k, label in enumerate(some):
            room[k * size + max(label, 0)] = pulls[done + k]
        if stages:
            stream(room, slopes[done * size : (done + step) * size], (), 0)
            for k, label in enumerate(some):
                room[k * size + max(label, 0)] = ZERO


@loss_kernel
@helper
def planes(first: int, scales: Any, losses: Any, grads: Any, inputs: Any, given: Labels, plane: int) -> None:
    """Streams through every class. Fetching each label's score alone would wait for memory at each pixel."""
    size, weights = given.n_classes, given.weights
    labels, done = read_classes(given, first, scratch(BLOCK, np.int32(0))[: len(losses)]), 0
    stage, stages = scratch(BLOCK, losses), is_large(grads[0])
    clear(losses)
    while done < len(labels):
        at, run = plane_run(first, done, labels, size, plane)
        own_losses, own_scales = losses[done:], scales[done:]
        for c in range(size):
            x, slopes = inputs[0][at + c * plane :], grads[0][at + c * plane :][: len(run)]
            weight, results = as_type_of(class_weight(weights, c), x), stage if stages else slopes
            for k in range(len(run)):
                loss, before = as_type_of(weigh(weight, -x[k]), x), own_losses[k]
                own_losses[k] = before + (loss if run[k] == np.int32(c) else ZERO)
            for k in range(len(slopes)):
                slope = -weight * own_scales[k]
                results[k] = slope if run[k] == np.int32(c) else ZERO
            if stages:
                stream(stage, slopes, x, plane if c + 1 < size else len(run) - c * plane)
        done += len(run)
