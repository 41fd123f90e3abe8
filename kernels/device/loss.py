"""Cross-entropy and the smoothing term of all stages: two launches forward, one backward."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastdil.kernels.device import frames
from fastdil.kernels.device.arithmetic import block_range, load_probabilities, softmax_of
from fastdil.kernels.device.frames import Batch, Rows, View, load_view, masked, shifted, store_view, tile_rows


class LossArgs(NamedTuple):
    target: Any
    weight: Any
    ignore_index: Any
    limit: Any  # tau squared


class Frames(NamedTuple):
    """A tile of frames, with the normalisers of their logits."""

    rows: Any
    softmax: Any


@triton.jit
def _stage_rows(batch: Batch, ROWS: tl.constexpr) -> Rows:
    """This program's tile. Sequences are numbered across all stages, as in the logits."""
    rows = tile_rows(batch, tl.program_id(0), ROWS)
    frames.assert_lengths(batch, rows)
    sequence = rows.sequence + tl.program_id(1).to(tl.int64) * (batch.rows // batch.frames)
    return Rows(rows.index, sequence, rows.frame, rows.length, rows.valid)


@triton.jit
def _frames(logits: View, rows: Rows, SHIFT: tl.constexpr) -> Frames:
    moved = shifted(rows, SHIFT, False)
    return Frames(moved, softmax_of(logits, moved))


@triton.jit
def _log_p(logits: View, tile: Frames, classes: tl.tensor) -> tl.tensor:
    softmax = tile.softmax
    return (load_view(logits, tile.rows, classes) - softmax.peak[:, None]) - tl.log(softmax.total)[:, None]


@triton.jit
def _labels(args: LossArgs, rows: Rows, CLASSES: tl.constexpr) -> tl.tuple:
    """Each frame's label, or -1 if it has none, and its weight."""
    label = tl.load(args.target + rows.index, rows.valid, 0)
    labelled, known = rows.valid & (label != args.ignore_index), (label >= 0) & (label < CLASSES)
    tl.device_assert(known | ~labelled, "target must hold classes from 0 to K-1 or ignore_index")
    labelled &= known
    weight = labelled.to(tl.float32)
    if args.weight is not None:
        weight = tl.load(args.weight + label, labelled, 0.0)
    return tl.where(labelled, label, -1).to(tl.int32), weight


@triton.jit
def _pair(
    logits: View,
    earlier: Frames,
    later: Frames,
    classes: tl.tensor,
    limit: tl.tensor,
    batch: Batch,
    KL: tl.constexpr,
) -> tl.tuple:
    """The smoothing term of each pair and class, and its derivative by the later log-probability."""
    step = _log_p(logits, later, classes) - _log_p(logits, earlier, classes)
    if KL:
        slope = -load_probabilities(logits, earlier.rows, classes, earlier.softmax)
        term = slope * step
    else:
        clamped = step * step > limit  # False for a NaN, which must come through
        term, slope = tl.where(clamped, limit, step * step), tl.where(clamped, 0.0, 2 * step)
    paired = (earlier.rows.valid & later.rows.valid)[:, None] & (classes < logits.channels.size)[None, :]
    term, slope = masked(term, batch, later.rows), masked(slope, batch, later.rows)
    return tl.where(paired, term, 0.0), tl.where(paired, slope, 0.0)


@triton.jit
def loss_fwd_kernel(
    sums_ptr: tl.tensor, logits: View, args: LossArgs, batch: Batch, TERMS: tl.constexpr
) -> None:
    """Writes each tile's cross-entropy, label weight, smoothing term and pairs. Grid: (tiles, stages)."""
    CLASSES: tl.constexpr = logits.channels
    rows = _stage_rows(batch, TERMS.rows)
    here = _frames(logits, rows, 0)
    entropy = tl.zeros((TERMS.rows, CLASSES.block), tl.float32)
    smoothing = tl.zeros((TERMS.rows, CLASSES.block), tl.float32)
    weight = tl.zeros((TERMS.rows,), tl.float32)
    if args.target is not None:
        label, weight = _labels(args, rows, CLASSES.size)
    if TERMS.smooths:
        before = _frames(logits, rows, -1)
    for block in range(CLASSES.blocks):
        classes = block_range(block, CLASSES.block)
        if args.target is not None:
            entropy -= tl.where(label[:, None] == classes[None, :], _log_p(logits, here, classes), 0.0)
        if TERMS.smooths:
            term, _ = _pair(logits, before, here, classes, args.limit, batch, TERMS.kl)
            smoothing += term
    sums_ptr += (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * 4
    tl.store(sums_ptr, tl.sum(entropy * weight[:, None]))
    tl.store(sums_ptr + 1, tl.sum(weight))
    tl.store(sums_ptr + 2, tl.sum(smoothing))
    tl.store(sums_ptr + 3, tl.sum((rows.valid & (rows.frame > 0)).to(tl.float32)))


@triton.jit
def loss_total_kernel(
    loss_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    tiles: tl.tensor,
    stages: tl.tensor,
    smoothing: tl.tensor,
) -> None:
    """One program adds the tiles' sums in a fixed order. `smoothing` multiplies the mean over pairs."""
    tiles *= stages
    totals = tl.zeros((512, 2, 2), tl.float64)
    for block in range(tl.cdiv(tiles, 512)):
        index = block_range(block, 512).to(tl.int64)[:, None, None]
        offsets = index * 4 + 2 * tl.arange(0, 2)[None, :, None] + tl.arange(0, 2)[None, None, :]
        totals += tl.load(sums_ptr + offsets, index < tiles, 0.0).to(tl.float64)
    terms, counts = tl.split(tl.sum(totals, 0))  # every stage counted the same frames
    scales = tl.where(tl.arange(0, 2) == 0, 1.0, smoothing) * (stages / tl.where(counts == 0, 1.0, counts))
    tl.store(scales_ptr + tl.arange(0, 2), scales)
    tl.store(loss_ptr, tl.sum(terms * scales))


@triton.jit
def loss_bwd_kernel(
    grad: View, factors: tl.tuple, logits: View, args: LossArgs, batch: Batch, TERMS: tl.constexpr
) -> None:
    """`factors` is the two scales and the incoming gradient. Grid: (tiles, stages)."""
    CLASSES: tl.constexpr = logits.channels
    rows = _stage_rows(batch, TERMS.rows)
    incoming = tl.load(factors[1]).to(tl.float32)
    entropy_scale, smoothing_scale = tl.load(factors[0]) * incoming, tl.load(factors[0] + 1) * incoming
    here = _frames(logits, rows, 0)
    if args.target is not None:
        label, weight = _labels(args, rows, CLASSES.size)
    if TERMS.smooths:
        before = _frames(logits, rows, -1)
    if TERMS.both_frames:
        after = _frames(logits, rows, 1)

    # The first sweep sums the gradient by the log-probabilities, which the second needs.
    total = tl.zeros((TERMS.rows,), tl.float32)
    for sweep in tl.static_range(2):
        for block in range(CLASSES.blocks):
            classes = block_range(block, CLASSES.block)
            slope = tl.zeros((TERMS.rows, CLASSES.block), tl.float32)
            if args.target is not None:
                slope -= tl.where(label[:, None] == classes[None, :], (weight * entropy_scale)[:, None], 0.0)
            if TERMS.smooths:
                slope += (
                    smoothing_scale * _pair(logits, before, here, classes, args.limit, batch, TERMS.kl)[1]
                )
            if TERMS.both_frames:
                slope -= smoothing_scale * _pair(logits, here, after, classes, args.limit, batch, False)[1]
            if sweep == 0:
                total += tl.sum(slope, 1)
            else:
                slope -= load_probabilities(logits, rows, classes, here.softmax) * total[:, None]
                store_view(grad, batch, rows, classes, slope)
