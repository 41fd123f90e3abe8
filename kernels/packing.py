"""From the parameters to the matrices that the kernels read, and back for a folded layer's gradients.

Packing runs on every call, since an edit through `.data` leaves no trace that a cache could check.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastdil.kernels.arithmetic import block_range, operand, pick
from fastdil.kernels.layers import tap_place


class Matrix(NamedTuple):
    """A (rows, columns) matrix inside a parameter or its gradient."""

    ptr: Any
    row_stride: Any
    column_stride: Any


@triton.jit
def _load(
    matrix: Matrix, rows: tl.tensor, columns: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    pointers = matrix.ptr + rows[:, None] * matrix.row_stride + columns[None, :] * matrix.column_stride
    return tl.load(pointers, (rows < HEIGHT)[:, None] & (columns < WIDTH)[None, :], 0.0).to(tl.float32)


@triton.jit
def _load_vector(ptr: tl.tensor, indices: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(ptr + indices, indices < SIZE, 0.0).to(tl.float32)


@triton.jit
def _transposed(matrix: Matrix) -> Matrix:
    return Matrix(matrix.ptr, matrix.column_stride, matrix.row_stride)


@triton.jit
def _multiply(
    left: Matrix, right: Matrix, rows: tl.tensor, columns: tl.tensor, total: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """A block of `total + left @ right`, for square matrices, as accurate as float32."""
    STEP: tl.constexpr = min(WIDTH.block, 32)
    for step in range(WIDTH.padded // STEP):
        inner = block_range(step, STEP)
        a, b = (
            _load(left, rows, inner, WIDTH.size, WIDTH.size),
            _load(right, inner, columns, WIDTH.size, WIDTH.size),
        )
        total = tl.dot(a, b, total, input_precision="tf32x3")
    return total


@triton.jit
def _apply(matrix: Matrix, vector_ptr: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A block of `matrix @ vector`."""
    total = tl.zeros(rows.shape, tl.float32)
    for block in range(WIDTH.blocks):
        inner = block_range(block, WIDTH.block)
        vector = _load_vector(vector_ptr, inner, WIDTH.size)
        total += tl.sum(_load(matrix, rows, inner, WIDTH.size, WIDTH.size) * vector[None, :], 1)
    return total


@triton.jit
def _tap(conv_ptr: tl.tensor, place: tl.tensor, LAYERS: tl.constexpr, WIDTH: tl.constexpr) -> Matrix:
    return Matrix(conv_ptr + place, WIDTH.size * LAYERS.size, LAYERS.size)


@triton.jit
def _mix(mix_ptr: tl.tensor, side: tl.tensor, LAYERS: tl.constexpr, WIDTH: tl.constexpr) -> Matrix:
    return Matrix(mix_ptr + side * WIDTH.size, LAYERS.convs * WIDTH.size, 1)


