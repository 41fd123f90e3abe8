"""The input gradients of ASFormer's layer, in the manner of attention_layers.py.

Scratch slot 0 is the residual stream's gradient. Slot `layer.grads` holds that of the mix's input, and
then that of the dilated convolution's output. Odd and even layers have working slots of their own.
"""

import triton
import triton.language as tl

from fastdil.kernels.device.arithmetic import block_range, dropout
from fastdil.kernels.device.attention_layers import (
    Job,
    attended_slot,
    hand_on,
    heads_of,
    store_heads,
    store_hidden,
    store_output,
    times,
    working_slot,
)
from fastdil.kernels.device.frames import Batch, masked
from fastdil.kernels.device.layer_grads import convolution_grad
from fastdil.kernels.device.layers import LayerArgs, Memory
from fastdil.kernels.device.norm import load_pair, pair, statistics_of, store_pair
from fastdil.kernels.device.slots import load_slot, slot, store_slot
from fastdil.kernels.device.windows import (
    Incoming,
    Tile,
    WindowArgs,
    attention_grad,
    deltas_of,
    own_tile,
    rows_from,
)


@triton.jit
def working_slots_of(
    working_ptr: tl.tensor, index: tl.tensor, batch: Batch, LAYER: tl.constexpr
) -> tl.tensor:
    return slot(working_ptr, index & 1, batch, LAYER.slots.end)


@triton.jit
def _back_through(
    job: Job,
    held: tl.tensor,
    SLOT: tl.constexpr,
    columns: tl.tensor,
    LINEAR: tl.constexpr,
    LAYER: tl.constexpr,
) -> tl.tensor:
    """The gradient of a 1x1 convolution's input. SLOT holds that of its output."""
    return times(job, held, working_slot(job, SLOT), columns, LINEAR.start, LINEAR.outputs, LAYER)


@triton.jit
def _back_to_attention(
    job: Job, update: tl.tensor, alpha: tl.tensor, deltas_ptr: tl.tensor, LAYER: tl.constexpr
) -> None:
    TILES: tl.constexpr = LAYER.tiles
    VALUES: tl.constexpr = LAYER.head.values
    SLOTS: tl.constexpr = LAYER.slots
    batch, rows = job.batch, job.rows
    merged = tl.zeros((TILES.rows, TILES.columns), tl.float32)
    for block in range(TILES.width.blocks):
        columns = block_range(block, TILES.columns)
        mixed = _back_through(job, update, SLOTS.update_grad, columns, LAYER.mix, LAYER)
        store_slot(
            slot(job.memory.scratch, job.layer.grads, batch, TILES.width.padded), rows, columns, mixed, TILES
        )
        merged = alpha * masked(mixed, batch, rows)
        hand_on(job, working_slot(job, SLOTS.merged_grad), columns, merged, True, TILES)
    deltas = tl.zeros((TILES.rows,), tl.float32)
    for block in range(VALUES.width.blocks):
        channels = block_range(block, VALUES.columns)
        attended = load_slot(attended_slot(job, LAYER), rows, channels, VALUES)
        grad = _back_through(job, merged, SLOTS.merged_grad, channels, LAYER.merge, LAYER)
        # A ReLU that was off stored zero, plus the offset of slots.py under TF32.
        grad = tl.where(attended < 2e-38, 0.0, grad)
        store_slot(working_slot(job, SLOTS.attended_grad), rows, channels, grad, VALUES)
        # The ReLU's output can stand for attention's result: where they differ, the gradient is zero.
        deltas += deltas_of(attended, grad, job.working.dtype.element_ty, VALUES)
    tl.store(deltas_ptr + rows.index, deltas, rows.valid)


@triton.jit
def _backward_tile(
    job: Job, above: LayerArgs, alpha: tl.tensor, seed: tl.tuple, deltas_ptr: tl.tensor, LAYER: tl.constexpr
) -> None:
    TILES: tl.constexpr = LAYER.tiles
    memory, below, batch, rows = job.memory, job.layer, job.batch, job.rows
    update = tl.zeros((TILES.rows, TILES.columns), tl.float32)
    for block in range(TILES.width.blocks):
        columns = block_range(block, TILES.columns)
        grad = load_slot(memory.scratch, rows, columns, TILES)
        grad += convolution_grad(memory, None, above, batch, rows, columns, LAYER.form, TILES)
        if below.index >= 0:
            grad = masked(grad, batch, rows)
            update = dropout(grad, seed, below.index, below.rate, rows, columns)
            hand_on(job, working_slot(job, LAYER.slots.update_grad), columns, update, True, TILES)
        store_slot(memory.scratch, rows, columns, grad, TILES)
    if below.index >= 0:
        _back_to_attention(job, update, alpha, deltas_ptr, LAYER)


