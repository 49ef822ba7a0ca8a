"""The kernels of negative log-likelihood."""

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of, scratch
from sparkdl_criteria.backend.simd.streaming import BUFFER_SIZE, BUFFER_STEP, is_large, stream
from sparkdl_criteria.backend.simd.vector_math import ZERO, log
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED, Labels, class_weight, plane_run, read_classes, weigh
from sparkdl_criteria.criteria.engine.loops import BLOCK, Arrays, clear, loss_kernel

_MIN_PROBABILITY = 1e-8


@helper
def likelihood(score: float, is_log: bool) -> tuple[float, float]:
    """The negative log-likelihood of a label's probability or log-probability, and its derivative."""
    if is_log:
        return -score, -1.0
    if score < _MIN_PROBABILITY or score > 1:
        return -log(_MIN_PROBABILITY if score < 1 else 1.0), 0.0
    return -log(score), -1 / score


@loss_kernel
@helper
def rows(
    first: int, scales: np.ndarray, losses: np.ndarray, grads: Arrays, inputs: Arrays, labels: Labels, is_log: bool
) -> None:
    """For [batch, classes].

    A large gradient is streamed from a buffer. It is nearly all zeros, so the buffer is cleared once, and after that
    only where it was written.
    """
    size, weights = labels.n_classes, labels.weights
    classes = read_classes(labels, first, scratch(BLOCK, np.int32(0))[: len(losses)])
    label_grads = scratch(BLOCK, losses)
    x, grad = inputs[0][first * size :], grads[0][first * size :][: len(classes) * size]
    for k, label in enumerate(classes):
        losses[k] = label_grads[k] = ZERO
        if label != SKIPPED:
            loss, derivative = likelihood(np.float64(x[k * size + label]), is_log)
            weight = class_weight(weights, label)
            losses[k], label_grads[k] = weigh(weight, loss), weight * derivative * scales[k]
    streams = is_large(grads[0]) and size <= BUFFER_SIZE
    step = max(BUFFER_STEP // size, 1) if streams else len(classes)
    out = scratch(BUFFER_SIZE, losses)[: step * size] if streams else grad
    clear(out)
    for done in range(0, len(classes) if len(grad) else 0, step):
        step_classes = classes[done : done + step]
        for k, label in enumerate(step_classes):
            out[k * size + max(label, 0)] = label_grads[done + k]
        if streams:
            stream(out, grad[done * size : (done + step) * size], (), 0)
            for k, label in enumerate(step_classes):
                out[k * size + max(label, 0)] = ZERO


@loss_kernel
@helper
def planes(
    first: int, scales: np.ndarray, losses: np.ndarray, grads: Arrays, inputs: Arrays, labels: Labels, plane: int
) -> None:
    """For [batch, classes, plane]. Every class is read, as gathering the labels' scores would stall at each pixel."""
    size, weights = labels.n_classes, labels.weights
    classes, done = read_classes(labels, first, scratch(BLOCK, np.int32(0))[: len(losses)]), 0
    buffer, streams = scratch(BLOCK, losses), is_large(grads[0])
    clear(losses)
    while done < len(classes):
        at, run = plane_run(first, done, classes, size, plane)
        run_losses, run_scales = losses[done:], scales[done:]
        for c in range(size):
            x, grad = inputs[0][at + c * plane :], grads[0][at + c * plane :][: len(run)]
            weight, out = as_type_of(class_weight(weights, c), x), buffer if streams else grad
            for k in range(len(run)):
                loss, before = as_type_of(weigh(weight, -x[k]), x), run_losses[k]
                run_losses[k] = before + (loss if run[k] == np.int32(c) else ZERO)
            for k in range(len(grad)):
                label_grad = -weight * run_scales[k]
                out[k] = label_grad if run[k] == np.int32(c) else ZERO
            if streams:
                stream(buffer, grad, (x,), plane if c + 1 < size else len(run) - c * plane)
        done += len(run)
