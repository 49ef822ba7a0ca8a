"""exp, log and related functions as branch-free arithmetic, so that loops over them vectorise.

numba would call libm once per element. These work inside kernels on float32 and float64, return the type they are
given, stay within a few ulp, and treat NaN, infinities and zeros as libm does.
"""

import fractions
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba import types

from sparkdl_criteria.backend.jit import helper, helper_by_type
from sparkdl_criteria.backend.simd.intrinsics import as_type_of, from_bits, to_bits
from sparkdl_criteria.backend.simd.vectors import element_type, where

_Function = Callable[[float], object]
#: `np.float32` or `np.float64`, which kernels use like `float`.
_FloatType = type[float]

# Exact in both float types, and unlike Python's literals they leave float32 arithmetic in float32.
ZERO, HALF, ONE, TWO = (cast(float, np.float32(value)) for value in (0, 0.5, 1, 2))

# ln 2 as a head with so few bits that its product with any exponent is exact, and the remainder.
_LN2 = {32: (0.693359375, -2.1219444005469057e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}


def _per_float_type(build: Callable[[_FloatType, np.finfo], _Function]) -> Callable[..., Any]:
    """Turn `build(float type, its limits)` into a helper, with constants of its argument's type."""

    def choose(x: types.Type) -> _Function:
        real = np.dtype(element_type(x).name).type
        return build(real, np.finfo(real))

    choose.__name__, choose.__qualname__, choose.__doc__ = build.__name__, build.__qualname__, build.__doc__
    return helper_by_type(choose)


@_per_float_type
def _reduce(real: _FloatType, info: np.finfo) -> _Function:
    """n and q with exp(x) = 2**n * (1 + q), for x within the range of exp."""
    # Adding 1.5 * 2**mantissa rounds to a whole number and leaves that number in the low bits.
    rounder, log2_e = real(1.5 * 2.0**info.nmant), real(1 / math.log(2))
    head, tail = map(real, _LN2[info.bits])
    taylor = tuple(real(1 / math.factorial(k)) for k in range(7 if info.bits == 32 else 13, 1, -1))
    degree = len(taylor)

    def implementation(x: float) -> tuple[int, float]:
        rounded = x * log2_e + rounder
        n = rounded - rounder
        r = (x - n * head) - n * tail
        series = r * taylor[0] + taylor[1]
        for k in range(2, degree):
            series = series * r + taylor[k]
        return to_bits(rounded) - to_bits(rounder), r + r * r * series

    return implementation


@_per_float_type
def exp(real: _FloatType, info: np.finfo) -> _Function:
    """e to the x."""
    lowest, highest = real((info.minexp - info.nmant - 2) * math.log(2)), real((info.maxexp + 1) * math.log(2))
    bias, shift, half_range = info.maxexp - 1, info.nmant, info.maxexp // 2

    def implementation(x: float) -> float:
        x = lowest if x < lowest else x
        n, q = _reduce(highest if x > highest else x)
        # Two factors reach the subnormals and overflow without special cases.
        first = np.int32(half_range if x > ZERO else -half_range)
        return (ONE + q) * from_bits((first + bias) << shift, x) * from_bits((n - first + bias) << shift, x)

    return implementation


@_per_float_type
def exp_nonpositive(real: _FloatType, info: np.finfo) -> _Function:
    """A cheaper exp for x <= 0 or NaN, also of a `Vector`. Results below the smallest normal number become 0."""
    lowest, bias, shift = real(info.minexp * math.log(2)), info.maxexp - 1, info.nmant

    def implementation(x: float) -> float:
        n, q = _reduce(x)
        power = from_bits((n + bias) << shift, x)
        return where(x < lowest, ZERO, power * q + power)

    return implementation


@_per_float_type
def expm1(real: _FloatType, info: np.finfo) -> _Function:
    """exp(x) - 1, accurate for tiny x."""
    lowest, highest = real(-40), real((info.maxexp + 0.25) * math.log(2))
    bias, shift = info.maxexp - 1, info.nmant

    def implementation(x: float) -> float:
        n, q = _reduce(clip(x, lowest, highest))
        half_power = from_bits((n - 1 + bias) << shift, x)  # The whole power may overflow where the result does not.
        return TWO * (half_power * q + (half_power - HALF))

    return implementation


@_per_float_type
def tanh(real: _FloatType, info: np.finfo) -> _Function:
    """The hyperbolic tangent, also of a `Vector`, through exp(-2|x|) - 1 formed without cancellation."""
    lowest, bias, shift = real(-40), info.maxexp - 1, info.nmant

    def implementation(x: float) -> float:
        exponent = TWO * math.copysign(x, -ONE)
        n, q = _reduce(where(exponent < lowest, lowest, exponent))
        power = from_bits((n + bias) << shift, x)
        less_one = power * q + (power - ONE)
        return math.copysign(less_one / (less_one + TWO), x)

    return implementation


@_per_float_type
def _log_near_one(real: _FloatType, info: np.finfo) -> _Function:
    """log(1 + f), with 1 + f between the square roots of a half and of two."""
    if info.bits == 32:  # At this precision a polynomial in f takes less time than the division below.
        near = [math.sqrt(0.5) - 1, math.sqrt(2) - 1]
        fitted = np.polynomial.Chebyshev.interpolate(lambda f: (np.log1p(f) - f) / f**2, 7, near)
        powers = tuple(map(real, fitted.convert(kind=np.polynomial.Polynomial).coef[::-1]))

        def polynomial(f: float) -> float:
            series = powers[0]
            for k in range(1, len(powers)):
                series = series * f + powers[k]
            return f * f * series + f

        return polynomial
    atanh = tuple(2 / k for k in range(21, 1, -2))

    def by_atanh(f: float) -> float:
        s = f / (TWO + f)
        square, series = s * s, atanh[0]
        for k in range(1, len(atanh)):
            series = series * square + atanh[k]
        return f - s * (f - square * series)

    return by_atanh


@_per_float_type
def log_of_normal(real: _FloatType, info: np.finfo) -> _Function:
    """A cheaper logarithm for an x that is at least the smallest normal number, or NaN."""
    root_half, ln2, infinity, shift = real(math.sqrt(0.5)), real(math.log(2)), real(math.inf), info.nmant
    whole = np.int32 if info.bits == 32 else np.int64

    def implementation(x: float) -> float:
        n = whole(to_bits(x) - to_bits(root_half)) >> shift  # numba would widen the difference to 64 bits.
        result = real(np.int32(n)) * ln2 + _log_near_one(from_bits(to_bits(x) - (n << shift), x) - ONE)
        return where(x < infinity, result, x)

    return implementation


@_per_float_type
def log(real: _FloatType, info: np.finfo) -> _Function:
    """The natural logarithm."""
    smallest, boost, log_boost = real(info.smallest_normal), real(2.0**info.nmant), real(info.nmant * math.log(2))
    infinity, nan = real(math.inf), real(math.nan)

    def implementation(x: float) -> float:
        subnormal = x < smallest
        result = log_of_normal(where(subnormal, x * boost, x))
        result = where(subnormal, result - log_boost, result)
        return where(x <= ZERO, where(x < ZERO, nan, -infinity), result)

    return implementation


@helper
def log1p(x: float) -> float:
    """log(1 + x), accurate for tiny x: what rounding took from the sum is put back to first order."""
    whole = ONE + x
    lost = (x - (whole - ONE)) / whole
    result = log_of_normal(whole) + (lost if lost == lost else ZERO)
    return where(whole <= ZERO, where(whole < ZERO, np.nan, as_type_of(-np.inf, x)), result)


@_per_float_type
def log1p_of_fraction(real: _FloatType, info: np.finfo) -> _Function:
    """A cheaper log(1 + x) for x in [0, 1] or NaN, as 2 atanh(x / (2 + x))."""
    atanh = tuple(real(2 / k) for k in range(15 if info.bits == 32 else 33, 1, -2))
    degree = len(atanh)

    def implementation(x: float) -> float:
        s = x / (TWO + x)
        square, series = s * s, atanh[0]
        for k in range(1, degree):
            series = series * square + atanh[k]
        return x - s * (x - square * series)

    return implementation


@_per_float_type
def stirling(real: _FloatType, info: np.finfo) -> _Function:
    """lgamma and digamma of 1 + x for x >= 0, without their large terms, which the caller can then cancel exactly.

    Stirling's series needs a large argument, so x is first raised by a whole `shift` that depends only on its type.
    Returns (shift, product, series, rest), where

        lgamma(1 + x) = (x + 1/2) log(x + shift) - x + series - log(product)
        digamma(1 + x) = log(x + shift) + rest
    """
    steps, terms = (4, 4) if info.bits == 32 else (8, 9)
    bernoulli = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798
    for_lgamma = tuple(real(bernoulli[k - 1] / (2 * k * (2 * k - 1))) for k in range(terms, 0, -1))
    for_digamma = tuple(real(bernoulli[k - 1] / (2 * k)) for k in range(terms, 0, -1))
    shift, constant = real(steps), real(math.sqrt(2 * math.pi) * math.exp(-steps))

    def implementation(x: float) -> tuple[float, float, float, float]:
        inverse = ONE / (x + shift)
        # Each factor is divided by x + shift, so that the product cannot overflow.
        product, derivative = ONE / constant, real(0)
        for k in range(1, steps):
            factor = (x + real(k)) * inverse
            product, derivative = product * factor, derivative * factor + product
        square, series, digamma_series = inverse * inverse, for_lgamma[0], for_digamma[0]
        for k in range(1, terms):
            series, digamma_series = series * square + for_lgamma[k], digamma_series * square + for_digamma[k]
        return shift, product, series * inverse, -inverse * (HALF + inverse * digamma_series + derivative / product)

    return implementation


@_per_float_type
def normal_tail(real: _FloatType, info: np.finfo) -> _Function:
    """For x in [0, 40] or NaN, the standard normal's mass above x and its density. Rounding x² costs x² / 2 ulp.

    Their ratio falls like 1 / x, so the mass is the density times t times a polynomial in t = 1 / (1 + x / 4).
    """
    root_half, peak = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)
    lowest_t = 1 / (1 + math.sqrt(-2 * info.minexp * math.log(2)) * 0.99 / 4)  # Near where the density underflows.

    def ratio_over_t(centred: float) -> float:
        z = root_half * 4 * (1 / (t := (centred + 1) / 2) - 1)
        rounding = float(fractions.Fraction(z) ** 2 - fractions.Fraction(z * z))
        return math.erfc(z) / 2 * math.exp(z * z) * (1 + rounding) / (peak * t)

    def fitted(function: Callable[[float], Any]) -> Any:
        order, domain = 8 if info.bits == 32 else 21, [2 * lowest_t - 1, 1]
        series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), order, domain)
        return series.convert(kind=np.polynomial.Polynomial)

    rough = fitted(ratio_over_t)  # Its own rounding costs 40 ulp in float64, which a fit to the residual removes.
    powers = tuple(map(real, (rough + fitted(lambda centred: ratio_over_t(centred) - rough(centred))).coef[::-1]))
    degree, four, height = len(powers), real(4), real(peak)

    def implementation(x: float) -> tuple[float, float]:
        t = four / (four + x)
        centred, ratio, density = TWO * t - ONE, powers[0], height * exp_nonpositive(-HALF * x * x)
        for k in range(1, degree):
            ratio = ratio * centred + powers[k]
        return density * t * ratio, density

    return implementation


@helper
def sigmoid(x: float) -> float:
    """1 / (1 + exp(-x)), without overflow, also of a `Vector`."""
    small = exp_nonpositive(math.copysign(x, -ONE))
    return where(x > ZERO, ONE, small) / (ONE + small)


@helper
def sign(x: float) -> float:
    """1, 0 or -1. NaN stays NaN."""
    return ONE if x > ZERO else (-ONE if x < ZERO else x)


@helper
def clip(x: float, lowest: float, highest: float) -> float:
    """The nearest value in a range. NaN stays NaN."""
    raised = lowest if x < lowest else x  # In two steps, each of which is one instruction.
    return highest if raised > highest else raised
