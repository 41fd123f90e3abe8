"""Element-wise steps and products that the kernels share."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastdil.kernels.device.frames import Rows, View, load_view


@triton.jit
def block_range(block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return block * SIZE + tl.arange(0, SIZE)


@triton.jit
def pick(values: tl.tuple, index: tl.tensor) -> tl.tensor:
    """`values[index]`, for an index known only at run time."""
    chosen = values[0]
    for candidate in tl.static_range(1, len(values)):
        chosen = tl.where(index == candidate, values[candidate], chosen)
    return chosen


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """`total + left @ right`, for operands that `slots.operand` or `slots.load_operand` has prepared."""
    return tl.dot(left, right, total, input_precision=TILES.precision)


@triton.jit
def load_weights(ptr: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, PITCH: tl.constexpr) -> tl.tensor:
    """(inputs, outputs) of a packed matrix. Tensor cores want the summed axis contiguous."""
    return tl.load(ptr + outputs[None, :] * PITCH + inputs[:, None])


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x <= 0, 0.0, x)  # keeps a NaN, unlike tl.maximum


@triton.jit
def dropout(
    x: tl.tensor, seed: tl.tuple, layer: tl.tensor, rate: tl.tensor, rows: Rows, columns: tl.tensor
) -> tl.tensor:
    """A function of seed, layer and position alone, so backward draws the same mask again.

    The position does not count padding, so a sequence gets the same mask at any T.
    Philox gives each row a random start and stride, and a cheap hash scrambles the values along the row.
    """
    if seed[0] is not None:
        counter, sequence = rows.frame.to(tl.uint32), rows.sequence.to(tl.uint32)
        zero = counter * 0
        start, stride, _, _ = tl.philox(tl.load(seed[0]), counter, zero + layer.to(tl.uint32), sequence, zero)
        bits = start[:, None] + (stride | 1)[:, None] * columns.to(tl.uint32)[None, :]
        bits = (bits ^ (bits >> 16)) * 0x7FEB352D
        bits = (bits ^ (bits >> 15)) * 0x846CA68B
        kept = (bits >> 8).to(tl.int32) >= tl.cast(rate * 16777216.0, tl.int32)  # 24 bits
        x *= tl.where(kept, 1.0 / tl.maximum(1.0 - rate, 1e-30), 0.0)
    return x


class Softmax(NamedTuple):
    """Each row's largest logit, and its sum of exp(logit - largest). One log-sum-exp would lose digits."""

    peak: Any
    total: Any


@triton.jit
def _load_logits(view: View, rows: Rows, columns: tl.tensor) -> tl.tensor:
    return tl.where((columns < view.channels.size)[None, :], load_view(view, rows, columns), float("-inf"))


@triton.jit
def softmax_of(view: View, rows: Rows) -> Softmax:
    peak = tl.full(rows.index.shape, -3.4e38, tl.float32)  # finite, since a whole block may be -inf
    total = tl.zeros(rows.index.shape, tl.float32)
    for block in range(view.channels.blocks):
        logits = _load_logits(view, rows, block_range(block, view.channels.block))
        higher = tl.maximum(peak, tl.max(logits, 1))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(logits - higher[:, None]), 1)
        peak = higher
    return Softmax(peak, total)


@triton.jit
def load_probabilities(view: View, rows: Rows, columns: tl.tensor, softmax: Softmax) -> tl.tensor:
    """Zero at padded frames and past the last class."""
    scale = tl.where(rows.valid, 1.0 / softmax.total, 0.0)
    return tl.exp(_load_logits(view, rows, columns) - softmax.peak[:, None]) * scale[:, None]
