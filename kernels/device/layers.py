"""The layers' forward pass: one launch each, or two if `saves_hidden`. FORM is a `shapes.LayerForm`.

A side is the hidden channels of one dilated convolution, and the mix is the 1x1 convolution after it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastdil.kernels.device.arithmetic import block_range, dropout, load_weights, product, relu
from fastdil.kernels.device.frames import Batch, Rows, has_work, masked, shifted, tile_rows
from fastdil.kernels.device.slots import (
    activation_slot,
    load_operand,
    load_rows,
    load_slot,
    operand,
    slot,
    store_rows,
    store_slot,
)


class LayerArgs(NamedTuple):
    index: Any  # -1 for no layer
    start: Any  # of its matrices in the packed weights; of their transposes, to go backward
    dilation_1: Any
    dilation_2: Any
    rate: Any  # of dropout
    source: Any  # the slot of its input, as `activation_slot` numbers them
    result: Any  # the same for its output
    hidden: Any  # the first slot of its hidden channels
    grads: Any  # the first scratch slot of its gradients: each side's, then that of the mix's output


class Memory(NamedTuple):
    """The pointers of `shapes.Buffers`, and the pass's scratch slots."""

    weights: Any
    biases: Any
    activations: Any
    hidden: Any
    scratch: Any


@triton.jit
def tap_place(tap: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Which of the layer's convolutions a tap belongs to, and which of its taps it is."""
    conv, place = tap // FORM.size, tap % FORM.size
    if FORM.folded:
        place += tl.where((conv == 1) & (place >= FORM.anchor), 1, 0)
    return conv, place


@triton.jit
def tap_shift(
    tap: tl.tensor, dilation_1: tl.tensor, dilation_2: tl.tensor, batch: Batch, FORM: tl.constexpr
) -> tl.tensor:
    """A dilation above T is cut to T, which gives the same result and cannot overflow."""
    conv, place = tap_place(tap, FORM)
    return (place - FORM.anchor) * tl.minimum(tl.where(conv == 0, dilation_1, dilation_2), batch.frames)


@triton.jit
def matrix(weights_ptr: tl.tensor, layer: LayerArgs, index: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    return weights_ptr + (layer.start.to(tl.int64) + index * TILES.width.padded) * TILES.width.padded


@triton.jit
def _load_bias(
    memory: Memory, layer: LayerArgs, which: tl.tensor, columns: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    return tl.load(memory.biases + (layer.index * 3 + which) * TILES.width.padded + columns)[None, :]


@triton.jit
def convolution(
    memory: Memory,
    layer: LayerArgs,
    side: tl.tensor,
    batch: Batch,
    rows: Rows,
    columns: tl.tensor,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """The dilated convolution of one side, without its bias."""
    PADDED: tl.constexpr = TILES.width.padded
    STEPS: tl.constexpr = PADDED // TILES.step
    x_ptr = activation_slot(memory.activations, memory.scratch, layer.source, batch, PADDED)
    total = tl.zeros((TILES.rows, TILES.columns), tl.float32)
    for step in range(FORM.taps // FORM.sides * STEPS):
        tap, inputs = side * FORM.size + step // STEPS, block_range(step % STEPS, TILES.step)
        shift = tap_shift(tap, layer.dilation_1, layer.dilation_2, batch, FORM)
        x = load_operand(x_ptr, shifted(rows, shift, FORM.replicate), inputs, TILES)
        weights = load_weights(matrix(memory.weights, layer, tap, TILES), inputs, columns, PADDED)
        total = product(x, weights, total, TILES)
    return total


@triton.jit
def _hidden_tile(
    memory: Memory,
    layer: LayerArgs,
    side: tl.tensor,
    batch: Batch,
    rows: Rows,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    columns = block_range(tl.program_id(1), TILES.columns)
    bias = _load_bias(memory, layer, side, columns, TILES)
    return relu(convolution(memory, layer, side, batch, rows, columns, FORM, TILES) + bias)


@triton.jit
def mix_tile(
    source_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    batch: Batch,
    rows: Rows,
    columns: tl.tensor,
    SLOTS: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """Multiplies consecutive slots by consecutive matrices, and adds the products."""
    PADDED: tl.constexpr = TILES.width.padded
    STEPS: tl.constexpr = PADDED // TILES.step
    total = tl.zeros((TILES.rows, columns.shape[0]), tl.float32)
    for step in range(SLOTS * STEPS):
        side, inputs = step // STEPS, block_range(step % STEPS, TILES.step)
        x = load_operand(slot(source_ptr, side, batch, PADDED), rows, inputs, TILES)
        weights = load_weights(matrix_ptr + side * (PADDED * PADDED), inputs, columns, PADDED)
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
    store_rows(slot(gates_ptr, index, batch, WORDS), rows, columns, words, WORDS)


@triton.jit
def load_gates(
    gates_ptr: tl.tensor, index: tl.tensor, batch: Batch, rows: Rows, TILES: tl.constexpr
) -> tl.tensor:
    """Which ReLUs of this program's tile were on."""
    BITS: tl.constexpr = min(32, TILES.columns)
    WORDS: tl.constexpr = TILES.width.padded // BITS
    columns = block_range(tl.program_id(1), TILES.columns // BITS)
    words = load_rows(slot(gates_ptr, index, batch, WORDS), rows, columns, WORDS)
    bits = (words[:, :, None] >> tl.arange(0, BITS)[None, None, :]) & 1
    return tl.reshape(bits, (TILES.rows, TILES.columns)) != 0


@triton.jit
def layer_tile(
    memory: Memory,
    layer: LayerArgs,
    seed: tl.tuple,
    batch: Batch,
    rows: Rows,
    KEEP: tl.constexpr,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Stores a tile of a layer's output. `KEEP` adds its "gates", its "hidden" channels or "nothing"."""
    PADDED: tl.constexpr = TILES.width.padded
    columns = block_range(tl.program_id(1), TILES.columns)
    mix_ptr = matrix(memory.weights, layer, FORM.taps, TILES)
    # The loads come first, because a small launch mostly waits for them.
    x = load_slot(
        activation_slot(memory.activations, memory.scratch, layer.source, batch, PADDED), rows, columns, TILES
    )
    if not FORM.folded:
        mix_bias = _load_bias(memory, layer, 2, columns, TILES)
    if FORM.chained:
        mix = load_weights(mix_ptr, columns, columns, PADDED)

    if FORM.saves_hidden:
        source_ptr = slot(memory.hidden, layer.hidden, batch, PADDED)
        update = mix_tile(source_ptr, mix_ptr, batch, rows, columns, FORM.sides, TILES) + mix_bias
    else:
        update = _hidden_tile(memory, layer, 0, batch, rows, FORM, TILES)
        if KEEP == "gates":
            _store_gates(memory.hidden, layer.index, batch, rows, update, TILES)
        if FORM.chained:
            if KEEP == "hidden":
                store_slot(slot(memory.scratch, layer.hidden, batch, PADDED), rows, columns, update, TILES)
            update = product(operand(update, mix.dtype, TILES), mix, tl.zeros_like(update), TILES) + mix_bias
    if layer.result != layer.source:  # equal when only the hidden channels are wanted
        result = masked(x + dropout(update, seed, layer.index, layer.rate, rows, columns), batch, rows)
        result_ptr = activation_slot(memory.activations, memory.scratch, layer.result, batch, PADDED)
        store_slot(result_ptr, rows, columns, result, TILES)


@triton.jit
def hidden_fwd_kernel(
    layer: LayerArgs,
    weights_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    activations_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    batch: Batch,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Grid: (row tiles, column tiles, sides)."""
    memory = Memory(weights_ptr, biases_ptr, activations_ptr, hidden_ptr, scratch_ptr)
    rows, side = tile_rows(batch, tl.program_id(0), TILES.rows), tl.program_id(2)
    if has_work(batch, rows):
        hidden = _hidden_tile(memory, layer, side, batch, rows, FORM, TILES)
        result_ptr = slot(hidden_ptr, layer.hidden + side, batch, TILES.width.padded)
        store_slot(result_ptr, rows, block_range(tl.program_id(1), TILES.columns), hidden, TILES)


@triton.jit
def layer_fwd_kernel(
    layer: LayerArgs,
    weights_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    activations_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    seed: tl.tuple,
    batch: Batch,
    SAVE: tl.constexpr,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Grid: (row tiles, column tiles)."""
    memory = Memory(weights_ptr, biases_ptr, activations_ptr, hidden_ptr, scratch_ptr)
    rows = tile_rows(batch, tl.program_id(0), TILES.rows)
    if has_work(batch, rows):
        layer_tile(memory, layer, seed, batch, rows, "gates" if SAVE else "nothing", FORM, TILES)
