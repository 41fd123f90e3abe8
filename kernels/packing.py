"""From the parameters to the matrices that the kernels read, and back for a folded layer's gradients.

Packing runs on every call, since an edit through `.data` leaves no trace that a cache could check.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastdil.kernels.arithmetic import block_range, pick
from fastdil.kernels.layers import tap_place
from fastdil.kernels.slots import operand


class Matrix(NamedTuple):
    """A (rows, columns) matrix inside a parameter or its gradient."""

    ptr: Any
    row_stride: Any
    column_stride: Any


class Packed(NamedTuple):
    ptr: Any
    to_transpose: Any  # elements from a matrix to its transpose; 0 if none is needed


@triton.jit
def _pointers(matrix: Matrix, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    # A tap's columns are only nearly contiguous. As in frames.py, the hint steers coalescing alone.
    across = tl.max_contiguous(columns * matrix.column_stride, columns.shape[0])
    return (matrix.ptr + rows * matrix.row_stride)[:, None] + across[None, :]


@triton.jit
def _load(
    matrix: Matrix, rows: tl.tensor, columns: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    inside = (rows < HEIGHT)[:, None] & (columns < WIDTH)[None, :]
    return tl.load(_pointers(matrix, rows, columns), inside, 0.0).to(tl.float32)


@triton.jit
def _load_vector(ptr: tl.tensor, indices: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(ptr + indices, indices < SIZE, 0.0).to(tl.float32)


@triton.jit
def _load_square(
    matrix: Matrix, rows: tl.tensor, columns: tl.tensor, TRANSPOSE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    if TRANSPOSE:
        block = tl.trans(_load(matrix, columns, rows, WIDTH.size, WIDTH.size))
    else:
        block = _load(matrix, rows, columns, WIDTH.size, WIDTH.size)
    return block


@triton.jit
def _multiply(
    left: Matrix,
    right: Matrix,
    rows: tl.tensor,
    columns: tl.tensor,
    total: tl.tensor,
    TRANSPOSE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A block of `total + left @ right` to float32 accuracy. `TRANSPOSE`: "left", "right" or "neither"."""
    STEP: tl.constexpr = min(WIDTH.block, 32)
    for step in range(WIDTH.padded // STEP):
        inner = block_range(step, STEP)
        a = _load_square(left, rows, inner, TRANSPOSE == "left", WIDTH)
        b = _load_square(right, inner, columns, TRANSPOSE == "right", WIDTH)
        total = tl.dot(a, b, total, input_precision="tf32x3")
    return total


@triton.jit
def _apply(
    matrix: Matrix, vector_ptr: tl.tensor, rows: tl.tensor, TRANSPOSE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """A block of `matrix @ vector`."""
    total = tl.zeros(rows.shape, tl.float32)
    for block in range(WIDTH.blocks):
        inner = block_range(block, WIDTH.block)
        vector = _load_vector(vector_ptr, inner, WIDTH.size)
        total += tl.sum(_load_square(matrix, rows, inner, TRANSPOSE, WIDTH) * vector[None, :], 1)
    return total


@triton.jit
def _tap(conv_ptr: tl.tensor, place: tl.tensor, LAYERS: tl.constexpr, WIDTH: tl.constexpr) -> Matrix:
    return Matrix(conv_ptr + place, WIDTH.size * LAYERS.size, LAYERS.size)


@triton.jit
def _mix(mix_ptr: tl.tensor, side: tl.tensor, LAYERS: tl.constexpr, WIDTH: tl.constexpr) -> Matrix:
    return Matrix(mix_ptr + side * WIDTH.size, LAYERS.convs * WIDTH.size, 1)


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
def _pack_projection(
    packed: Packed,
    weight_ptr: tl.tensor,
    job: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    if (job >= 0) & (job < OUTPUTS.blocks * INPUTS.blocks):
        rows, columns = (
            block_range(job // INPUTS.blocks, OUTPUTS.block),
            block_range(job % INPUTS.blocks, INPUTS.block),
        )
        block = _load(Matrix(weight_ptr, INPUTS.size, 1), rows, columns, OUTPUTS.size, INPUTS.size)
        _store_packed(packed, block, rows, columns, OUTPUTS.padded, INPUTS.padded, TILES)


@triton.jit
def _pack_layer(
    packed: Packed,
    biases_ptr: tl.tensor,
    parameters: tl.tuple,
    FIRST: tl.constexpr,
    job: tl.tensor,
    LAYERS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = TILES.width
    number = job // (WIDTH.blocks * WIDTH.blocks)
    layer, index = number // LAYERS.matrices, number % LAYERS.matrices
    rows = block_range(job // WIDTH.blocks % WIDTH.blocks, WIDTH.block)
    columns = block_range(job % WIDTH.blocks, WIDTH.block)
    first = FIRST + layer * (2 * LAYERS.convs + 2)
    mix_ptr = pick(parameters, first + 2 * LAYERS.convs)
    conv, place = tap_place(index, LAYERS)
    if LAYERS.folded:
        block = tl.zeros((WIDTH.block, WIDTH.block), tl.float32)
        for side in range(conv, tl.where(place == LAYERS.anchor, 2, conv + 1)):
            tap = _tap(pick(parameters, first + 2 * side), place, LAYERS, WIDTH)
            block = _multiply(_mix(mix_ptr, side, LAYERS, WIDTH), tap, rows, columns, block, "neither", WIDTH)
    elif index < LAYERS.taps:
        block = _load(
            _tap(pick(parameters, first + 2 * conv), place, LAYERS, WIDTH),
            rows,
            columns,
            WIDTH.size,
            WIDTH.size,
        )
    else:
        block = _load(
            _mix(mix_ptr, index - LAYERS.taps, LAYERS, WIDTH), rows, columns, WIDTH.size, WIDTH.size
        )
    matrix_ptr = packed.ptr + number.to(tl.int64) * (WIDTH.padded * WIDTH.padded)
    _store_packed(
        Packed(matrix_ptr, packed.to_transpose), block, rows, columns, WIDTH.padded, WIDTH.padded, TILES
    )

    if (index == 0) & (job % WIDTH.blocks == 0):
        bias_ptr = biases_ptr + layer * (3 * WIDTH.padded) + rows
        mix_bias = _load_vector(pick(parameters, first + 2 * LAYERS.convs + 1), rows, WIDTH.size)
        for own in tl.static_range(LAYERS.convs):
            own_ptr = pick(parameters, first + 2 * own + 1)
            if LAYERS.folded:
                mix_bias += _apply(_mix(mix_ptr, own, LAYERS, WIDTH), own_ptr, rows, False, WIDTH)
            else:
                tl.store(bias_ptr + own * WIDTH.padded, _load_vector(own_ptr, rows, WIDTH.size))
        tl.store(bias_ptr + (0 if LAYERS.folded else 2 * WIDTH.padded), mix_bias)


@triton.jit
def pack_kernel(
    packed_ptr: tl.tensor,
    transposes_start: tl.tensor,
    biases_ptr: tl.tensor,
    parameters: tl.tuple,
    INPUTS: tl.constexpr,
    INPUT_TILES: tl.constexpr,
    CLASSES: tl.constexpr,
    CLASS_TILES: tl.constexpr,
    LAYERS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Grid: a program for each block of each packed matrix."""
    WIDTH: tl.constexpr = TILES.width
    job, to_transpose = tl.program_id(0), transposes_start.to(tl.int64) * WIDTH.padded
    if INPUTS is not None:
        _pack_projection(Packed(packed_ptr, to_transpose), parameters[0], job, WIDTH, INPUTS, INPUT_TILES)
        job -= WIDTH.blocks * INPUTS.blocks
        packed_ptr += WIDTH.padded * INPUTS.padded
    if CLASSES is not None:
        _pack_projection(
            Packed(packed_ptr, to_transpose),
            parameters[len(parameters) - 2],
            job,
            CLASSES,
            WIDTH,
            CLASS_TILES,
        )
        job -= WIDTH.blocks * CLASSES.blocks
        packed_ptr += WIDTH.padded * CLASSES.padded
    if job >= 0:
        _pack_layer(
            Packed(packed_ptr, to_transpose),
            biases_ptr,
            parameters,
            0 if INPUTS is None else 2,
            job,
            LAYERS,
            TILES,
        )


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
    LAYERS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The chain rule through folded tap = mix @ tap and folded bias = mix @ bias + the mix's bias.

    The layers begin at element `start` of the flat gradient, and at parameter `first`.
    Grid: (blocks of a matrix, 2 convolutions * (taps + their half of the mix), layers).
    """
    job, layer = tl.program_id(0), tl.program_id(2)
    side, place = tl.program_id(1) % 2, tl.program_id(1) // 2
    rows, columns = (
        block_range(job // WIDTH.blocks, WIDTH.block),
        block_range(job % WIDTH.blocks, WIDTH.block),
    )
    inside = (rows < WIDTH.size)[:, None] & (columns < WIDTH.size)[None, :]
    first += 6 * layer
    flat_ptr += start + layer.to(tl.int64) * LAYERS.span
    folded_ptr += layer.to(tl.int64) * LAYERS.span
    conv_start, grad_bias_ptr = side * LAYERS.conv_span, folded_ptr + (LAYERS.span - WIDTH.size)
    total = tl.zeros((WIDTH.block, WIDTH.block), tl.float32)
    if place < LAYERS.size:
        mix = _mix(pick(parameters, first + 4), side, LAYERS, WIDTH)
        total = _multiply(
            mix, _folded_tap(folded_ptr + conv_start, place, WIDTH), rows, columns, total, "left", WIDTH
        )
        tl.store(_pointers(_tap(flat_ptr + conv_start, place, LAYERS, WIDTH), rows, columns), total, inside)
        if (place == 0) & (job % WIDTH.blocks == 0):
            bias_ptr = flat_ptr + conv_start + (LAYERS.conv_span - WIDTH.size)
            tl.store(bias_ptr + rows, _apply(mix, grad_bias_ptr, rows, True, WIDTH), rows < WIDTH.size)
    else:
        conv_ptr = pick(parameters, first + 2 * side)
        for tap in range(LAYERS.size):
            grad = _folded_tap(folded_ptr + conv_start, tap, WIDTH)
            total = _multiply(grad, _tap(conv_ptr, tap, LAYERS, WIDTH), rows, columns, total, "right", WIDTH)
        bias = _load_vector(pick(parameters, first + 2 * side + 1), columns, WIDTH.size)
        total += _load_vector(grad_bias_ptr, rows, WIDTH.size)[:, None] * bias[None, :]
        mix_ptr = flat_ptr + 2 * LAYERS.conv_span + side * WIDTH.size
        tl.store(mix_ptr + rows[:, None] * (2 * WIDTH.size) + columns[None, :], total, inside)
