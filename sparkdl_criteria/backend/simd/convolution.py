"""The two register tiles of a direct convolution: one of outputs, and one of the weight's gradient.

Arrays are flat. `offsets` holds, for each weight of a filter, the distance from an output to the input that the weight
multiplies. `pitch` is the distance between two channels.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparkdl_criteria.backend.compiler import (
    BaseContext,
    Lowering,
    Signature,
    TypingContext,
    Values,
    array_struct,
    counted_loop,
)
from sparkdl_criteria.backend.simd.vectors import (
    Vector,
    add_product,
    broadcast,
    has_wide_registers,
    reduce_lanes,
    vector_type,
)

#: The weights of so many output channels are interleaved. It is also the most rows of a tile.
CHANNEL_GROUP = 8
TILE_COLUMNS = 3


def _tile_shape(array: types.Array) -> tuple[int, int, int]:
    lanes = vector_type(array).count
    return (CHANNEL_GROUP, TILE_COLUMNS, lanes) if has_wide_registers() else (4, TILE_COLUMNS, lanes // 2)


@intrinsic
def tile_shape(_: TypingContext, array: types.Array) -> Lowering:
    """The rows and columns of a tile, which fills three quarters of the registers, and the numbers in one register."""
    result, shape = types.UniTuple(types.intp, 3), list(map(cgutils.intp_t, _tile_shape(array)))
    return result(array), lambda context, builder, *_: context.make_tuple(builder, result, shape)


class _Tile:
    """Generates the code for a tile of sums in registers, and for addresses in the intrinsic's arrays."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
        self.rows, self.columns, self.lanes = _tile_shape(signature.args[0])
        self.vector = Vector(signature.args[0].dtype, self.lanes)
        self._builder, self._llvm_vector = builder, context.get_value_type(self.vector)
        arrays = [pair for pair in zip(signature.args, args, strict=True) if isinstance(pair[0], types.Array)]
        self.pointers = [array_struct(context, builder, *pair).data for pair in arrays]
        zero = ir.Constant(self._llvm_vector, None)
        cells = [(i, j) for i in range(self.rows) for j in range(self.columns)]
        self.sums = {cell: cgutils.alloca_once_value(builder, zero) for cell in cells}

    def address(self, pointer: ir.Value, *offsets: ir.Value | int) -> ir.Value:
        for offset in offsets:
            pointer = self._builder.gep(pointer, [cgutils.intp_t(offset) if isinstance(offset, int) else offset])
        return pointer

    def vector_address(self, pointer: ir.Value, *offsets: ir.Value | int) -> ir.Value:
        return self._builder.bitcast(self.address(pointer, *offsets), self._llvm_vector.as_pointer())

    def load(self, pointer: ir.Value, *offsets: ir.Value | int) -> ir.Value:
        return self._builder.load(self.vector_address(pointer, *offsets), align=1)


@intrinsic
def output_tile(
    _: TypingContext,
    x: types.Array,
    offsets: types.Array,
    weights: types.Array,
    y: types.Array,
    taps: types.Integer,
    pitch: types.Integer,
) -> Lowering:
    """y[i * pitch + k] = the sum over t < taps of weights[t * CHANNEL_GROUP + i] * x[offsets[t] + k]."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        tile = _Tile(context, builder, signature, args)
        (x_data, offset_data, weight_data, y_data), (taps, pitch) = tile.pointers, args[4:]
        with counted_loop(builder, taps, 1) as tap:
            offset, row = builder.load(tile.address(offset_data, tap)), builder.mul(tap, tap.type(CHANNEL_GROUP))
            columns = [tile.load(x_data, offset, j * tile.lanes) for j in range(tile.columns)]
            for i in range(tile.rows):
                weight = builder.load(tile.address(weight_data, row, i))
                factor = broadcast(context, builder, weight, x.dtype, tile.vector)
                for j, column in enumerate(columns):
                    add_product(builder, tile.sums[i, j], factor, column)
        for (i, j), total in tile.sums.items():
            address = tile.vector_address(y_data, builder.mul(pitch, cgutils.intp_t(i)), j * tile.lanes)
            builder.store(builder.load(total), address, 1)
        return context.get_dummy_value()

    return types.none(x, offsets, weights, y, types.intp, types.intp), generate


@intrinsic
def grad_weight_tile(
    _: TypingContext,
    x: types.Array,
    offsets: types.Array,
    grad_output: types.Array,
    out: types.Array,
    vectors: types.Integer,
    pitch: types.Integer,
) -> Lowering:
    """out[i * columns + j] = the sum over k < vectors * lanes of grad_output[i * pitch + k] * x[offsets[j] + k]."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        tile = _Tile(context, builder, signature, args)
        (x_data, offset_data, grad_data, out_data), (vectors, pitch) = tile.pointers, args[4:]
        starts = [tile.address(x_data, builder.load(tile.address(offset_data, j))) for j in range(tile.columns)]
        rows = [tile.address(grad_data, builder.mul(pitch, cgutils.intp_t(i))) for i in range(tile.rows)]
        with counted_loop(builder, vectors, 1) as step:
            at = builder.mul(step, step.type(tile.lanes))
            columns = [tile.load(start, at) for start in starts]
            for i, row in enumerate(rows):
                factor = tile.load(row, at)
                for j, column in enumerate(columns):
                    add_product(builder, tile.sums[i, j], factor, column)
        for index, total in enumerate(tile.sums.values()):
            builder.store(reduce_lanes(builder, builder.load(total), ir.IRBuilder.fadd), tile.address(out_data, index))
        return context.get_dummy_value()

    return types.none(x, offsets, grad_output, out, types.intp, types.intp), generate
