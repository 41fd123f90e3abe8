"""The layers' forward pass and input gradients: one launch each way, or two if `saves_hidden`.

A dilated convolution reads other tiles, so a launch ends where the next one begins. Forward, that
is a layer's output. Backward, it is the gradient of the hidden channels of the layer below.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastdil.kernels.arithmetic import block_range, dropout, load_weights, product, relu
from fastdil.kernels.frames import (
    Batch,
    Rows,
    has_work,
    load_slot,
    masked,
    shifted,
    slot,
    store_slot,
    tile_rows,
)


class Layer(NamedTuple):
    index: Any
    first_matrix: Any  # in the packed weights, in rows of the padded width
    dilation_1: Any  # at most T, which acts as any larger one does
    dilation_2: Any


@triton.jit
def tap_place(tap: tl.tensor, LAYERS: tl.constexpr) -> tl.tuple:
    """Which of the layer's convolutions a tap belongs to, and which of its taps it is."""
    conv, place = tap // LAYERS.size, tap % LAYERS.size
    if LAYERS.folded:
        place += tl.where((conv == 1) & (place >= LAYERS.anchor), 1, 0)
    return conv, place


@triton.jit
def tap_shift(tap: tl.tensor, layer: Layer, LAYERS: tl.constexpr) -> tl.tensor:
    conv, place = tap_place(tap, LAYERS)
    return (place - LAYERS.anchor) * tl.where(conv == 0, layer.dilation_1, layer.dilation_2)


@triton.jit
def matrix(
    weights_ptr: tl.tensor, layer: Layer, index: tl.tensor, BACKWARD: tl.constexpr, TILES: tl.constexpr
) -> tl.tensor:
    PADDED: tl.constexpr = TILES.width.padded
    return weights_ptr + (layer.first_matrix.to(tl.int64) + (2 * index + BACKWARD) * PADDED) * PADDED


