"""Addressing frames. A tile is a run of rows of the batch laid end to end, so it may span sequences."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Batch(NamedTuple):
    frames: Any  # T
    rows: Any  # B*T
    lengths: Any
    mask: Any


class Rows(NamedTuple):
    """One entry for each row of a tile."""

    index: Any
    sequence: Any
    frame: Any
    length: Any  # of the row's sequence; 0 past the end of the batch
    valid: Any


class View(NamedTuple):
    """A caller's tensor of shape (B,C,T)."""

    ptr: Any  # None for a tensor that is absent
    batch_stride: Any
    pitch: Any  # the stride of the axis that is not contiguous
    channels: Any  # a constant `Axis`
    layout: Any  # a constant `Layout`


@triton.jit
def tile_rows(batch: Batch, tile: tl.tensor, ROWS: tl.constexpr) -> Rows:
    index = tile * ROWS + tl.arange(0, ROWS)
    sequence = index // batch.frames
    frame = index - sequence * batch.frames
    if batch.lengths is None:
        length = tl.where(index < batch.rows, batch.frames, 0)
    else:
        # The bound keeps every access inside the batch even if a length is wrong.
        given = tl.load(batch.lengths + sequence, index < batch.rows, 0)
        length = tl.minimum(tl.maximum(given, 0), batch.frames).to(tl.int32)
    return Rows(index, sequence, frame, length, frame < length)


@triton.jit
def shifted(rows: Rows, shift: tl.tensor, REPLICATE: tl.constexpr) -> Rows:
    frame = rows.frame + shift
    if REPLICATE:
        frame = tl.maximum(tl.minimum(frame, rows.length - 1), 0)
    valid = rows.valid & (frame >= 0) & (frame < rows.length)
    return Rows(rows.index + (frame - rows.frame), rows.sequence, frame, rows.length, valid)


@triton.jit
def assert_lengths(batch: Batch, rows: Rows) -> None:
    if batch.lengths is not None:
        given = tl.load(batch.lengths + rows.sequence, rows.index < batch.rows, 1)
        tl.device_assert((given >= 1) & (given <= batch.frames), "lengths must be between 1 and T")


@triton.jit
def has_work(batch: Batch, rows: Rows) -> tl.tensor:
    return True if batch.lengths is None else tl.max(rows.valid.to(tl.int32)) > 0


@triton.jit
def masked(values: tl.tensor, batch: Batch, rows: Rows) -> tl.tensor:
    if batch.mask is not None:
        values *= tl.load(batch.mask + rows.index, rows.valid, 0.0)[:, None]
    return values


@triton.jit
def _view_pointers(view: View, rows: Rows, columns: tl.tensor) -> tl.tensor:
    start = rows.sequence.to(tl.int64) * view.batch_stride
    if view.layout.frames_contiguous:
        # The hint is false where a tile spans two sequences. That is harmless: Triton uses it to order
        # the threads, and never merges the loads of a pointer that it does not know to be aligned.
        along = tl.max_contiguous(start + rows.frame, rows.frame.shape[0])
        pointers = (view.ptr + along)[:, None] + (columns.to(tl.int64) * view.pitch)[None, :]
    else:
        pointers = (view.ptr + start + rows.frame.to(tl.int64) * view.pitch)[:, None] + columns[None, :]
    return pointers


@triton.jit
def load_view(view: View, rows: Rows, columns: tl.tensor) -> tl.tensor:
    """(rows, columns) in float32, zero at padded frames and past the last channel."""
    inside = rows.valid[:, None]
    if view.channels.size % 64 != 0:  # no tile is wider
        inside &= (columns < view.channels.size)[None, :]
    return tl.load(_view_pointers(view, rows, columns), inside, 0.0).to(tl.float32)


@triton.jit
def store_view(view: View, batch: Batch, rows: Rows, columns: tl.tensor, values: tl.tensor) -> None:
    """Padded frames get zero."""
    inside = (rows.index < batch.rows)[:, None] & (columns < view.channels.size)[None, :]
    tl.store(_view_pointers(view, rows, columns), tl.where(rows.valid[:, None], values, 0.0), inside)


class Work(NamedTuple):
    """The tiles that hold a valid frame, numbered without the gaps of padding between them."""

    count: Any
    ends: Any  # for each sequence, the number of the first tile after its gap
    gaps: Any  # the tiles in that gap


_GAPS = tl.constexpr(32)  # a warp sums this many at once. Later gaps are masked, not skipped


@triton.jit
def tiles_with_work(batch: Batch, ROWS: tl.constexpr) -> Work:
    """Lets a loop skip padding without a test of each tile, which would stop Triton's prefetching."""
    count = tl.cdiv(batch.rows, ROWS)
    ends, gaps = count, count  # unused without lengths
    if batch.lengths is not None:
        last = batch.rows // batch.frames - 1
        sequence = tl.minimum(tl.arange(0, _GAPS), last)
        length = tl.minimum(tl.maximum(tl.load(batch.lengths + sequence), 0), batch.frames).to(tl.int32)
        ends = tl.cdiv(sequence * batch.frames + length, ROWS)
        following = tl.where(sequence == last, count, (sequence + 1) * batch.frames // ROWS)
        gaps = tl.where(tl.arange(0, _GAPS) <= last, tl.maximum(following - ends, 0), 0)
        ends -= tl.cumsum(gaps, 0) - gaps
        count -= tl.sum(gaps)
    return Work(count, ends, gaps)


@triton.jit
def work_rows(batch: Batch, work: Work, number: tl.tensor, ROWS: tl.constexpr) -> Rows:
    if batch.lengths is not None:
        number += tl.sum(tl.where(work.ends <= number, work.gaps, 0))
    return tile_rows(batch, number, ROWS)
