"""The stored values of BigDL and PyTorch."""

import json
from pathlib import Path

import numpy as np
import pytest

import sparkdl_criteria as sdc


def cases(name):
    lines = (Path(__file__).parent / "reference" / f"{name}.jsonl").read_text().splitlines()
    return [pytest.param(case, id=case["id"]) for case in map(json.loads, lines)]


def build(value):
    if isinstance(value, list):
        return [build(member) for member in value]
    if not isinstance(value, dict):
        return value
    if "class" not in value:
        return np.array(value["data"], value["dtype"]).reshape(value["shape"])
    made = getattr(sdc, value["class"])(*build(value["args"]), **{k: build(v) for k, v in value["kwargs"].items()})
    for method, *arguments in value.get("calls", []):
        getattr(made, method)(*build(arguments))
    return made


def assert_matches(actual, stored):
    if isinstance(stored, list):
        for one, other in zip(actual, stored, strict=True):
            assert_matches(one, other)
    else:
        np.testing.assert_allclose(actual, build(stored), rtol=1e-4, atol=1e-5, strict=isinstance(stored, dict))


@pytest.mark.parametrize("case", cases("criteria"))
def test_criterion(case):
    criterion, x, y = build(case), build(case["input"]), build(case["target"])
    for _ in range(2):
        assert_matches(criterion.backward(x, y), case["grad_input"])
        assert_matches(criterion.forward(x, y), case["output"])
        loss, gradient = criterion.forward_backward(x, y)
        assert_matches([loss, gradient], [case["output"], case["grad_input"]])


@pytest.mark.parametrize("case", cases("layers"))
def test_layer(case):
    layer, x, is_table = build(case), build(case["input"]), "weight" in case
    for training in (True, False):
        layer.training(training).zero_grad_parameters()
        if is_table:
            layer.set_weights([build(case["weight"])])
        if "pool_input" in case:
            layer.pooling_layer.training(training).forward(build(case["pool_input"]))
        assert_matches(layer.forward(x), case["output"])
        gradient = layer.backward(x, build(case["grad_output"]))
        if is_table:
            assert_matches([layer.weight, np.asarray(layer.grad_weight)], [case["weight_after"], case["grad_weight"]])
        else:
            assert_matches(gradient, case["grad_input"])
        assert_matches(x, case["input"])
