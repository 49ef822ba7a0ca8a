"""What layers refuse, and in which words."""

import numpy as np
import pytest
from layer_helpers import after_forward
from models import branches, chain

import sparkdl_criteria as sdc


def test_refused_weights_change_nothing():
    layer = sdc.Linear(2, 3)
    before = layer.get_weights()
    with pytest.raises(ValueError, match=r"Linear: bias has shape \(2,\), expected \(3,\)"):
        layer.set_weights([np.ones((3, 2)), np.ones(2)])
    np.testing.assert_equal(layer.get_weights(), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sdc.LookupTable(12, 2).forward([3, 0]), r"^LookupTable: input\[1\] is 0, expected an id in 1\.\.12"),
        (lambda: sdc.LookupTable(12, 2).forward([[13]]), r"input\[0, 0\] is 13"),
        (lambda: sdc.LookupTable(12, 2).forward([1.5]), "is 1.5"),
        (lambda: sdc.LookupTable(12, 2).forward([np.nan]), "is nan"),
        (lambda: sdc.LookupTable(12, 2, index_base=0).forward([-1]), r"is -1, expected an id in 0\.\.11"),
        (lambda: chain(sdc.LookupTable(3, 2, mask_zero=True)).forward([[1, 0, 0], [0, 1, 4]]), r"input\[1, 2\] is 4"),
        (lambda: sdc.TimeDistributed(sdc.LookupTable(3, 2)).forward([[1, 1], [4, 1]]), r"input\[1, 0\] is 4"),
        (lambda: sdc.LookupTable(3, 2, mask_zero=True, index_base=0), "needs a padding_value"),
        (lambda: sdc.Linear(4, 2).forward(np.ones((2, 3))), r"\(2, 3\), expected a last axis of 4"),
        (lambda: sdc.Linear(3, 2).forward(sdc.Sequences([1, 2, 3], [1, 2])), r"\(2, time\)"),
        (lambda: sdc.Linear(0, 2), "input_size is 0"),
        (lambda: sdc.Linear(2, 2).backward(np.ones(2), np.ones(2)), "call forward"),
        (
            lambda: after_forward(sdc.ReLU(), np.ones(2)).backward(np.ones(2), np.ones(3)),
            r"grad_output has shape \(3,\)",
        ),
        (lambda: after_forward(sdc.ReLU(), np.ones(2)).backward(np.ones(3), np.ones(2)), r"input has shape \(3,\)"),
        (lambda: sdc.TemporalConvolution(2, 2, 3).forward(np.ones((1, 2, 2))), "at least 3 time steps"),
        (lambda: sdc.TemporalConvolution(2, 2, 3, 2, same_length=True), "stride_w is 2"),
        (lambda: sdc.Reshape([5]).forward(np.ones((2, 3))), r"\(2, 3\), expected 5 numbers per sample"),
        (lambda: sdc.CAddTable().forward([[1, 2], [[1], [2]]]), r"\[\(2,\), \(2, 1\)\], expected members of one shape"),
        (lambda: sdc.CAddTable().forward(np.ones((2, 2))), "one array, expected a list of arrays"),
        (lambda: sdc.JoinTable(1).forward([np.ones((1, 2)), np.ones((1, 3))]), "differ only in dimension 1"),
        (lambda: sdc.JoinTable(3).forward([np.ones((1, 2))]), "have a dimension 3"),
        (lambda: sdc.JoinTable(0), "counted from 1"),
        (lambda: sdc.SelectTable(0), "index is 0, expected a position counted from 1"),
        (lambda: sdc.SelectTable(-3).forward([[1], [2]]), "a table of 2, expected a list with a member -3"),
        (lambda: sdc.SelectTable(1).forward(np.ones(2)), "input is one array"),
        (lambda: sdc.CSubTable().forward([[1], [2], [3]]), "a table of 3, expected 2 members"),
        (lambda: sdc.CMulTable().forward([[1, 2], [3]]), "nothing is broadcast"),
        (lambda: sdc.DotProduct().forward([np.ones((2, 3)), np.ones((3, 2))]), r"\(3, 2\)\], expected members of one"),
        (lambda: sdc.DotProduct().forward([sdc.Sequences([1, 2], [2])] * 2), "a last axis of features"),
        (lambda: sdc.TimeDistributed(sdc.JoinTable(1)).forward([np.ones((1, 2, 3))]), "pass n_input_dims=1"),
        (lambda: sdc.ConcatTable().forward([1]), "no layers"),
        (lambda: branches(sdc.ParallelTable, sdc.ReLU()).forward([[1], [2]]), "a table of 2, expected .* each of 1"),
        (
            lambda: branches(sdc.ParallelTable, sdc.ReLU(), sdc.LookupTable(2, 1)).forward([[1], [1, 3]]),
            r"input\[1\]\[1\] is 3",
        ),
        (lambda: chain(branches(sdc.ConcatTable, sdc.ReLU()), sdc.ReLU()).forward([1]), "^ReLU: input is a table of 1"),
        (lambda: sdc.L2Regularizer(-1), "l2 is -1"),
        (lambda: sdc.Dropout(1), r"init_p is 1, expected a number in \[0, 1\)"),
        (lambda: sdc.Sequential().add(sdc.ReLU), "expected an instance"),
        (lambda: (model := sdc.Sequential()).add(sdc.TimeDistributed(model)), "cannot hold itself"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
