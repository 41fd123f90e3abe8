"""The shape of a stage as its kernels see it. None of it depends on B or T.

Plans are cached, so they compare and hash by identity, which is quick.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from fastdil.spec import Stage, StageCall, convs_per_layer


def ceil_div(count: int, block: int) -> int:
    return -(-count // block)


@dataclass(frozen=True, eq=False)
class Axis:
    """The channels of a tensor, covered in blocks."""

    size: int
    block: int  # from the smallest that `tl.dot` takes to the largest that stays in registers
    blocks: int
    padded: int


@cache
def axis(size: int) -> Axis:
    block = min(64, max(16, 1 << (size - 1).bit_length()))
    return Axis(size, block, ceil_div(size, block), ceil_div(size, block) * block)


@dataclass(frozen=True, eq=False)
class Tiles:
    """How the matrix products of a kernel are cut up."""

    width: Axis
    precision: str  # "tf32"; "tf32x3", which is as accurate as float32; or "ieee" for 16-bit operands
    offset_slots: bool  # see slots.py
    rows: int  # frames in a tile
    columns: int  # output channels in a tile
    step: int  # of the summed axis


def _widest_columns(width: Axis, precision: str) -> int:
    return 128 if width.padded % 128 == 0 and precision != "tf32x3" else width.block


@cache
def tiles(width: int, dtype: torch.dtype, tf32: bool, hopper: bool) -> Tiles:
    channels = axis(width)
    precision = "ieee" if dtype != torch.float32 else "tf32" if tf32 else "tf32x3"
    # Below a width of 512, wider tiles are too few to fill the chip at the length of a video.
    columns = _widest_columns(channels, precision) if channels.padded >= 512 else channels.block
    # Three products a step triple the registers that operands need, and wide tiles fill shared memory.
    step = min(channels.block, 32 if precision == "tf32x3" or columns * dtype.itemsize > 256 else 64)
    # 64 rows are one wgmma. Other chips hold operands in registers too, and would spill at that height.
    rows = 32 if not hopper and columns == 64 else 64
    return Tiles(channels, precision, precision == "tf32", rows, columns, step)


@cache
def projection_tiles(layer_tiles: Tiles, outside: Axis | None) -> Tiles:
    """cuDNN computes a narrow projection in float32 even where it may use TF32, so we do too."""
    narrow = outside is not None and outside.size < 64 and layer_tiles.precision == "tf32"
    precision = "tf32x3" if narrow else layer_tiles.precision
    width = layer_tiles.width
    return replace(layer_tiles, precision=precision, columns=width.block, step=min(width.block, 32))


@cache
def projection_grad_tiles(layer_tiles: Tiles, outside: Axis) -> Tiles:
    """A caller's tensor takes an address for each element, so these tiles are short."""
    return replace(projection_tiles(layer_tiles, outside), rows=32)


@cache
def weight_grad_tiles(layer_tiles: Tiles) -> Tiles:
    """Here the frames are summed, and `step` is the height of a tile of weights.

    Hopper's wgmma cannot transpose float32 operands, and copying them transposed is slower than
    the older instruction that Triton uses for tiles under 64 high.
    """
    width, precision = layer_tiles.width, layer_tiles.precision
    columns, step = _widest_columns(width, precision), min(width.block, 64 if precision == "ieee" else 32)
    return replace(layer_tiles, rows=32 if columns == 128 else layer_tiles.rows, columns=columns, step=step)


@dataclass(frozen=True, eq=False)
class Layers:
    """A layer as square matrices: first one for each tap, then the mixes.

    The official dual layer has no nonlinearity before its mix, so that is folded into the taps,
    and the two taps that read the output's own frame become one.
    """

    size: int  # taps of one convolution
    anchor: int
    replicate: bool
    convs: int
    folded: bool
    chained: bool  # a tile holds all hidden channels, so the mix follows in the same launch
    saves_hidden: bool  # the other two kinds save one bit for each ReLU
    sides: int  # slots of hidden channels
    taps: int
    matrices: int
    conv_span: int  # elements in a dilated convolution's weight and bias
    span: int  # elements in a layer's parameters


