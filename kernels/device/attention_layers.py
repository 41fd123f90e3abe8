"""The forward pass of ASFormer's layer. LAYER is an `attention_shapes.AttentionLayer`.

A launch ends only where a frame needs other frames: after the convolution for the norm's sums, and after
the three projections for attention. Between two products, a program keeps its frames in registers
if their channels fit one block, and otherwise in a working slot.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastdil.kernels.device.arithmetic import block_range, dropout, load_weights, product, relu
from fastdil.kernels.device.frames import Batch, masked
from fastdil.kernels.device.layers import LayerArgs, Memory, convolution, mix_tile
from fastdil.kernels.device.norm import load_pair, statistics_of, store_moments
from fastdil.kernels.device.slots import activation_slot, load_slot, operand, slot, store_slot
from fastdil.kernels.device.windows import Heads, WindowArgs, attend, own_tile, rows_from


class Job(NamedTuple):
    """One tile of one layer. `layer.hidden` is the layer's place in the buffers that backward reads."""

    memory: Any
    layer: Any
    working: Any  # the layer's working slots
    batch: Any
    rows: Any


@triton.jit
def working_slot(job: Job, START: tl.constexpr) -> tl.tensor:
    return slot(job.working, 1, job.batch, START)


@triton.jit
def attended_slot(job: Job, LAYER: tl.constexpr) -> tl.tensor:
    return slot(job.memory.hidden, job.layer.hidden, job.batch, LAYER.head.values.width.padded)


@triton.jit
def heads_of(job: Job, SLOTS: tl.constexpr) -> Heads:
    return Heads(
        working_slot(job, SLOTS.queries), working_slot(job, SLOTS.keys), working_slot(job, SLOTS.values)
    )


@triton.jit
def hand_on(
    job: Job, ptr: tl.tensor, columns: tl.tensor, values: tl.tensor, KEEP: tl.constexpr, TILES: tl.constexpr
) -> None:
    """Stores a block if `times` must read it back. KEEP stores it anyway, for a later launch."""
    if KEEP or TILES.step < TILES.width.padded:
        store_slot(ptr, job.rows, columns, values, TILES)
    if TILES.step < TILES.width.padded:
        tl.debug_barrier()  # other threads of this program read it


@triton.jit
def times(
    job: Job,
    held: tl.tensor,
    source_ptr: tl.tensor,
    columns: tl.tensor,
    START: tl.constexpr,
    SOURCE: tl.constexpr,
    LAYER: tl.constexpr,
) -> tl.tensor:
    """The tile's rows of a slot times the matrix at START. `held` is the slot's last block, or None."""
    matrix_ptr = job.memory.weights + (job.layer.start.to(tl.int64) + START) * LAYER.tiles.width.padded
    if held is None or SOURCE.step < SOURCE.width.padded:
        total = mix_tile(source_ptr, matrix_ptr, job.batch, job.rows, columns, 1, SOURCE)
    else:
        weights = load_weights(matrix_ptr, tl.arange(0, SOURCE.columns), columns, SOURCE.width.padded)
        total = tl.zeros((SOURCE.rows, columns.shape[0]), tl.float32)
        total = product(operand(held, weights.dtype, SOURCE), weights, total, SOURCE)
    return total


@triton.jit
def _bias(job: Job, columns: tl.tensor, LINEAR: tl.constexpr, LAYER: tl.constexpr) -> tl.tensor:
    return tl.load(job.memory.biases + job.layer.index * LAYER.biases + LINEAR.bias + columns)[None, :]


@triton.jit
def _linear(
    job: Job,
    held: tl.tensor,
    source_ptr: tl.tensor,
    columns: tl.tensor,
    LINEAR: tl.constexpr,
    LAYER: tl.constexpr,
) -> tl.tensor:
    bias = _bias(job, columns, LINEAR, LAYER)
    return times(job, held, source_ptr, columns, LINEAR.start, LINEAR.inputs, LAYER) + bias


