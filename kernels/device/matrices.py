"""Blocks of the square matrices inside a layer's parameters, and products of them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastdil.kernels.device.arithmetic import block_range


class Matrix(NamedTuple):
    """A (rows, columns) matrix inside a parameter or its gradient."""

    ptr: Any
    row_stride: Any
    column_stride: Any


@triton.jit
def pointers(matrix: Matrix, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    # A tap's columns are only nearly contiguous. As in frames.py, the hint only orders the threads.
    across = tl.max_contiguous(columns * matrix.column_stride, columns.shape[0])
    return (matrix.ptr + rows * matrix.row_stride)[:, None] + across[None, :]


@triton.jit
def load_block(
    matrix: Matrix, rows: tl.tensor, columns: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    inside = (rows < HEIGHT)[:, None] & (columns < WIDTH)[None, :]
    return tl.load(pointers(matrix, rows, columns), inside, 0.0).to(tl.float32)


@triton.jit
def load_vector(ptr: tl.tensor, indices: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(ptr + indices, indices < SIZE, 0.0).to(tl.float32)


@triton.jit
def _load_square(
    matrix: Matrix, rows: tl.tensor, columns: tl.tensor, TRANSPOSE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    if TRANSPOSE:
        block = tl.trans(load_block(matrix, columns, rows, WIDTH.size, WIDTH.size))
    else:
        block = load_block(matrix, rows, columns, WIDTH.size, WIDTH.size)
    return block


@triton.jit
def multiply(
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
def times_vector(
    matrix: Matrix, vector_ptr: tl.tensor, rows: tl.tensor, TRANSPOSE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """A block of `matrix @ vector`."""
    total = tl.zeros(rows.shape, tl.float32)
    for block in range(WIDTH.blocks):
        inner = block_range(block, WIDTH.block)
        vector = load_vector(vector_ptr, inner, WIDTH.size)
        total += tl.sum(_load_square(matrix, rows, inner, TRANSPOSE, WIDTH) * vector[None, :], 1)
    return total


@triton.jit
def tap_matrix(conv_ptr: tl.tensor, place: tl.tensor, FORM: tl.constexpr, WIDTH: tl.constexpr) -> Matrix:
    return Matrix(conv_ptr + place, WIDTH.size * FORM.size, FORM.size)


@triton.jit
def mix_matrix(mix_ptr: tl.tensor, side: tl.tensor, FORM: tl.constexpr, WIDTH: tl.constexpr) -> Matrix:
    return Matrix(mix_ptr + side * WIDTH.size, FORM.convs * WIDTH.size, 1)