@triton.jit
def output_bwd_kernel(
    above: LayerArgs,
    below: LayerArgs,
    again: LayerArgs,
    first_role: tl.tensor,
    alpha: tl.tensor,
    weights_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    activations_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    working_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    context_ptr: tl.tensor,
    deltas_ptr: tl.tensor,
    seed: tl.tuple,
    batch: Batch,
    LAYER: tl.constexpr,
) -> None:
    """Grid: (tiles, one or both roles). The two roles share no slot.

    Role 0 finishes the layer above, and takes the layer below as far as the result of its attention.
    Role 1 runs layer `again` forward. Its attention and its norm were saved, so it needs no other tile.
    """
    TILES: tl.constexpr = LAYER.tiles
    tile = own_tile(batch, TILES.rows)
    if tile.start < tile.length:
        rows = rows_from(batch, tile, tile.start, TILES.rows)
        memory = Memory(weights_ptr, biases_ptr, activations_ptr, hidden_ptr, scratch_ptr)
        if first_role + tl.program_id(1) == 0:
            own_ptr = working_slots_of(working_ptr, below.index, batch, LAYER)
            _backward_tile(Job(memory, below, own_ptr, batch, rows), above, alpha, seed, deltas_ptr, LAYER)
        else:
            job = Job(memory, again, working_slots_of(working_ptr, again.index, batch, LAYER), batch, rows)
            for block in range(TILES.width.blocks):
                store_hidden(job, block_range(block, TILES.columns), LAYER)
            tl.debug_barrier()
            norm_ptr = statistics_of(statistics_ptr, again.hidden, batch, tile.sequence, TILES)
            store_heads(job, norm_ptr, context_ptr, True, LAYER)
            store_output(job, None, alpha, seed, True, LAYER)


@triton.jit
def _head_grad(
    job: Job,
    incoming: Incoming,
    window: WindowArgs,
    tile: Tile,
    sums_ptr: tl.tensor,
    OF: tl.constexpr,
    SLOT: tl.constexpr,
    LINEAR: tl.constexpr,
    ALIGNED: tl.constexpr,
    LAYER: tl.constexpr,
) -> None:
    """Stores one of the three gradients and, unless `sums_ptr` is None, its part of the norm's sums."""
    TILES: tl.constexpr = LAYER.tiles
    heads = heads_of(job, LAYER.slots)
    grad = tl.zeros((TILES.rows, LINEAR.outputs.columns), tl.float32)
    for block in range(LINEAR.outputs.width.blocks):
        channels = block_range(block, LINEAR.outputs.columns)
        grad = attention_grad(heads, incoming, window, job.batch, tile, channels, OF, ALIGNED, LAYER.head)
        grad = tl.where(job.rows.valid[:, None], grad, 0.0)
        hand_on(job, working_slot(job, SLOT), channels, grad, True, LINEAR.outputs)
    if sums_ptr is not None:
        for block in range(TILES.width.blocks):
            columns = block_range(block, TILES.columns)
            normed = load_slot(working_slot(job, LAYER.slots.normed), job.rows, columns, TILES)
            part = _back_through(job, grad, SLOT, columns, LINEAR, LAYER)
            store_pair(sums_ptr, columns, tl.sum(part, 0), tl.sum(part * normed, 0), TILES)