@triton.jit
def store_hidden(job: Job, columns: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """Returns relu(dilated convolution) as its slot holds it."""
    bias = _bias(job, columns, LAYER.dilated, LAYER)
    total = convolution(job.memory, job.layer, 0, job.batch, job.rows, columns, LAYER.form, LAYER.tiles)
    hidden = relu(total + bias).to(job.working.dtype.element_ty).to(tl.float32)
    store_slot(working_slot(job, LAYER.slots.hidden), job.rows, columns, hidden, LAYER.tiles)
    return hidden


@triton.jit
def _project(
    job: Job,
    held: tl.tensor,
    source_ptr: tl.tensor,
    result_ptr: tl.tensor,
    LINEAR: tl.constexpr,
    LAYER: tl.constexpr,
) -> None:
    for block in range(LINEAR.outputs.width.blocks):
        columns = block_range(block, LINEAR.outputs.columns)
        store_slot(
            result_ptr,
            job.rows,
            columns,
            _linear(job, held, source_ptr, columns, LINEAR, LAYER),
            LINEAR.outputs,
        )


@triton.jit
def store_heads(
    job: Job, statistics_ptr: tl.tensor, context_ptr: tl.tensor, KEEP: tl.constexpr, LAYER: tl.constexpr
) -> None:
    """From the hidden channels through the norm to the queries, the keys and the values."""
    TILES: tl.constexpr = LAYER.tiles
    normed_ptr, heads = working_slot(job, LAYER.slots.normed), heads_of(job, LAYER.slots)
    normed = tl.zeros((TILES.rows, TILES.columns), tl.float32)
    for block in range(TILES.width.blocks):
        columns = block_range(block, TILES.columns)
        mean, factor = load_pair(statistics_ptr, columns, TILES)
        normed = (load_slot(working_slot(job, LAYER.slots.hidden), job.rows, columns, TILES) - mean) * factor
        hand_on(job, normed_ptr, columns, normed, KEEP, TILES)
    _project(job, normed, normed_ptr, heads.query, LAYER.queries, LAYER)
    _project(job, normed, normed_ptr, heads.key, LAYER.keys, LAYER)
    if context_ptr is None:
        _project(job, normed, normed_ptr, heads.value, LAYER.values, LAYER)
    else:
        _project(job, None, context_ptr, heads.value, LAYER.values, LAYER)


@triton.jit
def store_output(
    job: Job, attended: tl.tensor, alpha: tl.tensor, seed: tl.tuple, KEEP: tl.constexpr, LAYER: tl.constexpr
) -> None:
    """Takes relu(attention) through the merge and the mix, and stores the layer's output."""
    TILES: tl.constexpr = LAYER.tiles
    memory, layer, batch, rows = job.memory, job.layer, job.batch, job.rows
    mixed_ptr = working_slot(job, LAYER.slots.mixed)
    mixed = tl.zeros((TILES.rows, TILES.columns), tl.float32)
    for block in range(TILES.width.blocks):
        columns = block_range(block, TILES.columns)
        hidden = load_slot(working_slot(job, LAYER.slots.hidden), rows, columns, TILES)
        merged = _linear(job, attended, attended_slot(job, LAYER), columns, LAYER.merge, LAYER)
        mixed = hidden + alpha * masked(merged, batch, rows)
        hand_on(job, mixed_ptr, columns, mixed, KEEP, TILES)
    if layer.result != layer.source:  # equal when backward has no use for the output
        x_ptr = activation_slot(memory.activations, memory.scratch, layer.source, batch, TILES.width.padded)
        result_ptr = activation_slot(
            memory.activations, memory.scratch, layer.result, batch, TILES.width.padded
        )
        for block in range(TILES.width.blocks):
            columns = block_range(block, TILES.columns)
            x = load_slot(x_ptr, rows, columns, TILES)
            update = _linear(job, mixed, mixed_ptr, columns, LAYER.mix, LAYER)
            update = dropout(update, seed, layer.index, layer.rate, rows, columns)
            store_slot(result_ptr, rows, columns, masked(x + update, batch, rows), TILES)


@triton.jit
def convolve_fwd_kernel(
    layer: LayerArgs,
    weights_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    activations_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    working_ptr: tl.tensor,
    tile_sums_ptr: tl.tensor,
    batch: Batch,
    LAYER: tl.constexpr,
) -> None:
    """Grid: (tiles, blocks of the width)."""
    tile, columns = own_tile(batch, LAYER.tiles.rows), block_range(tl.program_id(1), LAYER.tiles.columns)
    if tile.start < tile.length:
        rows = rows_from(batch, tile, tile.start, LAYER.tiles.rows)
        job = Job(
            Memory(weights_ptr, biases_ptr, activations_ptr, None, scratch_ptr),
            layer,
            working_ptr,
            batch,
            rows,
        )
        store_moments(tile_sums_ptr, tile, rows, columns, store_hidden(job, columns, LAYER), LAYER.tiles)


@triton.jit
def heads_fwd_kernel(
    layer: LayerArgs,
    weights_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    working_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    context_ptr: tl.tensor,
    batch: Batch,
    LAYER: tl.constexpr,
) -> None:
    """Grid: tiles."""
    tile = own_tile(batch, LAYER.tiles.rows)
    if tile.start < tile.length:
        rows = rows_from(batch, tile, tile.start, LAYER.tiles.rows)
        job = Job(Memory(weights_ptr, biases_ptr, None, None, None), layer, working_ptr, batch, rows)
        own_ptr = statistics_of(statistics_ptr, layer.hidden, batch, tile.sequence, LAYER.tiles)
        store_heads(job, own_ptr, context_ptr, False, LAYER)


@triton.jit
def attend_fwd_kernel(
    layer: LayerArgs,
    window: WindowArgs,
    alpha: tl.tensor,
    weights_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    activations_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    working_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    seed: tl.tuple,
    batch: Batch,
    SAVE: tl.constexpr,
    ALIGNED: tl.constexpr,
    LAYER: tl.constexpr,
) -> None:
    """Grid: tiles."""
    VALUES: tl.constexpr = LAYER.head.values
    tile = own_tile(batch, VALUES.rows)
    if tile.start < tile.length:
        rows = rows_from(batch, tile, tile.start, VALUES.rows)
        memory = Memory(weights_ptr, biases_ptr, activations_ptr, hidden_ptr, scratch_ptr)
        job = Job(memory, layer, working_ptr, batch, rows)
        attended = tl.zeros((VALUES.rows, VALUES.columns), tl.float32)
        for block in range(VALUES.width.blocks):
            columns = block_range(block, VALUES.columns)
            result, normalisers = attend(
                heads_of(job, LAYER.slots), window, batch, tile, columns, ALIGNED, LAYER.head
            )
            attended = relu(result)
            hand_on(job, attended_slot(job, LAYER), columns, attended, SAVE, VALUES)
            if SAVE:
                tl.store(slot(normalisers_ptr, layer.hidden, batch, 1) + rows.index, normalisers, rows.valid)
        store_output(job, attended, alpha, seed, False, LAYER)
