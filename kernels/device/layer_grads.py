"""The layers' input gradients: one launch each, or two if `saves_hidden`.

A dilated convolution reads other tiles, so a launch must end before the next convolution begins:
it finishes the layer above, and takes the layer below as far as its hidden channels. Scratch slot 0
is the residual stream's gradient, which each program updates in place.
"""

import triton
import triton.language as tl

from fastdil.kernels.device.arithmetic import block_range, dropout, load_weights, product
from fastdil.kernels.device.frames import Batch, Rows, has_work, masked, shifted, tile_rows
from fastdil.kernels.device.layers import (
    LayerArgs,
    Memory,
    layer_tile,
    load_gates,
    matrix,
    mix_tile,
    tap_shift,
)
from fastdil.kernels.device.slots import load_operand, load_rows, load_slot, operand, slot, store_slot


@triton.jit
def _tap_grads(
    scratch_ptr: tl.tensor,
    layer: LayerArgs,
    tap: tl.tensor,
    batch: Batch,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """The slot that holds the gradient of a tap's convolution."""
    return slot(scratch_ptr, layer.grads + tap // FORM.size % FORM.sides, batch, TILES.width.padded)


@triton.jit
def edge_sums_kernel(
    layer: LayerArgs,
    scratch_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    batch: Batch,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """For replicate padding, sums the hidden gradient over the frames whose tap passes an end.

    Grid: (sequences, column tiles, taps). `edges_ptr` is (B, taps, padded).
    """
    sequence, tap = tl.program_id(0), tl.program_id(2)
    columns = block_range(tl.program_id(1), TILES.columns)
    start = sequence * batch.frames
    length = tl.max(tile_rows(batch, start, 1).length)
    shift = tap_shift(tap, layer.dilation_1, layer.dilation_2, batch, FORM)
    count = tl.minimum(tl.abs(shift), length)
    start += tl.where(shift > 0, length - count, 0)
    source_ptr = _tap_grads(scratch_ptr, layer, tap, batch, FORM, TILES)
    total = tl.zeros((TILES.rows, TILES.columns), tl.float32)
    for block in tl.range(tl.cdiv(count, TILES.rows), num_stages=1):
        run = block_range(block, TILES.rows)
        total += load_slot(source_ptr, Rows(start + run, None, None, None, run < count), columns, TILES)
    edges_ptr += (sequence.to(tl.int64) * FORM.taps + tap) * TILES.width.padded
    tl.store(edges_ptr + columns, tl.sum(total, 0))


@triton.jit
def convolution_grad(
    memory: Memory,
    edges_ptr: tl.tensor,
    layer: LayerArgs,
    batch: Batch,
    rows: Rows,
    columns: tl.tensor,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    PADDED: tl.constexpr = TILES.width.padded
    STEPS: tl.constexpr = PADDED // TILES.step
    total = tl.zeros((TILES.rows, TILES.columns), tl.float32)
    for step in range(tl.where(layer.index >= 0, FORM.taps * STEPS, 0)):
        tap, outputs = step // STEPS, block_range(step % STEPS, TILES.step)
        shift = tap_shift(tap, layer.dilation_1, layer.dilation_2, batch, FORM)
        source_ptr = _tap_grads(memory.scratch, layer, tap, batch, FORM, TILES)
        readers = shifted(rows, -shift, False)
        if FORM.replicate:
            at_end = rows.valid & (rows.frame == tl.where(shift > 0, rows.length - 1, 0))
            ends = Rows(rows.sequence.to(tl.int64) * FORM.taps + tap, None, None, None, at_end)
            summed = load_slot(source_ptr, readers, outputs, TILES)
            summed += load_rows(edges_ptr, ends, outputs, PADDED)
            grad = operand(summed, source_ptr.dtype.element_ty, TILES)
        else:
            grad = load_operand(source_ptr, readers, outputs, TILES)
        weights = load_weights(matrix(memory.weights, layer, tap, TILES), outputs, columns, PADDED)
        total = product(grad, weights, total, TILES)
    return total


@triton.jit
def _backward_tile(
    memory: Memory,
    edges_ptr: tl.tensor,
    above: LayerArgs,
    below: LayerArgs,
    seed: tl.tuple,
    batch: Batch,
    rows: Rows,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    PADDED: tl.constexpr = TILES.width.padded
    columns = block_range(tl.program_id(1), TILES.columns)
    # The loads come first, because a small launch mostly waits for them. The gates are an exception in
    # one form with short tiles, where holding them would spill a register.
    GATES_FIRST: tl.constexpr = TILES.rows == 64 or seed[0] is None or batch.lengths is not None
    residual = load_slot(memory.scratch, rows, columns, TILES)
    if GATES_FIRST and not FORM.saves_hidden:
        gates = load_gates(memory.hidden, tl.maximum(below.index, 0), batch, rows, TILES)
    if FORM.chained:
        mix = load_weights(matrix(memory.weights, below, FORM.taps, TILES), columns, columns, PADDED)

    grad = convolution_grad(memory, edges_ptr, above, batch, rows, columns, FORM, TILES) + residual
    if below.index >= 0:
        grad = masked(grad, batch, rows)
        update = dropout(grad, seed, below.index, below.rate, rows, columns)
        if not FORM.folded:
            update_ptr = slot(memory.scratch, below.grads + FORM.sides, batch, PADDED)
            store_slot(update_ptr, rows, columns, update, TILES)
        if FORM.chained:
            update = product(operand(update, mix.dtype, TILES), mix, tl.zeros_like(update), TILES)
        if not FORM.saves_hidden:
            if not GATES_FIRST:
                gates = load_gates(memory.hidden, below.index, batch, rows, TILES)
            hidden = tl.where(gates, update, 0.0)
            store_slot(slot(memory.scratch, below.grads, batch, PADDED), rows, columns, hidden, TILES)
    store_slot(memory.scratch, rows, columns, grad, TILES)


@triton.jit
def layer_bwd_kernel(
    above: LayerArgs,
    below: LayerArgs,
    again: LayerArgs,
    weights_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    activations_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    seed: tl.tuple,
    batch: Batch,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Grid: (row tiles, column tiles, 1 or 2).

    The second set of programs runs layer `again` forward, to recompute what the weight gradients need.
    It shares no slot with the first set.
    """
    memory = Memory(weights_ptr, biases_ptr, activations_ptr, hidden_ptr, scratch_ptr)
    rows = tile_rows(batch, tl.program_id(0), TILES.rows)
    if has_work(batch, rows):
        if tl.program_id(2) == 0:
            _backward_tile(memory, edges_ptr, above, below, seed, batch, rows, FORM, TILES)
        else:
            layer_tile(memory, again, seed, batch, rows, "hidden", FORM, TILES)


@triton.jit
def hidden_bwd_kernel(
    layer: LayerArgs,
    weights_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    batch: Batch,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Back through the mix and the ReLU. Grid: (row tiles, column tiles, sides)."""
    PADDED: tl.constexpr = TILES.width.padded
    rows = tile_rows(batch, tl.program_id(0), TILES.rows)
    columns, side = block_range(tl.program_id(1), TILES.columns), tl.program_id(2)
    if has_work(batch, rows):
        source_ptr = slot(scratch_ptr, layer.grads + FORM.sides, batch, PADDED)
        mix_ptr = matrix(weights_ptr, layer, FORM.taps + side, TILES)
        grad = mix_tile(source_ptr, mix_ptr, batch, rows, columns, 1, TILES)
        # A ReLU that was off stored zero, plus the offset of slots.py under TF32.
        hidden = load_rows(slot(hidden_ptr, layer.hidden + side, batch, PADDED), rows, columns, PADDED)
        off = hidden.to(tl.float32) < 2e-38
        result_ptr = slot(scratch_ptr, layer.grads + side, batch, PADDED)
        store_slot(result_ptr, rows, columns, tl.where(off, 0.0, grad), TILES)
