"""What layers refuse, and in which words."""

import numpy as np
import pytest
from layer_helpers import after_forward
from models import branches, chain

import sparkdl_criteria as sdc

RAGGED = sdc.Sequences(np.ones((3, 1)), [2, 0, 1])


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
        (lambda: sdc.TemporalConvolution(2, 2, 3, dilation=2).forward(np.ones((1, 4, 2))), "at least 5 time steps"),
        (lambda: sdc.TemporalConvolution(2, 2, 3, dilation=0), "dilation is 0"),
        (lambda: sdc.TemporalConvolution(2, 2, 3, causal="yes"), "causal is 'yes', expected True or False"),
        (lambda: sdc.Sum(3).forward(np.ones((2, 2))), r"^Sum: input has shape \(2, 2\), expected a dimension 3"),
        (lambda: sdc.Sum().forward(RAGGED), "other than that of the samples; .* time, is 2"),
        (lambda: sdc.TimeDistributed(sdc.Max(1)).forward(np.ones((2, 2, 2))), "other than that of the samples"),
        (lambda: sdc.Mean(3).forward(np.ones((2, 2, 0))), "a dimension 3 that is not empty"),
        (lambda: sdc.Max(0), "^Max: dim is 0, expected an axis counted from 1"),
        (lambda: sdc.Max(1, 1.5), "num_input_dims is 1.5"),
        (lambda: sdc.Select(2, 0), "index is 0, expected a position counted from 1"),
        (lambda: sdc.Select(2, 5).forward(np.ones((2, 4))), r"at least 5 in dimension 2 for Select\(dim=2, index=5\)"),
        (lambda: sdc.Select(-1, -1).forward(np.ones((2, 2, 0))), "at least 1 in dimension 3"),
        (lambda: sdc.Select(2, -2).forward(RAGGED), r"the length of input\[2\] is 1, expected at least 2 steps"),
        (lambda: sdc.Narrow(2, 2, 2).forward(RAGGED), r"the length of input\[0\] is 2, expected at least 3 steps"),
        (lambda: sdc.Narrow(1, 3, -3).forward(np.ones(3)), "at least 4 in dimension 1"),
        (lambda: sdc.Narrow(2, 1, 0), "length is 0"),
        (lambda: sdc.Narrow(2, -2, 3), r"length is 3, expected one in -2\.\.2 after offset -2"),
        (lambda: sdc.RepeatOverTime().forward([RAGGED, np.ones((3, 2))]), r"features of \[batch, \.\.\.\] and then"),
        (lambda: sdc.RepeatOverTime().forward([np.ones((2, 2)), RAGGED]), r"\[\(2, 2\), \(3, time, 1\)\]"),
        (lambda: sdc.RepeatOverTime().forward([np.ones(3), np.ones(3)]), "their sequences"),
        (lambda: sdc.RepeatOverTime().forward([np.ones(3)]), "a table of 1, expected 2 members"),
        (lambda: sdc.Squeeze(2).forward(np.ones((1, 3))), "a length of 1 in dimension 2"),
        (lambda: sdc.Squeeze(2).forward(RAGGED), "an axis other than time"),
        (lambda: sdc.Unsqueeze(2).forward(RAGGED), r"in 3\.\.4, after the samples and their steps"),
        (lambda: sdc.Unsqueeze(-3).forward(np.ones(2)), r"pos -3; this input has it in 1\.\.2"),
        (lambda: sdc.Transpose((2, 3)), r"a list of pairs, such as \[\(2, 3\)\]"),
        (lambda: sdc.Transpose([(2, 0)]), r"permutations\[0\]\[1\] is 0"),
        (lambda: sdc.Transpose([(2, 4)]).forward(np.ones((1, 2, 3))), "a dimension 4"),
        (lambda: sdc.Transpose([(2, 3)]).forward(RAGGED), "sequences of one length"),
        (lambda: sdc.SoftMax().forward(sdc.Sequences([1, 2], [2])), "over time, pass dimension=2"),
        (lambda: sdc.SoftMax().forward(sdc.Sequences(np.ones((2, 2, 2)), [2])), "in a TimeDistributed"),
        (lambda: sdc.SoftPlus(0), r"beta is 0, expected a number in \(0, inf\)"),
        (lambda: sdc.LeakyReLU(True), "negval is True"),
        (lambda: sdc.ELU(np.nan), "alpha is nan"),
        (lambda: sdc.Normalize(0), r"p is 0, expected a number in \(0, inf\]"),
        (lambda: sdc.Normalize(2).forward(np.ones((2, 0))), "an axis of features"),
        (lambda: sdc.LayerNormalization(3).forward(RAGGED), r"\(3, time, 1\), expected a last axis of 3"),
        (lambda: sdc.LayerNormalization(3, init_bias=[1, 2]), r"bias has shape \(2,\), expected \(3,\)"),
        (lambda: sdc.UpSampling1D(0), "length is 0"),
        (lambda: sdc.UpSampling1D(2).forward(np.ones(3)), r"expected \[batch, time, \.\.\.\]"),
        (lambda: sdc.UpSampling2D(2), r"size is 2, expected 2 factors, such as \[2, 2\]"),
        (lambda: sdc.UpSampling2D([2, 2]).forward(RAGGED), r"expected \[batch, channels, height, width\]"),
        (lambda: sdc.UpSampling3D([2, 2, 1.5]), r"size\[2\] is 1.5"),
        (lambda: sdc.ResizeBilinear(2, 2, True, half_pixel=True), "at most one of them"),
        (lambda: sdc.ResizeBilinear(2, 2).forward(np.ones((1, 1, 0, 2))), "a height and a width of at least 1"),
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
