"""Our safetensors in pieces, against the library's own writer and reader."""

import io
import json

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from sparkdl_criteria.io import tensor_file

DTYPES = ["u8", "i8", "f8", "c8", "f4", "u4", "i4", "f2", "u2", "i2", "i1", "u1", "?"]
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
TENSORS = st.dictionaries(st.text('ab.é"', min_size=1, max_size=3), arrays.arrays(st.sampled_from(DTYPES), SHAPES))


class Counting(io.BytesIO):
    reads = 0

    def read(self, count):
        self.reads += 1
        return super().read(count)


@given(TENSORS, st.sampled_from([8, 24, 1000]))
def test_the_bytes_are_the_librarys(tensors, piece):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_file, "PIECE_BYTES", piece)
        transposed = {name: np.array(tensor, order="F") for name, tensor in tensors.items()}
        header, *pieces = tensor_file.encode(transposed, {"key": "é"})
        assert all(len(part) <= piece for part in pieces)
        data = b"".join([header, *pieces])
        assert data == safetensors.numpy.save(tensors, {"key": "é"})
        file = tensor_file.TensorFile.local(io.BytesIO(data))
        assert (file.metadata, list(file.tensors())) == ({"key": "é"}, sorted(tensors))
        for name, stored in file.tensors().items():
            read, expected = stored.read(), tensors[name]
            assert (read.dtype, read.shape, read.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def test_small_tensors_take_few_requests():
    file = Counting(safetensors.numpy.save({f"{k}.{dtype}": np.full(3, k, dtype) for k in range(99) for dtype in "fq"}))
    for name, stored in tensor_file.TensorFile.local(file).tensors().items():
        assert stored.read().tolist() == [int(name[:-2])] * 3
    assert file.reads == 4


@pytest.mark.parametrize(
    "entry",
    [
        {"shape": [3]},
        {"shape": [-1, -2]},
        {"shape": [2.0]},
        {"shape": [2**40], "data_offsets": [0, 2**42]},
        {"shape": [1], "data_offsets": [4, 8]},
        {"shape": [1], "data_offsets": [0, 4]},
        {"dtype": "object"},
    ],
    ids=json.dumps,
)
def test_a_header_that_does_not_describe_the_file_is_refused(entry):
    header = json.dumps({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | entry}).encode()
    with pytest.raises(ValueError, match="its 'a' is|its header describes"):
        tensor_file.TensorFile.local(io.BytesIO(len(header).to_bytes(8, "little") + header + bytes(8))).tensors()


def test_a_type_that_the_format_lacks_is_refused_before_the_first_piece():
    with pytest.raises(TypeError, match="a is complex128, which safetensors cannot store"):
        tensor_file.encode({"a": np.zeros(1, complex)})
