"""The kernels of the divergence between two softmaxes, a student's and a teacher's.

With s and t for a row's logits, less their maximum and over the temperature, the Kullback-Leibler divergence is

    sum(exp(t) (t - s)) / sum(exp(t)) + log(sum(exp(s)) / sum(exp(t))),

and its derivative in s is softmax(s) - softmax(t). The first of those sums is called `gap_sum` below.
"""

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of, prefetch, scratch
from sparkdl_criteria.backend.simd.rows import TERMS_PER_LANE, row_max
from sparkdl_criteria.backend.simd.transpose import transpose_rows
from sparkdl_criteria.backend.simd.vector_math import ZERO, exp_nonpositive, log
from sparkdl_criteria.backend.simd.vectors import load, load_part, splat, store, store_part, sum_of, where, width
from sparkdl_criteria.criteria.engine.loops import BLOCK, Arrays, buffered, loss_kernel
from sparkdl_criteria.criteria.engine.rowwise import list_counted_rows

#: Up to here `short_rows` is faster than `one_row`: with 10 classes it takes 40% of the time.
FEW_CLASSES = 64
# The teacher's exponentials of so many classes are kept for the gradient. Any further ones are computed again.
_KEPT = 16384
# The numbers in a tile of transposed rows.
_TILE = 2048


@helper
def _terms(s: float, t: float) -> tuple[float, float, float]:
    """What vectors of classes add to the three sums. A class that the teacher rules out adds no gap."""
    teacher_exp = exp_nonpositive(t)
    return exp_nonpositive(s), teacher_exp, teacher_exp * where(teacher_exp > 0, t - s, teacher_exp)


@helper
def _loss(student_sum: float, teacher_sum: float, gap_sum: float, temperature: float) -> float:
    divergence = gap_sum / teacher_sum + log(student_sum / teacher_sum)
    return ZERO if divergence < ZERO else temperature * temperature * divergence


@helper
def _load_rest(row: np.ndarray, at: int) -> float:
    """A vector from `at` on, with -inf beyond the end of the row."""
    return load(row, at) if at + width(row) <= len(row) else load_part(row, at, len(row) - at, -np.inf)


@helper
def one_row(student: np.ndarray, teacher: np.ndarray, grad: np.ndarray, scale: float, temperature: float) -> float:
    """A row's formula, with vectors along the classes. `grad` first holds the student's exponentials."""
    size, step, inverse = len(student), width(student), as_type_of(1 / temperature, student)
    student_max, teacher_max = row_max(student, 0, size), row_max(teacher, 0, size)
    teacher_exps = scratch(_KEPT, student)
    student_sum = teacher_sum = gap_sum = 0.0
    for start in range(0, size, TERMS_PER_LANE * step):
        student_part = teacher_part = gap_part = splat(0, student)
        for c in range(start, min(start + TERMS_PER_LANE * step, size), step):
            prefetch((student, teacher), size + c)  # The next row, while the arithmetic leaves memory idle.
            student_exp, teacher_exp, gap = _terms(
                (_load_rest(student, c) - student_max) * inverse, (_load_rest(teacher, c) - teacher_max) * inverse
            )
            student_part, teacher_part, gap_part = (
                student_part + student_exp,
                teacher_part + teacher_exp,
                gap_part + gap,
            )
            if len(grad):
                store_part(grad, c, min(size - c, step), student_exp)
                if c < _KEPT:
                    store(teacher_exps, c, teacher_exp)
        student_sum, teacher_sum = student_sum + sum_of(student_part), teacher_sum + sum_of(teacher_part)
        gap_sum += sum_of(gap_part)
    student_factor, teacher_factor = scale * temperature / student_sum, scale * temperature / teacher_sum
    for c in range(0, len(grad), step):
        if c < _KEPT:
            teacher_exp = load(teacher_exps, c)
        else:
            teacher_exp = exp_nonpositive((_load_rest(teacher, c) - teacher_max) * inverse)
        store_part(grad, c, min(size - c, step), _load_rest(grad, c) * student_factor - teacher_exp * teacher_factor)
    return _loss(student_sum, teacher_sum, gap_sum, temperature)


@helper
def _exponentiate(
    student: np.ndarray, teacher: np.ndarray, size: int, stride: int, inverse_temperature: float
) -> tuple[float, float, float]:
    """For one vector of rows in tiles of [classes, stride]: turn logits into exponentials, and return the sums."""
    student_max, teacher_max = load(student, 0), load(teacher, 0)
    for at in range(stride, size * stride, stride):
        s, t = load(student, at), load(teacher, at)
        student_max, teacher_max = where(s > student_max, s, student_max), where(t > teacher_max, t, teacher_max)
    student_sum = teacher_sum = gap_sum = splat(0, student)
    for at in range(0, size * stride, stride):
        s, t = load(student, at) - student_max, load(teacher, at) - teacher_max
        student_exp, teacher_exp, gap = _terms(s * inverse_temperature, t * inverse_temperature)
        student_sum, teacher_sum, gap_sum = student_sum + student_exp, teacher_sum + teacher_exp, gap_sum + gap
        store(student, at, student_exp)
        store(teacher, at, teacher_exp)
    return student_sum, teacher_sum, gap_sum


@loss_kernel
@buffered
@helper
def short_rows(
    first: int, scales: np.ndarray, losses: np.ndarray, grads: Arrays, inputs: Arrays, targets: Arrays, size: int,
    _: int, rows_per_sample: int, weights: np.ndarray, settings: tuple[float],
) -> None:  # fmt: skip
    """For up to `FEW_CLASSES`. Tiles of rows are transposed, so that vectors run across the rows."""
    x, y, grad = inputs[0][first * size :], targets[0][first * size :], grads[0][first * size :]
    temperature, inverse = as_type_of(settings[0], x), as_type_of(1 / settings[0], x)
    rows = scratch(BLOCK, 0)
    count = list_counted_rows(first, rows_per_sample, weights, losses, rows)
    stride = min(_TILE // size & -width(x), BLOCK)
    student, teacher, factors = scratch(_TILE, x), scratch(_TILE, x), scratch(BLOCK, x)
    student_sums, teacher_sums, gap_sums = scratch(BLOCK, x), scratch(BLOCK, x), scratch(BLOCK, x)
    for start in range(0, count, stride):
        tile = rows[start : min(start + stride, count)]
        transpose_rows(x, tile, size, student, stride, True, grad)
        transpose_rows(y, tile, size, teacher, stride, True, y)
        for k in range(len(tile) if len(grad) else 0):
            factors[k] = scales[np.uintp(tile[k])] * temperature
        for k in range(0, len(tile), width(x)):
            student_sum, teacher_sum, gap_sum = _exponentiate(student[k:], teacher[k:], size, stride, inverse)
            store(student_sums, k, student_sum)
            store(teacher_sums, k, teacher_sum)
            store(gap_sums, k, gap_sum)
            student_factor, teacher_factor = load(factors, k) / student_sum, load(factors, k) / teacher_sum
            for at in range(k, size * stride if len(grad) else 0, stride):
                store(student, at, load(student, at) * student_factor - load(teacher, at) * teacher_factor)
        if len(grad):
            transpose_rows(grad, tile, size, student, stride, False, grad)
        for k in range(len(tile)):
            gap_sums[k] = _loss(student_sums[k], teacher_sums[k], gap_sums[k], temperature)
        for k in range(len(tile)):
            losses[np.uintp(tile[k])] = gap_sums[k]
