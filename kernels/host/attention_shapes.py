"""The shape of an attention stage as its kernels see it. As in shapes.py, none of it depends on B or T."""

import math
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdil.kernels.host import shapes
from fastdil.kernels.host.shapes import LayerForm, Place, StageShape, Tiles, axis, ceil_div, place
from fastdil.spec import AttentionStage, Stage, StageCall, parameter_table


@dataclass(frozen=True, eq=False)
class Head:
    """How windowed attention is cut up."""

    keys: Tiles  # of the queries too
    values: Tiles
    rows: int  # frames that a program owns
    step: int  # frames of the other side that it takes at a time
    scale: float


@cache
def _tiles(width: int, precision: str, rows: int) -> Tiles:
    """A tile has one block of channels, so that a narrow one stays in registers between products."""
    channels = axis(width)
    step = min(channels.block, 32 if precision == "tf32x3" else 64)
    return Tiles(channels, precision, precision == "tf32", rows, channels.block, step)


@cache
def head(key_width: int, value_width: int, precision: str, hopper: bool) -> Head:
    """Hopper multiplies 64 rows at once. Tiles shrink for tf32x3 and for other chips, to save registers."""
    shortages = (precision == "tf32x3") + (not hopper)
    rows, step = [(64, 64), (64, 32), (32, 16)][shortages]
    keys, values = _tiles(key_width, precision, rows), _tiles(value_width, precision, rows)
    return Head(keys, values, rows, step, 1 / math.sqrt(key_width))


@dataclass(frozen=True, eq=False)
class Linear:
    """One of a layer's convolutions."""

    place: Place
    taps: int
    inputs: Tiles
    outputs: Tiles
    start: int  # of its matrices among the layer's, in rows of the padded width
    bias: int  # its start among the layer's packed biases
    blocks: int  # of its packed matrices
    grad_inputs: Tiles  # the same two for its weight's gradient
    grad_outputs: Tiles
    grad_jobs: int  # tiles of that gradient, and of the bias's


@dataclass(frozen=True, eq=False)
class Slots:
    """The first column of each of a layer's working slots. A forward pass needs only the first few."""

    hidden: int
    queries: int
    keys: int
    values: int
    normed: int
    mixed: int  # the input of the mix
    update_grad: int  # of the mix's output
    merged_grad: int  # of the merge's output
    attended_grad: int
    query_grad: int
    key_grad: int
    value_grad: int
    end: int


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    """All that the kernels of a layer are compiled for. A field named `value` would be hidden by Triton's."""

    form: LayerForm
    tiles: Tiles
    head: Head
    slots: Slots
    biases: int  # elements in its packed biases
    blocks: int  # of its packed matrices
    grad_jobs: int
    dilated: Linear
    queries: Linear
    keys: Linear
    values: Linear
    merge: Linear
    mix: Linear


def _lone_layer(width: int, key_width: int, value_width: int) -> Any:
    lone = AttentionStage("official", (1,), (0.0,), key_width, value_width)
    return parameter_table(lone, width, width, width).convs


@cache
def _form(width: int, key_width: int, value_width: int) -> LayerForm:
    """The shared code sees this layer as a residual one with more parameters before its mix."""
    residual = shapes.layer_form(Stage("residual", (), (0.0,)), width)
    return replace(residual, mix=place(_lone_layer(width, key_width, value_width)[-1]))


