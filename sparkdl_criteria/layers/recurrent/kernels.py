"""The equations of each cell at one step, and their derivatives, for one vector of hidden units.

`ih` and `hh` hold what the input and the previous output add to each gate, biases included. `loops.py` states the
rest of the contract.
"""

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.vector_math import ONE, sigmoid, tanh
from sparkdl_criteria.backend.simd.vectors import Vector
from sparkdl_criteria.layers.recurrent.loops import Gates, Step, StepGrads, backward_loop, forward_loop


@forward_loop
@helper
def lstm_forward(ih: Gates, hh: Gates, c_previous: Vector) -> Step:
    """The carry is the cell state c, and tanh(c) is saved."""
    input_gate = sigmoid(ih[0] + hh[0])
    forget_gate = sigmoid(ih[1] + hh[1])
    output_gate = sigmoid(ih[3] + hh[3])
    cell_gate = tanh(ih[2] + hh[2])
    c = forget_gate * c_previous + input_gate * cell_gate
    tanh_c = tanh(c)
    return Step((input_gate, forget_gate, cell_gate, output_gate), c, tanh_c, output_gate * tanh_c)


@backward_loop
@helper
def lstm_backward(gates: Gates, c_previous: Vector, tanh_c: Vector, grad_h: Vector, grad_c: Vector) -> StepGrads:
    """The derivative of `lstm_forward`."""
    input_gate, forget_gate, cell_gate, output_gate = gates
    grad_c = grad_c + grad_h * output_gate * (ONE - tanh_c * tanh_c)
    grad_gates = (
        grad_c * cell_gate * input_gate * (ONE - input_gate),
        grad_c * c_previous * forget_gate * (ONE - forget_gate),
        grad_c * input_gate * (ONE - cell_gate * cell_gate),
        grad_h * tanh_c * output_gate * (ONE - output_gate),
    )
    return StepGrads(grad_gates, grad_gates, grad_c * forget_gate)


@forward_loop
@helper
def gru_forward(ih: Gates, hh: Gates, h_previous: Vector) -> Step:
    """The carry is the output h, and the candidate's `hh` is saved."""
    reset = sigmoid(ih[0] + hh[0])
    update = sigmoid(ih[1] + hh[1])
    candidate = tanh(ih[2] + reset * hh[2])
    h = candidate + update * (h_previous - candidate)
    return Step((reset, update, candidate), h, hh[2], h)


@backward_loop
@helper
def gru_backward(
    gates: Gates, h_previous: Vector, hh_candidate: Vector, grad_h: Vector, grad_carry: Vector
) -> StepGrads:
    """The derivative of `gru_forward`."""
    reset, update, candidate, _ = gates
    grad_h = grad_h + grad_carry
    grad_candidate = grad_h * (ONE - update) * (ONE - candidate * candidate)
    grad_reset = grad_candidate * hh_candidate * reset * (ONE - reset)
    grad_update = grad_h * (h_previous - candidate) * update * (ONE - update)
    grad_ih, grad_hh = (grad_reset, grad_update, grad_candidate), (grad_reset, grad_update, grad_candidate * reset)
    return StepGrads(grad_ih, grad_hh, grad_h * update)