@triton.jit
def _load_bias(
    biases_ptr: tl.tensor, layer: Layer, which: tl.tensor, columns: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    return tl.load(biases_ptr + (layer.index * 3 + which) * TILES.width.padded + columns)[None, :]


@triton.jit
def hidden_tile(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    layer: Layer,
    side: tl.tensor,
    rows: Rows,
    columns: tl.tensor,
    LAYERS: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """relu(dilated convolution) of one side."""
    PADDED: tl.constexpr = TILES.width.padded
    STEPS: tl.constexpr = PADDED // TILES.step
    bias = _load_bias(biases_ptr, layer, side, columns, TILES)
    total = tl.zeros((TILES.rows, TILES.columns), tl.float32)
    for step in range(LAYERS.taps // LAYERS.sides * STEPS):
        tap, inputs = side * LAYERS.size + step // STEPS, block_range(step % STEPS, TILES.step)
        x = load_slot(x_ptr, shifted(rows, tap_shift(tap, layer, LAYERS), LAYERS.replicate), inputs, PADDED)
        weights = load_weights(matrix(weights_ptr, layer, tap, 0, TILES), inputs, columns, PADDED)
        total = product(x, weights, total, TILES)
    return relu(total + bias)


@triton.jit
def _mix_tile(
    source_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    batch: Batch,
    rows: Rows,
    columns: tl.tensor,
    SLOTS: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """The sum over consecutive slots, each times the next matrix."""
    PADDED: tl.constexpr = TILES.width.padded
    STEPS: tl.constexpr = PADDED // TILES.step
    total = tl.zeros((TILES.rows, TILES.columns), tl.float32)
    for step in range(SLOTS * STEPS):
        side, inputs = step // STEPS, block_range(step % STEPS, TILES.step)
        x = load_slot(slot(source_ptr, side, batch, PADDED), rows, inputs, PADDED)
        weights = load_weights(matrix_ptr + side * (2 * PADDED * PADDED), inputs, columns, PADDED)
        total = product(x, weights, total, TILES)
    return total


@triton.jit
def _store_gates(
    gates_ptr: tl.tensor, index: tl.tensor, batch: Batch, rows: Rows, hidden: tl.tensor, TILES: tl.constexpr
) -> None:
    BITS: tl.constexpr = min(32, TILES.columns)
    WORDS: tl.constexpr = TILES.width.padded // BITS
    bits = (hidden != 0).to(tl.int32) << (tl.arange(0, TILES.columns) % BITS)[None, :]
    words = tl.sum(tl.reshape(bits, (TILES.rows, TILES.columns // BITS, BITS)), 2)
    columns = block_range(tl.program_id(1), TILES.columns // BITS)
    store_slot(slot(gates_ptr, index, batch, WORDS), rows, columns, words, WORDS)


@triton.jit
def _load_gates(
    gates_ptr: tl.tensor, index: tl.tensor, batch: Batch, rows: Rows, TILES: tl.constexpr
) -> tl.tensor:
    BITS: tl.constexpr = min(32, TILES.columns)
    WORDS: tl.constexpr = TILES.width.padded // BITS
    columns = block_range(tl.program_id(1), TILES.columns // BITS)
    words = load_slot(slot(gates_ptr, index, batch, WORDS), rows, columns, WORDS)
    bits = (words[:, :, None] >> tl.arange(0, BITS)[None, None, :]) & 1
    return tl.reshape(bits, (TILES.rows, TILES.columns)) != 0


class Slots(NamedTuple):
    """Which slots of its buffers a launch uses."""

    source: Any
    hidden: Any
    result: Any


@triton.jit
def hidden_fwd_kernel(
    layer: Layer,
    slots: Slots,
    activations_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    batch: Batch,
    LAYERS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Grid: (row tiles, column tiles, sides)."""
    PADDED: tl.constexpr = TILES.width.padded
    rows = tile_rows(batch, tl.program_id(0), TILES.rows)
    columns, side = block_range(tl.program_id(1), TILES.columns), tl.program_id(2)
    if has_work(batch, rows):
        x_ptr = slot(activations_ptr, slots.source, batch, PADDED)
        hidden = hidden_tile(x_ptr, weights_ptr, biases_ptr, layer, side, rows, columns, LAYERS, TILES)
        store_slot(slot(hidden_ptr, slots.hidden + side, batch, PADDED), rows, columns, hidden, PADDED)


@triton.jit
def layer_fwd_kernel(
    layer: Layer,
    slots: Slots,
    rate: tl.tensor,
    activations_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    seed: tl.tuple,
    batch: Batch,
    LAYERS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Grid: (row tiles, column tiles). `hidden_ptr` is None if there are no gates to save."""
    PADDED: tl.constexpr = TILES.width.padded
    rows = tile_rows(batch, tl.program_id(0), TILES.rows)
    columns = block_range(tl.program_id(1), TILES.columns)
    if has_work(batch, rows):
        x_ptr = slot(activations_ptr, slots.source, batch, PADDED)
        mix_ptr = matrix(weights_ptr, layer, LAYERS.taps, 0, TILES)
        # Loads come first: a small launch is bound by their latency.
        x = load_slot(x_ptr, rows, columns, PADDED)
        if not LAYERS.folded:
            mix_bias = _load_bias(biases_ptr, layer, 2, columns, TILES)
        if LAYERS.chained:
            mix = load_weights(mix_ptr, columns, columns, PADDED)

        if LAYERS.saves_hidden:
            source_ptr = slot(hidden_ptr, slots.hidden, batch, PADDED)
            update = _mix_tile(source_ptr, mix_ptr, batch, rows, columns, LAYERS.sides, TILES) + mix_bias
        else:
            update = hidden_tile(x_ptr, weights_ptr, biases_ptr, layer, 0, rows, columns, LAYERS, TILES)
            if hidden_ptr is not None:
                _store_gates(hidden_ptr, layer.index, batch, rows, update, TILES)
            if LAYERS.chained:
                update = product(update, mix, tl.zeros_like(update), TILES) + mix_bias
        result = masked(x + dropout(update, seed, layer.index, rate, rows, columns), batch, rows)
        store_slot(slot(activations_ptr, slots.result, batch, PADDED), rows, columns, result, PADDED)


@triton.jit
def edge_sums_kernel(
    layer: Layer,
    slots: Slots,
    grads_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    batch: Batch,
    LAYERS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """For replicate padding, sums the hidden gradient over the frames whose tap passes an end.

    Grid: (sequences, column tiles, taps). `edges_ptr` is (B, taps, padded).
    """
    PADDED: tl.constexpr = TILES.width.padded
    sequence, tap = tl.program_id(0), tl.program_id(2)
    columns = block_range(tl.program_id(1), TILES.columns)
    start = sequence * batch.frames
    length = tl.max(tile_rows(batch, start, 1).length)
    shift = tap_shift(tap, layer, LAYERS)
    count = tl.minimum(tl.abs(shift), length)
    start += tl.where(shift > 0, length - count, 0)
    source_ptr = slot(grads_ptr, slots.source + tap // LAYERS.size % LAYERS.sides, batch, PADDED)
    total = tl.zeros((TILES.rows, TILES.columns), tl.float32)
    for block in range(tl.cdiv(count, TILES.rows)):
        run = block_range(block, TILES.rows)
        total += load_slot(source_ptr, Rows(start + run, None, None, None, run < count), columns, PADDED)
    tl.store(edges_ptr + (sequence.to(tl.int64) * LAYERS.taps + tap) * PADDED + columns, tl.sum(total, 0))


@triton.jit
def layer_bwd_kernel(
    above: Layer,
    below: Layer,
    slots: Slots,
    rate: tl.tensor,
    grads_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    seed: tl.tuple,
    batch: Batch,
    LAYERS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Finishes the layer `above` and starts the one `below`; an index of -1 stands for none.

    Slot 0 of `grads_ptr` is the residual stream's gradient, updated in place. `slots.source` holds
    the hidden gradient of `above`. That of `below` goes to `slots.hidden`, and the gradient of its
    mix's output to `slots.result`. Grid: (row tiles, column tiles).
    """
    PADDED: tl.constexpr = TILES.width.padded
    STEPS: tl.constexpr = PADDED // TILES.step
    rows = tile_rows(batch, tl.program_id(0), TILES.rows)
    columns = block_range(tl.program_id(1), TILES.columns)
    if has_work(batch, rows):
        residual = load_slot(grads_ptr, rows, columns, PADDED)
        if not LAYERS.saves_hidden:
            gates = _load_gates(gates_ptr, tl.maximum(below.index, 0), batch, rows, TILES)
        if LAYERS.chained:
            mix = load_weights(matrix(weights_ptr, below, LAYERS.taps, 1, TILES), columns, columns, PADDED)

        grad = tl.zeros((TILES.rows, TILES.columns), tl.float32)
        for step in range(tl.where(above.index >= 0, LAYERS.taps * STEPS, 0)):
            tap, outputs = step // STEPS, block_range(step % STEPS, TILES.step)
            shift = tap_shift(tap, above, LAYERS)
            source_ptr = slot(grads_ptr, slots.source + tap // LAYERS.size % LAYERS.sides, batch, PADDED)
            source = load_slot(source_ptr, shifted(rows, -shift, False), outputs, PADDED)
            if LAYERS.replicate:
                at_end = rows.valid & (rows.frame == tl.where(shift > 0, rows.length - 1, 0))
                ends = Rows(rows.sequence.to(tl.int64) * LAYERS.taps + tap, None, None, None, at_end)
                source += load_slot(edges_ptr, ends, outputs, PADDED)
            weights = load_weights(matrix(weights_ptr, above, tap, 1, TILES), outputs, columns, PADDED)
            grad = product(source, weights, grad, TILES)
        grad += residual

        if below.index >= 0:
            grad = masked(grad, batch, rows)
            update = dropout(grad, seed, below.index, rate, rows, columns)
            if not LAYERS.folded:
                store_slot(slot(grads_ptr, slots.result, batch, PADDED), rows, columns, update, PADDED)
            if LAYERS.chained:
                update = product(update, mix, tl.zeros_like(update), TILES)
            if not LAYERS.saves_hidden:
                hidden = tl.where(gates, update, 0.0)
                store_slot(slot(grads_ptr, slots.hidden, batch, PADDED), rows, columns, hidden, PADDED)
        store_slot(grads_ptr, rows, columns, grad, PADDED)


@triton.jit
def hidden_bwd_kernel(
    layer: Layer,
    slots: Slots,
    grads_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    batch: Batch,
    LAYERS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """From the gradient in `slots.result` to `slots.hidden`. Grid: (row tiles, column tiles, sides)."""
    PADDED: tl.constexpr = TILES.width.padded
    rows = tile_rows(batch, tl.program_id(0), TILES.rows)
    columns, side = block_range(tl.program_id(1), TILES.columns), tl.program_id(2)
    if has_work(batch, rows):
        mix_ptr = matrix(weights_ptr, layer, LAYERS.taps + side, 1, TILES)
        grad = _mix_tile(
            slot(grads_ptr, slots.result, batch, PADDED), mix_ptr, batch, rows, columns, 1, TILES
        )
        hidden = load_slot(
            slot(hidden_ptr, layer.index * LAYERS.sides + side, batch, PADDED), rows, columns, PADDED
        )
        grad = tl.where(hidden != 0, grad, 0.0)
        store_slot(slot(grads_ptr, slots.hidden + side, batch, PADDED), rows, columns, grad, PADDED)
