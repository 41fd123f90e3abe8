"""`functional.window_attention` alone. A key is read many times, so the inputs are first copied to slots."""

import triton
import triton.language as tl

from fastdil.kernels.device.arithmetic import block_range
from fastdil.kernels.device.frames import Batch, Rows, View, assert_lengths, load_view, store_view
from fastdil.kernels.device.slots import store_slot
from fastdil.kernels.device.windows import (
    Heads,
    Incoming,
    Tile,
    WindowArgs,
    attend,
    attention_grad,
    deltas_of,
    own_tile,
    rows_from,
)


@triton.jit
def _copy(view: View, slot_ptr: tl.tensor, rows: Rows, TILES: tl.constexpr) -> None:
    for block in range(TILES.width.blocks):
        columns = block_range(block, TILES.columns)
        store_slot(slot_ptr, rows, columns, load_view(view, rows, columns), TILES)


@triton.jit
def _store(view: View, batch: Batch, rows: Rows, columns: tl.tensor, values: tl.tensor) -> None:
    """The rows that overhang the sequence belong to another program."""
    index = tl.where(rows.frame < batch.frames, rows.index, batch.rows)
    store_view(view, batch, Rows(index, rows.sequence, rows.frame, rows.length, rows.valid), columns, values)


@triton.jit
def window_enter_kernel(
    query: View,
    key: View,
    value: View,
    result: View,
    incoming: View,
    query_slot_ptr: tl.tensor,
    key_slot_ptr: tl.tensor,
    value_slot_ptr: tl.tensor,
    incoming_slot_ptr: tl.tensor,
    deltas_ptr: tl.tensor,
    batch: Batch,
    HEAD: tl.constexpr,
) -> None:
    """Grid: (tiles, the three inputs and in a backward pass the incoming gradient)."""
    tile, role = own_tile(batch, HEAD.rows), tl.program_id(1)
    rows = rows_from(batch, tile, tile.start, HEAD.rows)
    assert_lengths(batch, rows_from(batch, tile, 0, 1))
    if tile.start < tile.length:
        if role == 0:
            _copy(query, query_slot_ptr, rows, HEAD.keys)
        elif role == 1:
            _copy(key, key_slot_ptr, rows, HEAD.keys)
        elif role == 2:
            _copy(value, value_slot_ptr, rows, HEAD.values)
        elif incoming.ptr is not None:
            deltas = tl.zeros((HEAD.rows,), tl.float32)
            for block in range(HEAD.values.width.blocks):
                columns = block_range(block, HEAD.values.columns)
                grad = load_view(incoming, rows, columns)
                store_slot(incoming_slot_ptr, rows, columns, grad, HEAD.values)
                attended = load_view(result, rows, columns)
                deltas += deltas_of(attended, grad, incoming_slot_ptr.dtype.element_ty, HEAD.values)
            tl.store(deltas_ptr + rows.index, deltas, rows.valid)


@triton.jit
def window_fwd_kernel(
    result: View,
    query_slot_ptr: tl.tensor,
    key_slot_ptr: tl.tensor,
    value_slot_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    window: WindowArgs,
    batch: Batch,
    ALIGNED: tl.constexpr,
    HEAD: tl.constexpr,
) -> None:
    """Grid: (tiles, blocks of the values)."""
    tile, columns = own_tile(batch, HEAD.rows), block_range(tl.program_id(1), HEAD.values.columns)
    rows = rows_from(batch, tile, tile.start, HEAD.rows)
    attended = tl.zeros((HEAD.rows, HEAD.values.columns), tl.float32)
    if tile.start < tile.length:
        heads = Heads(query_slot_ptr, key_slot_ptr, value_slot_ptr)
        attended, normalisers = attend(heads, window, batch, tile, columns, ALIGNED, HEAD)
        tl.store(normalisers_ptr + rows.index, normalisers, rows.valid & (tl.program_id(1) == 0))
    _store(result, batch, rows, columns, attended)


@triton.jit
def _store_grad(
    view: View,
    heads: Heads,
    incoming: Incoming,
    window: WindowArgs,
    batch: Batch,
    tile: Tile,
    OF: tl.constexpr,
    ALIGNED: tl.constexpr,
    HEAD: tl.constexpr,
) -> None:
    if tl.program_id(1) < view.channels.blocks:
        columns = block_range(tl.program_id(1), view.channels.block)
        grad = tl.zeros((HEAD.rows, view.channels.block), tl.float32)
        if tile.start < tile.length:
            grad = attention_grad(heads, incoming, window, batch, tile, columns, OF, ALIGNED, HEAD)
        _store(view, batch, rows_from(batch, tile, tile.start, HEAD.rows), columns, grad)


@triton.jit
def window_bwd_kernel(
    query_grad: View,
    key_grad: View,
    value_grad: View,
    query_slot_ptr: tl.tensor,
    key_slot_ptr: tl.tensor,
    value_slot_ptr: tl.tensor,
    incoming_slot_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    deltas_ptr: tl.tensor,
    window: WindowArgs,
    batch: Batch,
    ALIGNED: tl.constexpr,
    HEAD: tl.constexpr,
) -> None:
    """Grid: (tiles, blocks of the keys or the values, whichever are more, the three gradients)."""
    tile, heads = own_tile(batch, HEAD.rows), Heads(query_slot_ptr, key_slot_ptr, value_slot_ptr)
    incoming = Incoming(incoming_slot_ptr, normalisers_ptr, deltas_ptr)
    if tl.program_id(2) == 0:
        _store_grad(query_grad, heads, incoming, window, batch, tile, "query", ALIGNED, HEAD)
    elif tl.program_id(2) == 1:
        _store_grad(key_grad, heads, incoming, window, batch, tile, "key", ALIGNED, HEAD)
    else:
        _store_grad(value_grad, heads, incoming, window, batch, tile, "value", ALIGNED, HEAD)
