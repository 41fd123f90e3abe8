"""Copies or projects into and out of a stage's slots. In the backward pass the two kernels swap roles."""

import triton
import triton.language as tl

from fastdil.kernels.device import arithmetic, frames
from fastdil.kernels.device.arithmetic import block_range, load_probabilities, load_weights, product
from fastdil.kernels.device.frames import (
    Batch,
    Rows,
    View,
    has_work,
    load_view,
    masked,
    store_view,
    tile_rows,
)
from fastdil.kernels.device.slots import load_operand, load_slot, operand, slot, store_slot


@triton.jit
def _biased(total: tl.tensor, bias: tl.tuple, columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    if bias[0] is not None:
        total += tl.load(bias[0] + columns, columns < SIZE, 0.0).to(tl.float32)[None, :]
    return total


@triton.jit
def enter_kernel(
    projected: View,
    direct: View,
    slots_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    start: tl.tensor,
    bias: tl.tuple,
    batch: Batch,
    SOFTMAX: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Slot 0 = mask * projected @ weights + bias + direct, where either view may be absent.

    Grid: (row tiles, blocks of the width).
    """
    WIDTH: tl.constexpr = TILES.width
    rows, columns = tile_rows(batch, tl.program_id(0), TILES.rows), block_range(tl.program_id(1), WIDTH.block)
    frames.assert_lengths(batch, rows)
    if has_work(batch, rows):
        total = tl.zeros((TILES.rows, WIDTH.block), tl.float32)
        if projected.ptr is not None:
            STEP: tl.constexpr = min(projected.channels.block, TILES.step)
            matrix_ptr = weights_ptr + start.to(tl.int64) * WIDTH.padded
            if SOFTMAX:
                softmax = arithmetic.softmax_of(projected, rows)
            for step in range(projected.channels.padded // STEP):
                inputs = block_range(step, STEP)
                if SOFTMAX:
                    x = load_probabilities(projected, rows, inputs, softmax)
                else:
                    x = load_view(projected, rows, inputs)
                weights = load_weights(matrix_ptr, inputs, columns, projected.channels.padded)
                total = product(operand(x, weights.dtype, TILES), weights, total, TILES)
            total = _biased(masked(total, batch, rows), bias, columns, WIDTH.size)
        if direct.ptr is not None:
            total += load_view(direct, rows, columns)
        store_slot(slots_ptr, rows, columns, total, TILES)


@triton.jit
def _projected_tile(
    source_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    batch: Batch,
    rows: Rows,
    columns: tl.tensor,
    TILES: tl.constexpr,
) -> tl.tensor:
    PADDED: tl.constexpr = TILES.width.padded
    total = tl.zeros((TILES.rows, columns.shape[0]), tl.float32)
    if has_work(batch, rows):
        for step in range(PADDED // TILES.step):
            inputs = block_range(step, TILES.step)
            x = load_operand(source_ptr, rows, inputs, TILES)
            total = product(x, load_weights(matrix_ptr, inputs, columns, PADDED), total, TILES)
    return total


@triton.jit
def leave_kernel(
    projected: View,
    direct: View,
    logits: View,
    slots_ptr: tl.tensor,
    source: tl.tensor,
    weights_ptr: tl.tensor,
    start: tl.tensor,
    bias: tl.tuple,
    batch: Batch,
    TILES: tl.constexpr,
) -> None:
    """projected = mask * (slot @ weights + bias) and direct = slot, where either may be absent.

    With `logits`, `projected` is a gradient that goes on through their softmax.
    Grid: (row tiles, blocks of channels), but a softmax needs all its blocks in one program.
    """
    WIDTH: tl.constexpr = TILES.width
    rows = tile_rows(batch, tl.program_id(0), TILES.rows)
    source_ptr = slot(slots_ptr, source, batch, WIDTH.padded)
    if direct.ptr is not None:
        for block in range(tl.program_id(1), WIDTH.blocks, tl.num_programs(1)):
            columns = block_range(block, WIDTH.block)
            store_view(direct, batch, rows, columns, load_slot(source_ptr, rows, columns, TILES))
    if projected.ptr is not None:
        CHANNELS: tl.constexpr = projected.channels
        matrix_ptr = weights_ptr + start.to(tl.int64) * WIDTH.padded
        if logits.ptr is not None:
            softmax = arithmetic.softmax_of(logits, rows)
            mean = tl.zeros((TILES.rows,), tl.float32)
            if CHANNELS.blocks > 1:
                for block in range(CHANNELS.blocks):
                    outputs = block_range(block, CHANNELS.block)
                    grad = _projected_tile(source_ptr, matrix_ptr, batch, rows, outputs, TILES)
                    mean += tl.sum(grad * load_probabilities(logits, rows, outputs, softmax), 1)
        for block in range(1 if logits.ptr is None else CHANNELS.blocks):
            outputs = block_range(tl.program_id(1) + block, CHANNELS.block)
            total = _projected_tile(source_ptr, matrix_ptr, batch, rows, outputs, TILES)
            if logits.ptr is not None:
                p = load_probabilities(logits, rows, outputs, softmax)
                total = (total - (mean if CHANNELS.blocks > 1 else tl.sum(total * p, 1))[:, None]) * p
            total = masked(_biased(total, bias, outputs, CHANNELS.size), batch, rows)
            store_view(projected, batch, rows, outputs, total)