@cache
def layers(form: str, size: int, anchor: int, replicate: bool, width: int) -> Layers:
    convs, folded = convs_per_layer(form), form == "official"
    chained = form == "residual" and axis(width).blocks == 1
    sides, taps = 1 if folded else convs, convs * size - folded
    conv_span = width * width * size + width
    return Layers(
        size=size,
        anchor=anchor,
        replicate=replicate,
        convs=convs,
        folded=folded,
        chained=chained,
        saves_hidden=not (folded or chained),
        sides=sides,
        taps=taps,
        matrices=taps + (0 if folded else sides),
        conv_span=conv_span,
        span=convs * (conv_span + width * width) + width,
    )


@dataclass(frozen=True, eq=False)
class Plan:
    stage: Stage
    dtype: torch.dtype
    width: Axis
    inputs: Axis | None  # if they are projected
    classes: Axis | None
    layers: Layers

    # The packed weights hold the matrices of the input projection, the output projection and the
    # layers as (out,in), then for a backward pass all of them again as (in,out). Places in them
    # count rows of the padded width.

    @property
    def classes_start(self) -> int:
        return self.inputs.padded if self.inputs else 0

    def layer_start(self, index: int) -> int:
        projections = self.classes_start + (self.classes.padded if self.classes else 0)
        return projections + index * self.layers.matrices * self.width.padded

    @cached_property
    def transposes_start(self) -> int:
        return self.layer_start(len(self.stage.dropout))

    @cached_property
    def saved_slots(self) -> int:
        """Every second layer's input, and the output projection's. Backward recomputes the rest."""
        return ceil_div(self.stage.depth, 2) + self.stage.project_out


@lru_cache(maxsize=256)
def _plan(stage: Stage, dtype: torch.dtype, inputs: int, width: int, classes: int) -> Plan:
    return Plan(
        stage,
        dtype,
        axis(width),
        axis(inputs) if stage.project_in else None,
        axis(classes) if stage.project_out else None,
        layers(stage.form, stage.kernel_size, stage.anchor, stage.replicate, width),
    )


def plan_of(call: StageCall) -> Plan:
    form, dilations, dropout, size, *flags = call.stage  # NumPy's scalars would not compile
    stage = Stage._make((form, tuple(map(int, dilations)), tuple(dropout), int(size), *map(bool, flags)))
    width, inputs, _ = call.parameters[0].shape
    return _plan(stage, call.dtype, int(inputs), int(width), int(call.parameters[-1].shape[0]))


class Buffers(NamedTuple):
    """What a forward pass writes on its way, and a backward pass reads."""

    weights: Tensor
    biases: Tensor  # (L,3,padded) float32: of each side, and of the mix
    activations: Tensor  # slots
    hidden: Tensor  # L*sides slots, or for each layer (B*T, words) bits of the ReLUs that were on


def allocate(plan: Plan, x: Tensor, save: bool) -> Buffers:
    """Without a backward pass, all layers share two slots of activations and one set of hidden ones."""
    depth, dtype, padded, rows = plan.stage.depth, plan.dtype, plan.width.padded, x.shape[0] * x.shape[2]
    if plan.layers.saves_hidden:
        hidden = x.new_empty(((depth if save else 1) * plan.layers.sides, rows, padded), dtype=dtype)
    else:
        hidden = x.new_empty((depth if save else 0, rows, ceil_div(padded, 32)), dtype=torch.int32)
    return Buffers(
        weights=x.new_empty(((1 + save) * plan.transposes_start, padded), dtype=dtype),
        biases=x.new_empty((depth, 3, padded), dtype=torch.float32),
        activations=x.new_empty((plan.saved_slots if save else 2, rows, padded), dtype=dtype),
        hidden=hidden,
    )
