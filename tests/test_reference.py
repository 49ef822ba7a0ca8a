"""The stored values of BigDL and PyTorch."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import sparkdl_criteria as sdc


def cases(name):
    lines = (Path(__file__).parent / "reference" / f"{name}.jsonl").read_text().splitlines()
    present = [line for line in lines if all(hasattr(sdc, kind) for kind in re.findall(r'"class": ?"(\w+)"', line))]
    return [pytest.param(case, id=case["id"]) for case in map(json.loads, present)]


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


def test_no_case_is_lost_to_a_renamed_class():
    assert (len(cases("criteria")), len(cases("layers"))) == (180, 11)


@pytest.mark.parametrize("case", cases("criteria"))
def test_criterion(case):
    criterion, x, y = build(case), build(case["input"]), build(case["target"])
    for _ in range(2):
        assert_matches(criterion.backward(x, y), case["grad_input"])
        assert_matches(criterion.forward(x, y), case["output"])
        loss, gradient = criterion.forward_backward(x, y)
        assert_matches([loss, gradient], [case["output"], case["grad_input"]])


@pytest.mark.parametrize("case", cases("layers"))
def test_lookup_table(case):
    table, ids = build(case), build(case["input"])
    table.set_weights([build(case["weight"])])
    assert_matches(table.forward(ids), case["output"])
    table.backward(ids, build(case["grad_output"]))
    assert_matches(table.get_weights()[0], case["weight_after"])
    assert_matches(np.asarray(table.grad_weight), case["grad_weight"])
    assert_matches(ids, case["input"])
