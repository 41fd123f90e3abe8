"""The shape of a stage as its kernels see it. None of it depends on B or T.

These objects are cached, so they compare and hash by identity, which is quick.
"""

from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdil.spec import AnyStage, Conv, Stage, StageCall, parameter_table


def ceil_div(count: int, block: int) -> int:
    return -(-count // block)


@dataclass(frozen=True, eq=False)
class Axis:
    """The channels of a tensor, covered in blocks."""

    size: int
    block: int  # at least 16 for `tl.dot`, and at most 64 to stay in registers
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
    offset_slots: bool  # see device/slots.py
    rows: int  # frames in a tile
    columns: int  # output channels in a tile
    step: int  # of the summed axis


def _widest_columns(width: Axis, precision: str) -> int:
    return 128 if width.padded % 128 == 0 and precision != "tf32x3" else width.block


@cache
def tiles(width: int, dtype: torch.dtype, products: str, hopper: bool) -> Tiles:
    """`products` is a call's precision. Under autocast, float32 tensors take TF32, which is no coarser."""
    channels = axis(width)
    precision = "ieee" if dtype != torch.float32 else "tf32x3" if products == "float32" else "tf32"
    # Below a width of 512, a video would have too few wide tiles to fill the chip.
    columns = _widest_columns(channels, precision) if channels.padded >= 512 else channels.block
    # The step is shorter for tf32x3, which needs three times the registers, and for wide tiles.
    step = min(channels.block, 32 if precision == "tf32x3" or columns * dtype.itemsize > 256 else 64)
    # Hopper multiplies 64 rows at once. Other chips keep operands in registers, and 64 rows would spill.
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
    """These tiles are short, because a caller's tensor needs an address for each element."""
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
class Place:
    """A row of the parameter table, as a constant that a kernel can read."""

    weight: int  # in the list of parameters
    bias: int
    following: int  # the next row's weight
    offset: int  # in the flat gradient
    bias_offset: int
    end: int


@cache
def place(conv: Conv) -> Place:
    return Place(conv.weight, conv.bias, conv.bias + 1, conv.offset, conv.end - conv.outputs, conv.end)


@dataclass(frozen=True, eq=False)
class Projection:
    outside: Axis  # the caller's channels: the stage's inputs, or its classes
    tiles: Tiles
    place: Place


@cache
def projection(conv: Conv | None, outside: Axis | None, layer_tiles: Tiles) -> Projection | None:
    return (
        Projection(outside, projection_tiles(layer_tiles, outside), place(conv)) if conv and outside else None
    )


@dataclass(frozen=True, eq=False)
class LayerForm:
    """What the layers of a stage share. Each is square matrices: one for each tap, then the mix's.

    The official dual layer has no nonlinearity before its mix, so the mix is folded into the taps,
    and the two taps that read the output's own frame become one.
    """

    size: int  # taps of one convolution
    anchor: int  # the tap that reads the output's own frame
    replicate: bool
    convs: int
    folded: bool
    chained: bool  # a tile holds all hidden channels, so the mix follows in the same launch
    saves_hidden: bool  # unless folded or chained, which save one bit for each ReLU instead
    sides: int  # slots of hidden channels
    taps: int
    matrices: int
    dilated: Place  # the first dilated convolution, counted from the layer's start
    mix: Place  # which ends the layer


@cache
def layer_form(lone: Stage, width: int) -> LayerForm:
    """`lone` is a stage of one layer and no projection."""
    *dilated, mix = parameter_table(lone, width, width, width).convs
    convs, folded = len(dilated), lone.form == "official"
    chained = lone.form == "residual" and axis(width).blocks == 1
    sides, taps = 1 if folded else convs, convs * lone.kernel_size - folded
    return LayerForm(
        size=lone.kernel_size,
        anchor=lone.anchor,
        replicate=lone.replicate,
        convs=convs,
        folded=folded,
        chained=chained,
        saves_hidden=not (folded or chained),
        sides=sides,
        taps=taps,
        matrices=taps + (0 if folded else sides),
        dilated=place(dilated[0]),
        mix=place(mix),
    )


class StageShape:
    """The packed weights hold the (out,in) matrices of the input projection, the output projection and
    the layers. For a backward pass, their transposes follow. A `start` counts rows of the padded width.
    """

    def __init__(self, stage: AnyStage, dtype: torch.dtype, inputs: int, width: int, classes: int) -> None:
        self.stage, self.dtype, self.table = stage, dtype, parameter_table(stage, inputs, width, classes)
        self.width, self.depth = axis(width), len(stage.dropout)
        self.inputs = axis(inputs) if stage.project_in else None
        self.classes = axis(classes) if stage.project_out else None
        self.form, self.layer_rows = self.describe_layer(stage)
        self.classes_start = self.inputs.padded if self.inputs else 0
        self.transposes_start = self.layer_start(self.depth)
        # Every second layer's input, and the output projection's. Backward recomputes the rest.
        self.saved_slots = ceil_div(self.depth, 2) + stage.project_out
        is_bare = isinstance(stage, Stage) and not (self.inputs or self.classes)
        self.is_lone_layer = is_bare and self.depth == self.width.blocks == 1  # see device/merged.py

    def describe_layer(self, stage: Any) -> tuple[LayerForm, int]:
        """Its form, and its rows in the packed weights."""
        lone = Stage(stage.form, (), (0.0,), stage.kernel_size, stage.causal, stage.replicate)
        form = layer_form(lone, self.width.size)
        return form, form.matrices * self.width.padded

    def layer_start(self, index: int) -> int:
        projections = self.classes_start + (self.classes.padded if self.classes else 0)
        return projections + index * self.layer_rows


@lru_cache(256)
def _stage_shape(form: str, dilations: Any, dropout: Any, options: Any, *sizes: Any) -> StageShape:
    size, *flags = options  # NumPy's scalars would not compile
    stage = Stage._make((form, tuple(map(int, dilations)), dropout, int(size), *map(bool, flags)))
    return StageShape(stage, *sizes)


def shape_of(call: StageCall) -> StageShape:
    stage, (width, inputs, _), classes = call.stage, call.parameters[0].shape, call.parameters[-1].numel()
    sizes = call.dtype, int(inputs), int(width), int(classes)
    return _stage_shape(stage.form, tuple(stage.dilations), tuple(stage.dropout), stage[3:], *sizes)


class Buffers(NamedTuple):
    """What a forward pass writes on its way, and a backward pass reads."""

    weights: Tensor
    biases: Tensor  # (L,3,padded) float32: of each side, and of the mix
    activations: Tensor  # slots
    hidden: Tensor  # L*sides slots, or for each layer (B*T, words) bits of the ReLUs that were on


def allocate(shape: StageShape, x: Tensor, save: bool) -> Buffers:
    """Without a backward pass, all layers share two slots of activations and one set of hidden ones."""
    depth, dtype, padded, empty = shape.depth, shape.dtype, shape.width.padded, x.new_empty
    sequences, _, frames = x.shape
    rows = sequences * frames
    if shape.form.saves_hidden:
        hidden = empty((depth if save else 1) * shape.form.sides, rows, padded, dtype=dtype)
    else:
        hidden = empty(depth if save else 0, rows, ceil_div(padded, 32), dtype=torch.int32)
    weights = empty((1 + save) * shape.transposes_start, padded, dtype=dtype)
    activations = empty(shape.saved_slots if save else 2, rows, padded, dtype=dtype)
    return Buffers(weights, empty(depth, 3, padded, dtype=torch.float32), activations, hidden)