@triton.jit
def attend_bwd_kernel(
    layer: LayerArgs,
    window: WindowArgs,
    weights_ptr: tl.tensor,
    working_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    deltas_ptr: tl.tensor,
    tile_sums_ptr: tl.tensor,
    batch: Batch,
    DECODER: tl.constexpr,
    ALIGNED: tl.constexpr,
    LAYER: tl.constexpr,
) -> None:
    """Grid: (tiles, the three gradients). A DECODER's values do not come from the norm."""
    SLOTS: tl.constexpr = LAYER.slots
    tile, role = own_tile(batch, LAYER.tiles.rows), tl.program_id(1)
    if tile.start < tile.length:
        rows, own_ptr = (
            rows_from(batch, tile, tile.start, LAYER.tiles.rows),
            working_slots_of(working_ptr, layer.index, batch, LAYER),
        )
        job = Job(Memory(weights_ptr, None, None, None, None), layer, own_ptr, batch, rows)
        normalisers_ptr = slot(normalisers_ptr, layer.hidden, batch, 1)
        incoming = Incoming(working_slot(job, SLOTS.attended_grad), normalisers_ptr, deltas_ptr)
        sums_ptr = pair(
            tile_sums_ptr, tl.program_id(0).to(tl.int64) * (2 if DECODER else 3) + role, LAYER.tiles
        )
        if role == 0:
            _head_grad(
                job,
                incoming,
                window,
                tile,
                sums_ptr,
                "query",
                SLOTS.query_grad,
                LAYER.queries,
                ALIGNED,
                LAYER,
            )
        elif role == 1:
            _head_grad(
                job, incoming, window, tile, sums_ptr, "key", SLOTS.key_grad, LAYER.keys, ALIGNED, LAYER
            )
        elif DECODER:
            _head_grad(
                job, incoming, window, tile, None, "value", SLOTS.value_grad, LAYER.values, ALIGNED, LAYER
            )
        else:
            _head_grad(
                job, incoming, window, tile, sums_ptr, "value", SLOTS.value_grad, LAYER.values, ALIGNED, LAYER
            )


@triton.jit
def _back_to_convolution(
    job: Job,
    statistics_ptr: tl.tensor,
    means_ptr: tl.tensor,
    columns: tl.tensor,
    DECODER: tl.constexpr,
    LAYER: tl.constexpr,
) -> None:
    """Back through the three projections, the norm and the ReLU."""
    TILES: tl.constexpr = LAYER.tiles
    SLOTS: tl.constexpr = LAYER.slots
    grad_ptr = slot(job.memory.scratch, job.layer.grads, job.batch, TILES.width.padded)
    # The loads come first, because a small launch mostly waits for them.
    direct = load_slot(grad_ptr, job.rows, columns, TILES)
    hidden = load_slot(working_slot(job, SLOTS.hidden), job.rows, columns, TILES)
    grad = _back_through(job, None, SLOTS.query_grad, columns, LAYER.queries, LAYER)
    grad += _back_through(job, None, SLOTS.key_grad, columns, LAYER.keys, LAYER)
    if not DECODER:
        grad += _back_through(job, None, SLOTS.value_grad, columns, LAYER.values, LAYER)
    mean, factor = load_pair(statistics_ptr, columns, TILES)
    grad_mean, product_mean = load_pair(means_ptr, columns, TILES)
    grad = direct + factor * (grad - grad_mean - (hidden - mean) * factor * product_mean)
    store_slot(grad_ptr, job.rows, columns, tl.where(hidden == 0, 0.0, grad), TILES)


@triton.jit
def heads_bwd_kernel(
    layer: LayerArgs,
    top: tl.tensor,
    weights_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    working_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    means_ptr: tl.tensor,
    grad_context_ptr: tl.tensor,
    batch: Batch,
    DECODER: tl.constexpr,
    LAYER: tl.constexpr,
) -> None:
    """Grid: (tiles, blocks of the width, and those again for the context's gradient if it is wanted).

    Layer `top` writes the context's gradient, and the others add to it.
    """
    TILES: tl.constexpr = LAYER.tiles
    tile = own_tile(batch, TILES.rows)
    columns = block_range(tl.program_id(1) % TILES.width.blocks, TILES.columns)
    if tile.start < tile.length:
        rows = rows_from(batch, tile, tile.start, TILES.rows)
        own_ptr = working_slots_of(working_ptr, layer.index, batch, LAYER)
        job = Job(Memory(weights_ptr, None, None, None, scratch_ptr), layer, own_ptr, batch, rows)
        if tl.program_id(1) < TILES.width.blocks:
            norm_ptr = statistics_of(statistics_ptr, layer.hidden, batch, tile.sequence, TILES)
            _back_to_convolution(
                job, norm_ptr, pair(means_ptr, tile.sequence, TILES), columns, DECODER, LAYER
            )
        elif grad_context_ptr is not None:
            total = _back_through(job, None, LAYER.slots.value_grad, columns, LAYER.values, LAYER)
            if layer.index != top:
                total += load_slot(grad_context_ptr, rows, columns, TILES)
            store_slot(grad_context_ptr, rows, columns, total, TILES)