@triton.jit
def _store_both_ways(
    ptr: tl.tensor,
    block: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    block = operand(block, ptr.dtype.element_ty, TILES)
    tl.store(ptr + rows[:, None] * WIDTH + columns[None, :], block)
    tl.store(ptr + HEIGHT * WIDTH + rows[:, None] + columns[None, :] * HEIGHT, block)


@triton.jit
def _pack_projection(
    packed_ptr: tl.tensor,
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
        _store_both_ways(packed_ptr, block, rows, columns, OUTPUTS.padded, INPUTS.padded, TILES)


@triton.jit
def _pack_layer(
    packed_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    job: tl.tensor,
    LAYERS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = TILES.width
    number = job // (WIDTH.blocks * WIDTH.blocks)
    layer, index = number // LAYERS.matrices, number % LAYERS.matrices
    rows = block_range(job // WIDTH.blocks % WIDTH.blocks, WIDTH.block)
    columns = block_range(job % WIDTH.blocks, WIDTH.block)
    first = layer * (LAYERS.convs + 1)
    mix_ptr = pick(weights, first + LAYERS.convs)
    conv, place = tap_place(index, LAYERS)
    if LAYERS.folded:
        block = tl.zeros((WIDTH.block, WIDTH.block), tl.float32)
        for side in range(conv, tl.where(place == LAYERS.anchor, 2, conv + 1)):
            tap = _tap(pick(weights, first + side), place, LAYERS, WIDTH)
            block = _multiply(_mix(mix_ptr, side, LAYERS, WIDTH), tap, rows, columns, block, WIDTH)
    elif index < LAYERS.taps:
        block = _load(
            _tap(pick(weights, first + conv), place, LAYERS, WIDTH), rows, columns, WIDTH.size, WIDTH.size
        )
    else:
        block = _load(
            _mix(mix_ptr, index - LAYERS.taps, LAYERS, WIDTH), rows, columns, WIDTH.size, WIDTH.size
        )
    matrix_ptr = packed_ptr + number.to(tl.int64) * (2 * WIDTH.padded * WIDTH.padded)
    _store_both_ways(matrix_ptr, block, rows, columns, WIDTH.padded, WIDTH.padded, TILES)

    if (index == 0) & (job % WIDTH.blocks == 0):
        bias_ptr = biases_ptr + layer * (3 * WIDTH.padded) + rows
        mix_bias = _load_vector(pick(biases, first + LAYERS.convs), rows, WIDTH.size)
        for own in tl.static_range(LAYERS.convs):
            own_ptr = pick(biases, first + own)
            if LAYERS.folded:
                mix_bias += _apply(_mix(mix_ptr, own, LAYERS, WIDTH), own_ptr, rows, WIDTH)
            else:
                tl.store(bias_ptr + own * WIDTH.padded, _load_vector(own_ptr, rows, WIDTH.size))
        tl.store(bias_ptr + (0 if LAYERS.folded else 2 * WIDTH.padded), mix_bias)


@triton.jit
def pack_kernel(
    packed_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    projections: tl.tuple,
    INPUTS: tl.constexpr,
    CLASSES: tl.constexpr,
    LAYERS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """`weights` and `biases` are the layers'. Grid: a program for each block of each packed matrix."""
    WIDTH: tl.constexpr = TILES.width
    job = tl.program_id(0)
    if INPUTS is not None:
        _pack_projection(packed_ptr, projections[0], job, WIDTH, INPUTS, TILES)
        job -= WIDTH.blocks * INPUTS.blocks
        packed_ptr += 2 * WIDTH.padded * INPUTS.padded
    if CLASSES is not None:
        _pack_projection(packed_ptr, projections[1], job, CLASSES, WIDTH, TILES)
        job -= WIDTH.blocks * CLASSES.blocks
        packed_ptr += 2 * WIDTH.padded * CLASSES.padded
    if job >= 0:
        _pack_layer(packed_ptr, biases_ptr, weights, biases, job, LAYERS, TILES)


@triton.jit
def unfold_kernel(
    grads_ptr: tl.tensor,
    folded_ptr: tl.tensor,
    start: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    LAYERS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The chain rule through folded tap = mix @ tap and folded bias = mix @ bias + the mix's bias.

    Grid: (blocks of a matrix, 2 convolutions * (taps + their half of the mix), layers).
    """
    job, layer = tl.program_id(0), tl.program_id(2)
    side, place = tl.program_id(1) % 2, tl.program_id(1) // 2
    rows, columns = (
        block_range(job // WIDTH.blocks, WIDTH.block),
        block_range(job % WIDTH.blocks, WIDTH.block),
    )
    inside = (rows < WIDTH.size)[:, None] & (columns < WIDTH.size)[None, :]
    start += layer.to(tl.int64) * LAYERS.span
    conv_start = start + side * LAYERS.conv_span
    grad_bias_ptr = folded_ptr + start + (LAYERS.span - WIDTH.size)
    total = tl.zeros((WIDTH.block, WIDTH.block), tl.float32)
    if place < LAYERS.size:
        mix = _transposed(_mix(pick(weights, 3 * layer + 2), side, LAYERS, WIDTH))
        total = _multiply(
            mix, _tap(folded_ptr + conv_start, place, LAYERS, WIDTH), rows, columns, total, WIDTH
        )
        offsets = (rows[:, None] * WIDTH.size + columns[None, :]) * LAYERS.size + place
        tl.store(grads_ptr + conv_start + offsets, total, inside)
        if (place == 0) & (job % WIDTH.blocks == 0):
            bias_ptr = grads_ptr + conv_start + (LAYERS.conv_span - WIDTH.size)
            tl.store(bias_ptr + rows, _apply(mix, grad_bias_ptr, rows, WIDTH), rows < WIDTH.size)
    else:
        conv_ptr = pick(weights, 3 * layer + side)
        for tap in range(LAYERS.size):
            grad = _tap(folded_ptr + conv_start, tap, LAYERS, WIDTH)
            total = _multiply(
                grad, _transposed(_tap(conv_ptr, tap, LAYERS, WIDTH)), rows, columns, total, WIDTH
            )
        bias = _load_vector(pick(biases, 3 * layer + side), columns, WIDTH.size)
        total += _load_vector(grad_bias_ptr, rows, WIDTH.size)[:, None] * bias[None, :]
        mix_ptr = grads_ptr + start + 2 * LAYERS.conv_span + side * WIDTH.size
        tl.store(mix_ptr + rows[:, None] * (2 * WIDTH.size) + columns[None, :], total, inside)
