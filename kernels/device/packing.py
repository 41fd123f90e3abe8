"""Copies the parameters into the padded matrices that the kernels read.

Only a frozen model keeps them between calls, since an edit through `.data` leaves no trace.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastdil.kernels.device import matrices
from fastdil.kernels.device.arithmetic import block_range, pick
from fastdil.kernels.device.layers import tap_place
from fastdil.kernels.device.matrices import Matrix, load_block, load_vector, mix_matrix, tap_matrix
from fastdil.kernels.device.slots import operand


class Packed(NamedTuple):
    ptr: Any
    to_transpose: Any  # elements from a matrix to its transpose; 0 if none is needed


@triton.jit
def _store_packed(
    packed: Packed,
    block: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    block = operand(block, packed.ptr.dtype.element_ty, TILES)
    tl.store(packed.ptr + rows[:, None] * WIDTH + columns[None, :], block)
    if packed.to_transpose > 0:
        tl.store(packed.ptr + packed.to_transpose + rows[:, None] + columns[None, :] * HEIGHT, block)


@triton.jit
def pack_matrix(
    packed: Packed,
    source: Matrix,
    job: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    if (job >= 0) & (job < OUTPUTS.blocks * INPUTS.blocks):
        rows = block_range(job // INPUTS.blocks, OUTPUTS.block)
        columns = block_range(job % INPUTS.blocks, INPUTS.block)
        block = load_block(source, rows, columns, OUTPUTS.size, INPUTS.size)
        _store_packed(packed, block, rows, columns, OUTPUTS.padded, INPUTS.padded, TILES)


@triton.jit
def pack_projections(
    weights_ptr: tl.tensor,
    transposes_start: tl.tensor,
    parameters: tl.tuple,
    INPUT: tl.constexpr,
    OUTPUT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """INPUT and OUTPUT are each a `shapes.Projection` or None, and their blocks are the first programs.

    Returns this program's number among the rest, and where the layers' matrices begin.
    """
    job, to_transpose = tl.program_id(0), transposes_start.to(tl.int64) * WIDTH.padded
    if INPUT is not None:
        source = Matrix(parameters[INPUT.place.weight], INPUT.outside.size, 1)
        pack_matrix(Packed(weights_ptr, to_transpose), source, job, WIDTH, INPUT.outside, INPUT.tiles)
        job -= WIDTH.blocks * INPUT.outside.blocks
        weights_ptr += WIDTH.padded * INPUT.outside.padded
    if OUTPUT is not None:
        source = Matrix(parameters[OUTPUT.place.weight], WIDTH.size, 1)
        pack_matrix(Packed(weights_ptr, to_transpose), source, job, OUTPUT.outside, WIDTH, OUTPUT.tiles)
        job -= WIDTH.blocks * OUTPUT.outside.blocks
        weights_ptr += WIDTH.padded * OUTPUT.outside.padded
    return job, Packed(weights_ptr, to_transpose)


@triton.jit
def pack_layer(
    packed: Packed,
    biases_ptr: tl.tensor,
    parameters: tl.tuple,
    FIRST: tl.constexpr,
    job: tl.tensor,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = TILES.width
    number = job // (WIDTH.blocks * WIDTH.blocks)
    layer, index = number // FORM.matrices, number % FORM.matrices
    rows = block_range(job // WIDTH.blocks % WIDTH.blocks, WIDTH.block)
    columns = block_range(job % WIDTH.blocks, WIDTH.block)
    first = FIRST + layer * FORM.mix.following
    mix_ptr = pick(parameters, first + FORM.mix.weight)
    conv, place = tap_place(index, FORM)
    if FORM.folded:
        block = tl.zeros((WIDTH.block, WIDTH.block), tl.float32)
        for side in range(conv, tl.where(place == FORM.anchor, 2, conv + 1)):
            tap = tap_matrix(pick(parameters, first + FORM.dilated.following * side), place, FORM, WIDTH)
            mix = mix_matrix(mix_ptr, side, FORM, WIDTH)
            block = matrices.multiply(mix, tap, rows, columns, block, "neither", WIDTH)
    elif index < FORM.taps:
        conv_ptr = pick(parameters, first + FORM.dilated.following * conv)
        block = load_block(tap_matrix(conv_ptr, place, FORM, WIDTH), rows, columns, WIDTH.size, WIDTH.size)
    else:
        half = mix_matrix(mix_ptr, index - FORM.taps, FORM, WIDTH)
        block = load_block(half, rows, columns, WIDTH.size, WIDTH.size)
    its_own = Packed(packed.ptr + number.to(tl.int64) * (WIDTH.padded * WIDTH.padded), packed.to_transpose)
    _store_packed(its_own, block, rows, columns, WIDTH.padded, WIDTH.padded, TILES)

    if (index == 0) & (job % WIDTH.blocks == 0):
        bias_ptr = biases_ptr + layer * (3 * WIDTH.padded) + rows
        mix_bias = load_vector(pick(parameters, first + FORM.mix.bias), rows, WIDTH.size)
        for own in tl.static_range(FORM.convs):
            own_ptr = pick(parameters, first + FORM.dilated.following * own + FORM.dilated.bias)
            if FORM.folded:
                own_mix = mix_matrix(mix_ptr, own, FORM, WIDTH)
                mix_bias += matrices.times_vector(own_mix, own_ptr, rows, False, WIDTH)
            else:
                tl.store(bias_ptr + own * WIDTH.padded, load_vector(own_ptr, rows, WIDTH.size))
        tl.store(bias_ptr + (0 if FORM.folded else 2 * WIDTH.padded), mix_bias)


@triton.jit
def pack_kernel(
    weights_ptr: tl.tensor,
    transposes_start: tl.tensor,
    biases_ptr: tl.tensor,
    parameters: tl.tuple,
    INPUT: tl.constexpr,
    OUTPUT: tl.constexpr,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Grid: the blocks of each packed matrix."""
    job, packed = pack_projections(weights_ptr, transposes_start, parameters, INPUT, OUTPUT, TILES.width)
    if job >= 0:
        FIRST: tl.constexpr = 0 if INPUT is None else INPUT.place.following
        pack_layer(packed, biases_ptr, parameters, FIRST, job, FORM, TILES)