@cache
def attention_layer(
    width: int, key_width: int, value_width: int, precision: str, hopper: bool
) -> AttentionLayer:
    cut = head(key_width, value_width, precision, hopper)
    tiles, linears, start, bias = _tiles(width, precision, cut.rows), {}, 0, 0
    for conv in _lone_layer(width, key_width, value_width):
        inputs, outputs = _tiles(conv.inputs, precision, cut.rows), _tiles(conv.outputs, precision, cut.rows)
        across, down = shapes.weight_grad_tiles(inputs), shapes.weight_grad_tiles(outputs)
        linears[conv.role] = Linear(
            place=place(conv),
            taps=conv.taps,
            inputs=inputs,
            outputs=outputs,
            start=start,
            bias=bias,
            blocks=conv.taps * outputs.width.blocks * inputs.width.blocks,
            grad_inputs=across,
            grad_outputs=down,
            grad_jobs=outputs.width.padded
            // down.step
            * (conv.taps * inputs.width.padded // across.columns + 1),
        )
        start += conv.taps * outputs.width.padded * inputs.width.padded // tiles.width.padded
        bias += outputs.width.padded
    wide, keys, values = tiles.width.padded, cut.keys.width.padded, cut.values.width.padded
    widths = (wide, keys, keys, values, wide, wide, wide, wide, values, keys, keys, values)
    return AttentionLayer(
        form=_form(width, key_width, value_width),
        tiles=tiles,
        head=cut,
        slots=Slots(*accumulate(widths, initial=0)),
        biases=bias,
        blocks=sum(linear.blocks for linear in linears.values()),
        grad_jobs=sum(linear.grad_jobs for linear in linears.values()),
        dilated=linears["dilated"],
        queries=linears["query"],
        keys=linears["key"],
        values=linears["value"],
        merge=linears["merge"],
        mix=linears["mix"],
    )


class AttentionShape(StageShape):
    stage: AttentionStage

    def __init__(self, decoder: bool, *others: Any) -> None:
        super().__init__(*others)
        self.decoder = decoder  # it takes its values from a context

    def describe_layer(self, stage: AttentionStage) -> tuple[LayerForm, int]:
        self.widths = self.width.size, stage.key_width, stage.value_width
        self.values = axis(stage.value_width)
        convs = [
            (conv.taps, axis(conv.outputs).padded, axis(conv.inputs).padded) for conv in self.table.layers[0]
        ]
        self.biases = sum(outputs for _, outputs, _ in convs)
        return _form(*self.widths), sum(map(math.prod, convs)) // self.width.padded

    def layer(self, tiles: Tiles, hopper: bool) -> AttentionLayer:
        return attention_layer(*self.widths, tiles.precision, hopper)


_attention_shape = lru_cache(256)(AttentionShape)


def shape_of(call: StageCall) -> AttentionShape:
    form, dilations, dropout, key_width, value_width, alpha, *flags = call.stage
    numbers = (tuple(map(int, dilations)), tuple(dropout), int(key_width), int(value_width), float(alpha))
    width, inputs, _ = call.parameters[0].shape
    stage = AttentionStage._make((form, *numbers, *map(bool, flags)))
    sizes = int(inputs), int(width), int(call.parameters[-1].shape[0])
    return _attention_shape(call.context is not None, stage, call.dtype, *sizes)


class Buffers(NamedTuple):
    """What a forward pass writes on its way, and a backward pass reads."""

    weights: Tensor
    biases: Tensor  # (L, all six, padded) float32
    activations: Tensor  # slots, as in shapes.py
    hidden: Tensor  # each layer's relu(attention), so that the backward pass need not attend again
    normalisers: Tensor  # (L,B*T) float32: the logarithm to base 2 of each softmax's denominator
    statistics: Tensor  # (L,B,2,padded) float32: each norm's mean, and the factor that follows it


def allocate(shape: AttentionShape, x: Tensor, save: bool) -> Buffers:
    """Without a backward pass, all layers share one of each of the last three."""
    dtype, padded, rows = shape.dtype, shape.width.padded, x.shape[0] * x.shape[2]
    layers = shape.depth if save else 1
    return Buffers(
        weights=x.new_empty(((1 + save) * shape.transposes_start, padded), dtype=dtype),
        biases=x.new_empty((shape.depth, shape.biases), dtype=torch.float32),
        activations=x.new_empty((shape.saved_slots if save else 2, rows, padded), dtype=dtype),
        hidden=x.new_empty((layers, rows, shape.values.padded), dtype=dtype),
        normalisers=x.new_empty((layers, rows), dtype=torch.float32),
        statistics=x.new_empty((layers, x.shape[0], 2, padded), dtype=torch.float32),
    )


def sequence_tiles(x: Tensor, cut: Head) -> int:
    return x.shape[0] * ceil_div(x.shape[2], cut.rows)
