"""Windowed attention on slots, forward and backward. HEAD is an `attention_shapes.Head`.

A program owns a tile of frames and walks over the frames that they meet, so a score exists only in
registers. Short windows put many blocks in one tile, and a test on each pair of frames keeps them
apart. ALIGNED says that every tile of queries lies in one block: that test then needs only the key.
Scores are in base 2.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastdil.kernels.device.arithmetic import block_range, product
from fastdil.kernels.device.frames import Batch, Rows, tile_rows
from fastdil.kernels.device.slots import load_operand, operand

_LOG2_E = tl.constexpr(1.4426950408889634)


class WindowArgs(NamedTuple):
    """Every form of `spec.Window` as numbers, so that one compiled kernel serves them all."""

    block: Any  # queries that share a window
    before: Any  # places of the window before its block
    places: Any
    included: Any  # the places from this one on are excluded
    counted: Any  # `places` if those outside the sequence count in the denominator, or else 0
    weight: Any  # of an excluded place
    log_weight: Any


class Tile(NamedTuple):
    """A run of frames that, unlike those of frames.py, lies in one sequence. Its fields are scalars."""

    sequence: Any
    start: Any
    length: Any  # of the sequence


class Heads(NamedTuple):
    """The slots that attention reads."""

    query: Any
    key: Any
    value: Any


class Incoming(NamedTuple):
    """What its gradients read besides."""

    grad: Any  # the slot of the result's gradient
    normalisers: Any
    deltas: Any  # for each frame, the result times its gradient


@triton.jit
def sequence_length(batch: Batch, sequence: tl.tensor) -> tl.tensor:
    return tl.max(tile_rows(batch, sequence * batch.frames, 1).length)


@triton.jit
def own_tile(batch: Batch, ROWS: tl.constexpr) -> Tile:
    """For a grid whose first axis is the tiles of each sequence in turn."""
    tiles = tl.cdiv(batch.frames, ROWS)
    sequence = tl.program_id(0) // tiles
    return Tile(sequence, (tl.program_id(0) - sequence * tiles) * ROWS, sequence_length(batch, sequence))


@triton.jit
def rows_from(batch: Batch, tile: Tile, start: tl.tensor, ROWS: tl.constexpr) -> Rows:
    frame = start + tl.arange(0, ROWS)
    each = tl.zeros_like(frame)
    index = tile.sequence * batch.frames + frame
    return Rows(index, each + tile.sequence, frame, each + tile.length, frame < tile.length)


@triton.jit
def _window_start(window: WindowArgs, frame: tl.tensor) -> tl.tensor:
    return frame // window.block * window.block - window.before


@triton.jit
def _window_starts(
    window: WindowArgs, start: tl.tensor, ROWS: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    return _window_start(window, start + tl.arange(0, 1 if ALIGNED else ROWS))


@triton.jit
def _keys_seen_by(window: WindowArgs, tile: Tile, ROWS: tl.constexpr) -> tl.tuple:
    last = tl.minimum(tile.start + ROWS, tile.length) - 1
    end = _window_start(window, last) + window.places
    return tl.maximum(_window_start(window, tile.start), 0), tl.minimum(end, tile.length)


@triton.jit
def _queries_that_see(window: WindowArgs, tile: Tile, ROWS: tl.constexpr) -> tl.tuple:
    last = tl.minimum(tile.start + ROWS, tile.length) - 1
    first_block = tl.maximum(tile.start + window.before - window.places + window.block, 0) // window.block
    end_block = (last + window.before) // window.block + 1
    return first_block * window.block, tl.minimum(end_block * window.block, tile.length)


@triton.jit
def _dots(own_ptr: tl.tensor, own: Rows, other_ptr: tl.tensor, other: Rows, TILES: tl.constexpr) -> tl.tensor:
    """(own, other): each frame of one slot times each frame of another."""
    total = tl.zeros((own.frame.shape[0], other.frame.shape[0]), tl.float32)
    for block in range(TILES.width.blocks):
        channels = block_range(block, TILES.width.block)
        left = load_operand(own_ptr, own, channels, TILES)
        total = product(left, tl.trans(load_operand(other_ptr, other, channels, TILES)), total, TILES)
    return total


@triton.jit
def _weighed(
    dots: tl.tensor,
    window: WindowArgs,
    batch: Batch,
    starts: tl.tensor,
    keys: Rows,
    KEY_AXIS: tl.constexpr,
    HEAD: tl.constexpr,
) -> tl.tuple:
    """The scores, the factor on exp2(score), and the factor on the value.

    An excluded key's tiny weight goes into its score, lest it set a peak that the others underflow below.
    """
    place = tl.expand_dims(keys.frame, 1 - KEY_AXIS) - tl.expand_dims(starts, KEY_AXIS)
    is_included = place < window.included
    if batch.mask is None:
        share = tl.where(is_included, 1.0, 0.0)
    else:
        mask = tl.expand_dims(tl.load(batch.mask + keys.index, keys.valid, 0.0), 1 - KEY_AXIS)
        share = tl.where(is_included, mask, 0.0)
        is_included &= mask != 0
    is_seen = (place >= 0) & (place < window.places) & tl.expand_dims(keys.valid, 1 - KEY_AXIS)
    bias = tl.where(is_seen, tl.where(is_included, 0.0, window.log_weight), float("-inf"))
    return dots * (HEAD.scale * _LOG2_E) + bias, tl.where(is_included, share + window.weight, 1.0), share


@triton.jit
def attend(
    heads: Heads,
    window: WindowArgs,
    batch: Batch,
    tile: Tile,
    columns: tl.tensor,
    ALIGNED: tl.constexpr,
    HEAD: tl.constexpr,
) -> tl.tuple:
    """These columns of the tile's result, and each row's normaliser."""
    queries = rows_from(batch, tile, tile.start, HEAD.rows)
    starts = _window_starts(window, tile.start, HEAD.rows, ALIGNED)
    # The places outside the sequence all have one score, so the running softmax starts with them.
    inside = tl.minimum(starts + window.places, tile.length) - tl.maximum(starts, 0)
    total = tl.zeros((HEAD.rows,), tl.float32) + tl.maximum(window.counted - inside, 0.0)
    peak = tl.where(total > 0, window.log_weight, -3.4e38)  # finite, since a whole step may be -inf
    result = tl.zeros((HEAD.rows, columns.shape[0]), tl.float32)
    first, end = _keys_seen_by(window, tile, HEAD.rows)
    for start in range(first, end, HEAD.step):
        keys = rows_from(batch, tile, start, HEAD.step)
        dots = _dots(heads.query, queries, heads.key, keys, HEAD.keys)
        scores, weight, share = _weighed(dots, window, batch, starts, keys, 1, HEAD)
        higher = tl.maximum(peak, tl.max(scores, 1))
        terms, shrink = tl.exp2(scores - higher[:, None]) * weight, tl.exp2(peak - higher)
        total, peak = total * shrink + tl.sum(terms, 1), higher
        values = load_operand(heads.value, keys, columns, HEAD.values)
        terms = operand(terms * share, values.dtype, HEAD.values)
        result = product(terms, values, result * shrink[:, None], HEAD.values)
    is_blind = total == 0
    result *= tl.where(is_blind, 0.0, 1.0 / total)[:, None]
    return result, tl.where(is_blind, float("inf"), peak + tl.log2(total))


@triton.jit
def deltas_of(result: tl.tensor, grad: tl.tensor, DTYPE: tl.constexpr, TILES: tl.constexpr) -> tl.tensor:
    """A delta is subtracted from products of `grad`, so it must see `grad` rounded as they do."""
    grad = operand(grad, DTYPE, TILES).to(tl.float32)
    if TILES.precision == "tf32":
        grad = (grad.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    return tl.sum(grad * result, 1)


@triton.jit
def attention_grad(
    heads: Heads,
    incoming: Incoming,
    window: WindowArgs,
    batch: Batch,
    tile: Tile,
    columns: tl.tensor,
    OF: tl.constexpr,
    ALIGNED: tl.constexpr,
    HEAD: tl.constexpr,
) -> tl.tensor:
    """These columns of the tile's gradient OF "query", "key" or "value".

    Each has programs of its own, which work out the scores again. So no sum is shared between programs.
    """
    KEY_AXIS: tl.constexpr = 1 if OF == "query" else 0
    STEP: tl.constexpr = HEAD.step if ALIGNED else min(HEAD.step, 32)  # a test on each pair takes registers
    own = rows_from(batch, tile, tile.start, HEAD.rows)
    if OF == "query":
        first, end = _keys_seen_by(window, tile, HEAD.rows)
    else:
        first, end = _queries_that_see(window, tile, HEAD.rows)
    if OF != "value":
        # A softmax over one place is constant. Rounding would leave noise, which Adam scales up.
        is_constant = (tl.minimum(window.places, tile.length) == 1) & (window.counted <= 1)
        end = tl.where(is_constant, first, end)
    total = tl.zeros((HEAD.rows, columns.shape[0]), tl.float32)
    for start in range(first, end, STEP):
        other = rows_from(batch, tile, start, STEP)
        if OF == "query":
            queries, keys, starts = own, other, _window_starts(window, tile.start, HEAD.rows, ALIGNED)
            dots = _dots(heads.query, own, heads.key, other, HEAD.keys)
        else:
            queries, keys, starts = other, own, _window_starts(window, start, STEP, ALIGNED)
            dots = _dots(heads.key, own, heads.query, other, HEAD.keys)
        scores, weight, share = _weighed(dots, window, batch, starts, keys, KEY_AXIS, HEAD)
        normalisers = tl.load(incoming.normalisers + queries.index, queries.valid, float("inf"))
        terms = tl.exp2(scores - tl.expand_dims(normalisers, KEY_AXIS)) * weight
        if OF == "value":
            terms *= share
            right = load_operand(incoming.grad, other, columns, HEAD.values)
        else:
            if OF == "query":
                pulls = _dots(incoming.grad, own, heads.value, other, HEAD.values)
            else:
                pulls = _dots(heads.value, own, incoming.grad, other, HEAD.values)
            deltas = tl.load(incoming.deltas + queries.index, queries.valid, 0.0)
            terms *= pulls * share - tl.expand_dims(deltas, KEY_AXIS)
            if HEAD.keys.precision != "ieee":
                # Tensor cores cannot transpose float32, so this needs a copy of its own. Another mask
                # keeps the compiler from merging the load with the first, and then prefetching neither.
                other = Rows(other.index, other.sequence, other.frame, other.length, other.frame < end)
            right = load_operand(heads.key if OF == "query" else heads.query, other, columns, HEAD.keys)
        total = product(operand(terms, right.dtype, HEAD.keys), right, total, HEAD.keys)
    return total if OF == "value" else total * HEAD.scale
