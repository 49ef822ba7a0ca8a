"""The vectorised functions against NumPy's in a wider type."""

import numpy as np
import pytest
import torch

from sparkdl_criteria.backend.jit import kernel
from sparkdl_criteria.backend.simd import vector_math

REFERENCES = {"exp": np.exp, "log": np.log, "log1p": np.log1p, "tanh": np.tanh, "exp_nonpositive": np.exp}
REFERENCES["sigmoid"] = lambda x: 1 / (1 + np.exp(-x))
REFERENCES["log1p_of_fraction"] = np.log1p
REFERENCES["expm1"] = np.expm1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", REFERENCES)
def test_within_three_ulp_with_special_values_intact(name, dtype, rng):
    function, info = getattr(vector_math, name), np.finfo(dtype)

    @kernel
    def apply(x, out):
        for k in range(len(x)):
            out[k] = function(x[k])

    any_bits = np.frombuffer(rng.bytes(100_000 * info.bits // 8), dtype)
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, -info.max, info.smallest_subnormal]
    with np.errstate(all="ignore"):
        x = np.concatenate(
            [any_bits, rng.uniform(-2, 2, 50_000), rng.uniform(-1.1, 1.1, 50_000) * np.log(info.max), special]
        )
        x = np.minimum(np.abs(x), 1 / np.abs(x)) if name == "log1p_of_fraction" else x
        x = (-np.abs(x) if name == "exp_nonpositive" else x).astype(dtype)
        exact, result = REFERENCES[name](x.astype(np.longdouble)), np.empty_like(x)
        rounded = exact.astype(dtype)
    apply(x, result)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    flushed = info.smallest_normal if name in ("exp_nonpositive", "sigmoid") else 0
    ulp = np.abs(rounded[finite] - np.nextafter(rounded[finite], dtype(0))).clip(info.smallest_subnormal)
    assert (np.abs(result[finite] - exact[finite]) <= 3 * ulp + flushed).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_parts_of_stirlings_series_make_up_lgamma_and_digamma(dtype, rng):
    @kernel
    def apply(x, out):
        for k in range(len(x)):
            out[0, k], out[1, k], out[2, k], out[3, k] = vector_math.stirling(x[k])

    x = np.concatenate([[0, 1, 2], rng.uniform(0, 20, 1000), np.exp(rng.uniform(-40, 40, 1000))]).astype(dtype)
    apply(x, parts := np.empty((4, len(x)), dtype))
    x, (shift, product, series, rest) = x.astype(np.longdouble), parts.astype(np.longdouble)
    argument, tolerance = torch.tensor((1 + x).astype(float)), 8 * np.finfo(dtype).eps
    lgamma = (x + 0.5) * np.log(x + shift) - x + series - np.log(product)
    np.testing.assert_allclose(lgamma, argument.lgamma().numpy(), tolerance, tolerance)
    np.testing.assert_allclose(np.log(x + shift) + rest, argument.digamma().numpy(), tolerance, tolerance)
