"""The compile-time shape of a stage: tile sizes and buffer layouts. None of it depends on B or T.

Inside a stage, activations are "slots" of shape (B*T, padded width), with channels contiguous.
Plans are cached, so they compare and hash by identity, which is quick.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from fastdil.spec import StageCall


def ceil_div(count: int, block: int) -> int:
    return -(-count // block)


def block_for(channels: int) -> int:
    """A power of two, from the smallest that `tl.dot` takes to the largest that stays in registers."""
    return min(64, max(16, 1 << (channels - 1).bit_length()))


@dataclass(frozen=True, eq=False)
class Axis:
    """The channels of a tensor, covered in blocks."""

    size: int
    block: int
    blocks: int
    padded: int


@cache
def axis(size: int) -> Axis:
    block = block_for(size)
    return Axis(size, block, ceil_div(size, block), ceil_div(size, block) * block)


@dataclass(frozen=True, eq=False)
class Tiles:
    """How the matrix products of a stage are cut up."""

    width: Axis
    precision: str  # of float32 products: "tf32", or "tf32x3", which is as accurate as float32
    rows: int  # frames in a tile; 64 is one wgmma
    columns: int  # output channels in a layer's tile
    step: int  # input channels in each step of a layer's product
    warps: int
    stages: int  # loads in flight


@cache
def tiles(width: int, dtype: torch.dtype, tf32: bool, shared_memory: int) -> Tiles:
    channels = axis(width)
    precision = "tf32" if tf32 or dtype != torch.float32 else "tf32x3"
    columns = 128 if channels.padded % 128 == 0 and precision == "tf32" else channels.block
    # Three products a step triple the registers that operands need.
    step = min(channels.block, 32 if precision == "tf32x3" else 64)
    step_bytes = (64 + columns) * step * dtype.itemsize
    stages = max(2, min(4, shared_memory // step_bytes - 1))
    return Tiles(channels, precision, 64, columns, step, 4, stages)


@dataclass(frozen=True, eq=False)
class Layers:
    """A layer as the kernels see it: square matrices, first one for each tap, then the mixes.

    The official dual layer has no nonlinearity before its mix, so that is folded into the taps,
    and the two taps that read the output's own frame become one.
    """

    size: int  # taps of one convolution
    anchor: int
    replicate: bool
    convs: int
    folded: bool
    chained: bool  # a tile holds all hidden channels, so the mix follows in the same launch
    sides: int  # slots of hidden channels
    grad_slots: int  # gradients that the weight gradients need: of each side, then of the mix's output
    taps: int
    matrices: int
    conv_span: int  # elements in a dilated convolution's weight and bias
    span: int  # elements in a layer's parameters

    @property
    def saves_hidden(self) -> bool:
        """The others save a bit for each ReLU, and recompute the hidden channels if they need them."""
        return not (self.folded or self.chained)


@cache
def layers(form: str, size: int, anchor: int, replicate: bool, width: int) -> Layers:
    convs, folded = 1 if form == "residual" else 2, form == "official"
    sides, taps = 1 if folded else convs, convs * size - folded
    conv_span = width * width * size + width
    return Layers(
        size=size,
        anchor=anchor,
        replicate=replicate,
        convs=convs,
        folded=folded,
        chained=form == "residual" and axis(width).blocks == 1,
        sides=sides,
        grad_slots=sides + (not folded),
        taps=taps,
        matrices=taps + (0 if folded else sides),
        conv_span=conv_span,
        span=convs * (conv_span + width * width) + width,
    )


def layers_of(call: StageCall) -> Layers:
    stage = call.stage
    return layers(stage.form, stage.kernel_size, stage.anchor, stage.replicate, int(call.width))


def projection_axes(call: StageCall) -> tuple[Axis | None, Axis | None]:
    """The input's channels and the classes, each if it is projected."""
    return (
        axis(int(call.parameters[0].shape[1])) if call.stage.project_in else None,
        axis(int(call.parameters[-1].shape[0])) if call.stage.project_out else None,
    )


class Buffers(NamedTuple):
    """What a forward pass writes on its way. Without a backward pass, layers reuse the slots."""

    weights: Tensor  # each matrix as (out,in) and as (in,out): input projection, output projection, layers
    biases: Tensor  # (L,3,padded) float32: of each side, and of the mix
    activations: Tensor  # L+1 slots: each layer's input, then the stack's output
    hidden: Tensor  # L*sides slots, or for each layer (B*T, words) bits of the ReLUs that were on


def allocate(call: StageCall, save: bool) -> Buffers:
    x, depth, dtype, plan = call.x, call.stage.depth, call.dtype, layers_of(call)
    rows, padded = x.shape[0] * x.shape[2], axis(int(call.width)).padded
    projected = sum(channels.padded for channels in projection_axes(call) if channels)
    if plan.saves_hidden:
        hidden = x.new_empty(((depth if save else 1) * plan.sides, rows, padded), dtype=dtype)
    else:
        hidden = x.new_empty((depth if save else 0, rows, ceil_div(padded, 32)), dtype=torch.int32)
    return Buffers(
        weights=x.new_empty(2 * padded * (projected + depth * plan.matrices * padded), dtype=dtype),
        biases=x.new_empty((depth, 3, padded), dtype=torch.float32),
        activations=x.new_empty((depth + 1 if save else 2, rows, padded), dtype=dtype),
        hidden=hidden,
    )
