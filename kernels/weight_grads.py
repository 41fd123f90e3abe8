"""Gradients of weights and biases, without atomics.

Each of a fixed number of splits sums its share of the row tiles into its own copy of the flat
gradient, and the copies are added afterwards. A folded layer's taps land in the places of its
dilated convolutions, and its bias in the mix's, until `unfold_kernel` has run.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastdil.kernels.arithmetic import block_range, load_probabilities, operand, pick, product, softmax_of
from fastdil.kernels.frames import Batch, View, load_slot, load_view, masked, shifted, slot, tile_rows
from fastdil.kernels.layers import Layer, hidden_tile, tap_place, tap_shift


class Place(NamedTuple):
    """Where a launch's first parameter starts in the flat gradient, and that gradient's length."""

    start: Any
    total: Any


class Group(NamedTuple):
    """Consecutive layers whose hidden gradients are at hand, in consecutive slots."""

    first: Layer
    first_slot: Any
    dilations_1: Any
    dilations_2: Any


@triton.jit
def _tile_count(batch: Batch, ROWS: tl.constexpr) -> tl.tensor:
    return tl.cdiv(batch.rows, ROWS)


@triton.jit
def _outer(
    left: tl.tensor, right: tl.tensor, total: tl.tensor, DTYPE: tl.constexpr, TILES: tl.constexpr
) -> tl.tensor:
    return product(tl.trans(left), operand(right, DTYPE, TILES), total, TILES)


@triton.jit
def layer_weight_grad_kernel(
    group: Group,
    place: Place,
    partials_ptr: tl.tensor,
    grads_ptr: tl.tensor,
    activations_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    batch: Batch,
    LAYERS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Grid: (splits, layers of the group, matrices * output blocks * input tiles)."""
    WIDTH: tl.constexpr = TILES.width.size
    PADDED: tl.constexpr = TILES.width.padded
    DTYPE: tl.constexpr = activations_ptr.dtype.element_ty
    ACROSS: tl.constexpr = PADDED // TILES.columns
    split, member, job = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    # The mixes take longest, so they start first.
    index = LAYERS.matrices - 1 - job // (TILES.width.blocks * ACROSS)
    outputs = block_range(job // ACROSS % TILES.width.blocks, TILES.width.block)
    inputs = block_range(job % ACROSS, TILES.columns)
    layer = Layer(
        group.first.index + member,
        group.first.first_matrix + member * (2 * LAYERS.matrices * PADDED),
        pick(group.dilations_1, member),
        pick(group.dilations_2, member),
    )
    x_ptr = slot(activations_ptr, layer.index, batch, PADDED)
    first_slot = group.first_slot + member * LAYERS.grad_slots
    layer_ptr = (
        partials_ptr + split.to(tl.int64) * place.total + place.start + member.to(tl.int64) * LAYERS.span
    )
    inside = (outputs < WIDTH)[:, None] & (inputs < WIDTH)[None, :]
    writes_bias = (outputs < WIDTH) & (job % ACROSS == 0)
    total = tl.zeros((TILES.width.block, TILES.columns), tl.float32)
    bias = tl.zeros((TILES.rows, TILES.width.block), tl.float32)

    if index < LAYERS.taps:
        conv, tap = tap_place(index, LAYERS)
        shift = tap_shift(index, layer, LAYERS)
        grad_ptr = slot(grads_ptr, first_slot + conv % LAYERS.sides, batch, PADDED)
        for tile in range(split, _tile_count(batch, TILES.rows), tl.num_programs(0)):
            rows = tile_rows(batch, tile, TILES.rows)
            grad = load_slot(grad_ptr, rows, outputs, PADDED)
            x = load_slot(x_ptr, shifted(rows, shift, LAYERS.replicate), inputs, PADDED)
            total = _outer(grad, x, total, DTYPE, TILES)
            bias += grad
        conv_ptr = layer_ptr + conv * LAYERS.conv_span
        offsets = (outputs[:, None] * WIDTH + inputs[None, :]) * LAYERS.size + tap
        tl.store(conv_ptr + offsets, total, inside)
        if LAYERS.folded:
            tl.store(conv_ptr + LAYERS.conv_span + offsets, total, inside & (tap == LAYERS.anchor))
            bias_ptr = layer_ptr + (LAYERS.span - WIDTH)
        else:
            bias_ptr = conv_ptr + (LAYERS.conv_span - WIDTH)
        tl.store(bias_ptr + outputs, tl.sum(bias, 0), writes_bias & (tap == LAYERS.anchor))
    elif not LAYERS.folded:
        side = index - LAYERS.taps
        grad_ptr = slot(grads_ptr, first_slot + LAYERS.sides, batch, PADDED)
        for tile in range(split, _tile_count(batch, TILES.rows), tl.num_programs(0)):
            rows = tile_rows(batch, tile, TILES.rows)
            grad = load_slot(grad_ptr, rows, outputs, PADDED)
            if LAYERS.chained:
                hidden = hidden_tile(x_ptr, weights_ptr, biases_ptr, layer, 0, rows, inputs, LAYERS, TILES)
            else:
                hidden = load_slot(
                    slot(hidden_ptr, layer.index * LAYERS.sides + side, batch, PADDED), rows, inputs, PADDED
                )
            total = _outer(grad, hidden, total, DTYPE, TILES)
            bias += grad
        mix_ptr = layer_ptr + LAYERS.convs * LAYERS.conv_span + side * WIDTH
        tl.store(mix_ptr + outputs[:, None] * (LAYERS.convs * WIDTH) + inputs[None, :], total, inside)
        tl.store(layer_ptr + (LAYERS.span - WIDTH) + outputs, tl.sum(bias, 0), writes_bias & (side == 0))


@triton.jit
def projection_weight_grad_kernel(
    outside: View,
    slots_ptr: tl.tensor,
    source: tl.tensor,
    place: Place,
    partials_ptr: tl.tensor,
    batch: Batch,
    INPUT: tl.constexpr,
    SOFTMAX: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """The input projection pairs x with a slot of gradients; the output one, the reverse.

    Grid: (splits, blocks of the outside's channels, blocks of the width).
    """
    WIDTH: tl.constexpr = TILES.width
    CHANNELS: tl.constexpr = outside.channels
    split = tl.program_id(0)
    channels, columns = (
        block_range(tl.program_id(1), CHANNELS.block),
        block_range(tl.program_id(2), WIDTH.block),
    )
    source_ptr = slot(slots_ptr, source, batch, WIDTH.padded)
    total = tl.zeros((CHANNELS.block, WIDTH.block), tl.float32)
    bias = tl.zeros((TILES.rows, WIDTH.block if INPUT else CHANNELS.block), tl.float32)
    for tile in range(split, _tile_count(batch, TILES.rows), tl.num_programs(0)):
        rows = tile_rows(batch, tile, TILES.rows)
        if SOFTMAX:
            outer = load_probabilities(outside, rows, channels, softmax_of(outside, rows))
        else:
            outer = load_view(outside, rows, channels)
        outer, inner = masked(outer, batch, rows), load_slot(source_ptr, rows, columns, WIDTH.padded)
        total = _outer(outer, inner, total, slots_ptr.dtype.element_ty, TILES)
        bias += inner if INPUT else outer

    weight_ptr = partials_ptr + split.to(tl.int64) * place.total + place.start
    bias_ptr = weight_ptr + CHANNELS.size * WIDTH.size
    inside = (channels < CHANNELS.size)[:, None] & (columns < WIDTH.size)[None, :]
    if INPUT:
        tl.store(weight_ptr + columns[None, :] * CHANNELS.size + channels[:, None], total, inside)
        tl.store(bias_ptr + columns, tl.sum(bias, 0), (columns < WIDTH.size) & (tl.program_id(1) == 0))
    else:
        tl.store(weight_ptr + channels[:, None] * WIDTH.size + columns[None, :], total, inside)
        tl.store(bias_ptr + channels, tl.sum(bias, 0), (channels < CHANNELS.size) & (tl.program_id(2) == 0))
