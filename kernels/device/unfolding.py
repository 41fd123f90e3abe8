"""From the gradients of a folded layer's matrices to those of its parameters."""

import triton
import triton.language as tl

from fastdil.kernels.device import matrices
from fastdil.kernels.device.arithmetic import block_range, pick
from fastdil.kernels.device.matrices import Matrix, load_vector, mix_matrix, tap_matrix


@triton.jit
def _folded_tap(conv_ptr: tl.tensor, place: tl.tensor, WIDTH: tl.constexpr) -> Matrix:
    return Matrix(conv_ptr + place * (WIDTH.size * WIDTH.size), WIDTH.size, 1)


@triton.jit
def unfold_kernel(
    flat_ptr: tl.tensor,
    start: tl.tensor,
    folded_ptr: tl.tensor,
    parameters: tl.tuple,
    first: tl.tensor,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The chain rule through folded tap = mix @ tap and folded bias = mix @ bias + the mix's bias.

    The layers begin at element `start` of the flat gradient, and at parameter `first`.
    Grid: (blocks of a matrix, 2 convolutions * (taps + their half of the mix), layers).
    """
    job, layer = tl.program_id(0), tl.program_id(2)
    side, place = tl.program_id(1) % 2, tl.program_id(1) // 2
    rows = block_range(job // WIDTH.blocks, WIDTH.block)
    columns = block_range(job % WIDTH.blocks, WIDTH.block)
    inside = (rows < WIDTH.size)[:, None] & (columns < WIDTH.size)[None, :]
    first += FORM.mix.following * layer
    flat_ptr += start + layer.to(tl.int64) * FORM.mix.end
    folded_ptr += layer.to(tl.int64) * FORM.mix.end
    conv_start, grad_bias_ptr = side * FORM.dilated.end, folded_ptr + FORM.mix.bias_offset
    total = tl.zeros((WIDTH.block, WIDTH.block), tl.float32)
    if place < FORM.size:
        mix = mix_matrix(pick(parameters, first + FORM.mix.weight), side, FORM, WIDTH)
        folded = _folded_tap(folded_ptr + conv_start, place, WIDTH)
        total = matrices.multiply(mix, folded, rows, columns, total, "left", WIDTH)
        result = tap_matrix(flat_ptr + conv_start, place, FORM, WIDTH)
        tl.store(matrices.pointers(result, rows, columns), total, inside)
        if (place == 0) & (job % WIDTH.blocks == 0):
            out_ptr = flat_ptr + conv_start + FORM.dilated.bias_offset + rows
            tl.store(out_ptr, matrices.times_vector(mix, grad_bias_ptr, rows, True, WIDTH), rows < WIDTH.size)
    else:
        own = first + FORM.dilated.following * side
        conv_ptr = pick(parameters, own)
        for tap in range(FORM.size):
            grad = _folded_tap(folded_ptr + conv_start, tap, WIDTH)
            weights = tap_matrix(conv_ptr, tap, FORM, WIDTH)
            total = matrices.multiply(grad, weights, rows, columns, total, "right", WIDTH)
        bias = load_vector(pick(parameters, own + FORM.dilated.bias), columns, WIDTH.size)
        total += load_vector(grad_bias_ptr, rows, WIDTH.size)[:, None] * bias[None, :]
        mix_ptr = flat_ptr + FORM.mix.offset + side * WIDTH.size
        tl.store(mix_ptr + rows[:, None] * (2 * WIDTH.size) + columns[None, :], total, inside)
