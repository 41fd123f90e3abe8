"""Gradients of weights and biases, without atomics.

The tiles of frames are dealt in turn to several splits. Each split sums into its own copy of the gradient,
and `add_splits_kernel` adds the copies in a fixed order. In a copy, a weight is (tap,out,in), so that stores
coalesce. Until `unfold_kernel` has run, a folded layer keeps its taps in the places of its dilated
convolutions, and its bias in the place of the mix's.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastdil.kernels.device import frames
from fastdil.kernels.device.arithmetic import block_range, load_probabilities, pick, product, softmax_of
from fastdil.kernels.device.frames import Batch, Rows, View, load_view, masked, shifted, work_rows
from fastdil.kernels.device.layers import tap_place, tap_shift
from fastdil.kernels.device.slots import activation_slot, load_operand, load_slot, operand, slot

PIECE = tl.constexpr(32)  # of a projection's outer channels; see `shapes.weight_grad_tiles`
ADD_BLOCK = tl.constexpr(128)


class Region(NamedTuple):
    """The layers' parameters, or a projection's. Its copies lie end to end in the partial sums."""

    start: Any  # in the flat gradient
    size: Any
    copies: Any  # where the first begins
    splits: Any  # 0 if its gradient is unwanted


class Group(NamedTuple):
    """Consecutive layers from `first`, with a tuple of their values in each other field of a `LayerArgs`."""

    first: Any
    dilation_1: Any
    dilation_2: Any
    source: Any
    hidden: Any
    grads: Any


@triton.jit
def own_copy(partials_ptr: tl.tensor, region: Region) -> tl.tensor:
    return partials_ptr + region.copies + tl.program_id(2).to(tl.int64) * region.size


@triton.jit
def column_sums(ptr: tl.tensor, batch: Batch, columns: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    total = tl.zeros((TILES.rows, columns.shape[0]), tl.float32)
    work = frames.tiles_with_work(batch, TILES.rows)
    for number in range(tl.program_id(2), work.count, tl.num_programs(2)):
        total += load_slot(ptr, work_rows(batch, work, number, TILES.rows), columns, TILES)
    return tl.sum(total, 0)


@triton.jit
def frame_sums(
    grad_ptr: tl.tensor,
    outputs: tl.tensor,
    x_ptr: tl.tensor,
    inputs: tl.tensor,
    shift: tl.tensor,
    batch: Batch,
    REPLICATE: tl.constexpr,
    GRAD_TILES: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """(outputs, inputs) of one tap's gradient over this split's frames. TILES is that of the slot of x."""
    total = tl.zeros((outputs.shape[0], inputs.shape[0]), tl.float32)
    work = frames.tiles_with_work(batch, TILES.rows)
    for number in range(tl.program_id(2), work.count, tl.num_programs(2)):
        rows = work_rows(batch, work, number, TILES.rows)
        grad = load_operand(grad_ptr, rows, outputs, GRAD_TILES)
        x = load_operand(x_ptr, shifted(rows, shift, REPLICATE), inputs, TILES)
        total = product(tl.trans(grad), x, total, TILES)
    return total


@triton.jit
def layer_weight_grad_kernel(
    group: Group,
    region: Region,
    partials_ptr: tl.tensor,
    activations_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    batch: Batch,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Grid: (the tiles of a layer's matrices and then of its biases, layers of the group, splits)."""
    WIDTH: tl.constexpr = TILES.width.size
    PADDED: tl.constexpr = TILES.width.padded
    DOWN: tl.constexpr = PADDED // TILES.step
    ACROSS: tl.constexpr = PADDED // TILES.columns
    job, member = tl.program_id(0), tl.program_id(1)
    index, outputs = job // (DOWN * ACROSS), block_range(job % DOWN, TILES.step)
    layer_ptr = own_copy(partials_ptr, region) + (group.first + member).to(tl.int64) * FORM.mix.end
    grads = pick(group.grads, member)

    if index < FORM.matrices:
        inputs = block_range(job // DOWN % ACROSS, TILES.columns)
        is_tap, side = index < FORM.taps, index - FORM.taps
        conv, tap = tap_place(index, FORM)
        shift = tap_shift(index, pick(group.dilation_1, member), pick(group.dilation_2, member), batch, FORM)
        shift = tl.where(is_tap, shift, 0)
        grad_ptr = slot(scratch_ptr, grads + tl.where(is_tap, conv % FORM.sides, FORM.sides), batch, PADDED)
        x_ptr = activation_slot(activations_ptr, scratch_ptr, pick(group.source, member), batch, PADDED)
        if not FORM.folded:
            holder_ptr = hidden_ptr if FORM.saves_hidden else scratch_ptr
            hidden = slot(holder_ptr, pick(group.hidden, member) + side, batch, PADDED)
            x_ptr = tl.where(is_tap, x_ptr, hidden)
        total = frame_sums(grad_ptr, outputs, x_ptr, inputs, shift, batch, FORM.replicate, TILES, TILES)

        tap_start, mix_start = conv * FORM.dilated.end + tap * (WIDTH * WIDTH), FORM.mix.offset + side * WIDTH
        start, pitch = tl.where(is_tap, tap_start, mix_start), tl.where(is_tap, WIDTH, FORM.convs * WIDTH)
        pointers = layer_ptr + start + outputs[:, None] * pitch + inputs[None, :]
        inside = (outputs < WIDTH)[:, None] & (inputs < WIDTH)[None, :]
        tl.store(pointers, total, inside)
        if FORM.folded:
            tl.store(pointers + FORM.dilated.end, total, inside & (tap == FORM.anchor))
    else:
        which = job // DOWN - FORM.matrices * ACROSS
        sums = column_sums(slot(scratch_ptr, grads + which, batch, PADDED), batch, outputs, TILES)
        end = tl.where((which == FORM.sides) | FORM.folded, FORM.mix.end, (which + 1) * FORM.dilated.end)
        tl.store(layer_ptr + (end - WIDTH) + outputs, sums, outputs < WIDTH)


@triton.jit
def _outside_tile(
    outside: View, batch: Batch, rows: Rows, channels: tl.tensor, SOFTMAX: tl.constexpr
) -> tl.tensor:
    if SOFTMAX:
        values = load_probabilities(outside, rows, channels, softmax_of(outside, rows))
    else:
        values = load_view(outside, rows, channels)
    return masked(values, batch, rows)


@triton.jit
def projection_weight_grad_kernel(
    outside: View,
    slots_ptr: tl.tensor,
    source: tl.tensor,
    region: Region,
    partials_ptr: tl.tensor,
    batch: Batch,
    INPUT: tl.constexpr,
    SOFTMAX: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """The input projection multiplies x by a slot of gradients. The output projection does the reverse.

    Grid: (pieces of the outside's channels, blocks of the width, splits). The bias takes one more
    program along the axis that it does not have.
    """
    WIDTH: tl.constexpr = TILES.width
    CHANNELS: tl.constexpr = outside.channels
    channels, columns = block_range(tl.program_id(0), PIECE), block_range(tl.program_id(1), WIDTH.block)
    source_ptr = slot(slots_ptr, source, batch, WIDTH.padded)
    weight_ptr = own_copy(partials_ptr, region)
    bias_ptr = weight_ptr + CHANNELS.size * WIDTH.size

    if (tl.program_id(0) * PIECE < CHANNELS.size) & (tl.program_id(1) < WIDTH.blocks):
        total = tl.zeros((PIECE, WIDTH.block), tl.float32)
        work = frames.tiles_with_work(batch, TILES.rows)
        for number in range(tl.program_id(2), work.count, tl.num_programs(2)):
            rows = work_rows(batch, work, number, TILES.rows)
            inner = load_operand(source_ptr, rows, columns, TILES)
            outer = operand(_outside_tile(outside, batch, rows, channels, SOFTMAX), inner.dtype, TILES)
            total = product(tl.trans(outer), inner, total, TILES)
        if INPUT:
            offsets = channels[:, None] + columns[None, :] * CHANNELS.size
        else:
            offsets = channels[:, None] * WIDTH.size + columns[None, :]
        tl.store(
            weight_ptr + offsets, total, (channels < CHANNELS.size)[:, None] & (columns < WIDTH.size)[None, :]
        )
    elif INPUT:
        tl.store(bias_ptr + columns, column_sums(source_ptr, batch, columns, TILES), columns < WIDTH.size)
    else:
        sums = tl.zeros((TILES.rows, PIECE), tl.float32)
        work = frames.tiles_with_work(batch, TILES.rows)
        for number in range(tl.program_id(2), work.count, tl.num_programs(2)):
            sums += _outside_tile(outside, batch, work_rows(batch, work, number, TILES.rows), channels, False)
        tl.store(bias_ptr + channels, tl.sum(sums, 0), channels < CHANNELS.size)


@triton.jit
def add_region(
    flat_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    region: Region,
    block: tl.tensor,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    if (block >= 0) & (block.to(tl.int64) * ADD_BLOCK < region.size):
        index = block_range(block.to(tl.int64), ADD_BLOCK)
        inside, first_ptr = index < region.size, partials_ptr + region.copies + index
        sums = tl.zeros((16, ADD_BLOCK), tl.float32)
        for step in tl.range(tl.cdiv(region.splits, 16), loop_unroll_factor=3):
            splits = block_range(step, 16)[:, None]
            sums += tl.load(
                first_ptr[None, :] + splits * region.size, inside[None, :] & (splits < region.splits), 0.0
            )
        total = tl.sum(sums, 0)
        if FORM is not None:
            if FORM.folded:
                tl.store(first_ptr, total, inside & (region.splits > 0))  # for unfold_kernel
            within_layer = (index % FORM.mix.end).to(tl.int32)
            within = within_layer % FORM.dilated.end
            is_tap = (within_layer < FORM.convs * FORM.dilated.end) & (within < FORM.dilated.bias_offset)
            tap_last = within % (WIDTH * WIDTH) * FORM.size + within // (WIDTH * WIDTH)
            index += tl.where(is_tap, tap_last - within, 0)
        tl.store(flat_ptr + region.start + index, total, inside)


@triton.jit
def add_splits_kernel(
    flat_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    input_region: Region,
    class_region: Region,
    layer_region: Region,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Grid: the blocks of each region in turn. The projections have most splits, so they start first."""
    block = tl.program_id(0)
    add_region(flat_ptr, partials_ptr, class_region, block, None, 0)
    block -= tl.cdiv(class_region.size, ADD_BLOCK).to(tl.int32)
    add_region(flat_ptr, partials_ptr, input_region, block, None, 0)
    block -= tl.cdiv(input_region.size, ADD_BLOCK).to(tl.int32)
    add_region(flat_ptr, partials_ptr, layer_region, block, FORM, WIDTH.size)
