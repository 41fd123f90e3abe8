"""What the ops compute, described once for the reference and every back end."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

DUAL_FORMS = ("official", "paper")
WINDOW_FORMS = ("official", "paper", "block", "whole")
ACTIVATIONS = ("relu", "leaky_relu", "gelu")
SMOOTHING_TERMS = ("truncated_mse", "kl")
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
NORM_EPSILON = 1e-5
EXCLUDED_WEIGHT = (
    1e-6  # what an excluded key still adds to the softmax's denominator, in all forms but "paper"
)


# Code that torch.compile traces calls these two itself: 2.10 cannot trace a NamedTuple's properties.


def convs_per_layer(form: str) -> int:
    """How many dilated convolutions a layer has."""
    return 1 if form == "residual" else 2


def anchor(kernel_size: int, causal: bool) -> int:
    """The tap that reads the output's own frame: tap j reads t + (j - anchor) * dilation."""
    return kernel_size - 1 if causal else kernel_size // 2


class Stage(NamedTuple):
    """A stack of like layers, between optional 1x1 projections.

    A layer is one or two dilated convolutions side by side, a ReLU and a 1x1 "mix" convolution,
    then dropout, the residual and the mask. Only the `"official"` form has its ReLU after the mix.

    Parameters travel as one list in the order of use, each weight followed by its bias: the input
    projection, each layer's dilated convolutions and then its mix, the output projection.
    `parameter_table` has their shapes.
    """

    form: str  # "residual", or one of DUAL_FORMS
    dilations: Sequence[int]  # of every dilated convolution, so two for each dual layer
    dropout: Sequence[float]  # each layer's rate, 0 outside training
    kernel_size: int = 3
    causal: bool = False  # all padding on the left
    replicate: bool = False  # pad with a sequence's first and last frame instead of zeros
    softmax: bool = False  # project the masked softmax of x instead of x
    project_in: bool = False
    project_out: bool = False
    return_features: bool = False  # beside the logits, return the last layer's output

    @property
    def depth(self) -> int:
        return len(self.dropout)

    @property
    def convs_per_layer(self) -> int:
        return convs_per_layer(self.form)

    @property
    def anchor(self) -> int:
        return anchor(self.kernel_size, self.causal)

    def layer_convs(self, width: int) -> tuple[tuple[str, int, int, int], ...]:
        """The role, outputs, inputs and taps of each convolution of a layer."""
        count = convs_per_layer(self.form)
        return (("dilated", width, width, self.kernel_size),) * count + (("mix", width, count * width, 1),)


class Window(NamedTuple):
    """Which keys a query sees. Frames form blocks of `size`, and half is `size // 2`.

    - `"official"`: its block, and half more on each side. Place 2*size - 1 among those is excluded.
    - `"paper"`: `size` frames, from half before itself.
    - `"block"`: its block, and `reach` more frames on each side.
    - `"whole"`: its sequence.

    With m a key's mask, or 0 if it is excluded, exp(score) is weighted by m + EXCLUDED_WEIGHT and the
    value by m. A place outside the sequence is excluded, and has a score of 0. The `"paper"` form weights
    by m alone, and gives zeros to a query that sees nothing.
    """

    size: int
    form: str
    reach: int = 0


class AttentionStage(NamedTuple):
    """A stack of ASFormer's layers, between optional 1x1 projections. Its other fields are a Stage's.

    h = relu(dilated(x));  n = instance_norm(h)
    a = window_attention(query(n), key(n), value(n, or the call's context if it has one))
    y = (x + dropout(mix(h + alpha * merge(relu(a)) * mask))) * mask
    """

    form: str  # one of WINDOW_FORMS
    dilations: Sequence[int]  # of each layer, and also the size of its window
    dropout: Sequence[float]
    key_width: int  # of the queries too
    value_width: int
    alpha: float = 1.0
    softmax: bool = False
    project_in: bool = False
    project_out: bool = False
    return_features: bool = False

    def layer_convs(self, width: int) -> tuple[tuple[str, int, int, int], ...]:
        return (
            ("dilated", width, width, 3),
            ("query", self.key_width, width, 1),
            ("key", self.key_width, width, 1),
            ("value", self.value_width, width, 1),
            ("merge", width, self.value_width, 1),
            ("mix", width, width, 1),
        )


AnyStage = Stage | AttentionStage


class Conv(NamedTuple):
    """A row of the parameter table: one convolution's weight, which its bias follows."""

    role: str
    outputs: int
    inputs: int
    taps: int
    weight: int  # its place in the list of parameters
    bias: int
    offset: int  # elements before it, with all parameters flattened end to end
    end: int  # the offset of the next row

    def tensors(self, parameters: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return parameters[self.weight], parameters[self.bias]


class ParameterTable(NamedTuple):
    """The order, shapes and offsets of a stage's parameters. Nothing else works them out."""

    inputs: int
    width: int
    input: Conv | None  # the input projection
    layers: tuple[tuple[Conv, ...], ...]
    output: Conv | None
    convs: tuple[Conv, ...]  # all of those, in order
    shapes: tuple[tuple[int, ...], ...]  # of each parameter
    size: int  # elements in all


def parameter_table(stage: AnyStage, inputs: int, width: int, classes: int) -> ParameterTable:
    """`inputs` and `classes` count only where the stage has that projection."""
    first = (("input", width, inputs, 1),) if stage.project_in else ()
    last = (("output", classes, width, 1),) if stage.project_out else ()
    # The compiler's symbolic sizes cannot be hashed.
    is_hashable = not torch.compiler.is_compiling() and type(inputs) is type(width) is type(classes) is int
    return (_cached_table if is_hashable else _table)(
        first, stage.layer_convs(width), len(stage.dropout), last
    )


def table_of(stage: AnyStage, parameters: Sequence[Tensor]) -> ParameterTable:
    """With the sizes of these parameters, of which the first is a weight."""
    width, inputs, _ = parameters[0].shape
    return parameter_table(stage, inputs, width, parameters[-1].numel())


def _table(first: Any, layer: Any, depth: int, last: Any) -> ParameterTable:
    convs: list[Conv] = []
    shapes: list[tuple[int, ...]] = []
    offset = 0
    for role, outputs, inputs, taps in first + layer * depth + last:
        end = offset + outputs * (inputs * taps + 1)
        convs.append(Conv(role, outputs, inputs, taps, len(shapes), len(shapes) + 1, offset, end))
        shapes += [(outputs, inputs, taps), (outputs,)]
        offset = end
    layers = tuple(tuple(convs[len(first) + i * len(layer) :][: len(layer)]) for i in range(depth))
    ends = convs[0] if first else None, layers, convs[-1] if last else None
    return ParameterTable(convs[0].inputs, convs[0].outputs, *ends, tuple(convs), tuple(shapes), offset)


_cached_table = lru_cache(256)(_table)


class StageCall(NamedTuple):
    """A checked call of a stage. Its tensors share a device, and each size is at least 1."""

    stage: Any  # a Stage or an AttentionStage
    x: Tensor  # (B,D,T), any strides, any of KERNEL_DTYPES
    parameters: Sequence[Tensor]  # contiguous, all of one of KERNEL_DTYPES
    mask: Tensor | None  # (B,T) float32, contiguous
    lengths: Tensor | None  # (B,) int64 in [1,T], contiguous; never together with a mask
    seed: Tensor | None  # (1,) int64; None when no layer has dropout
    dtype: torch.dtype  # of the outputs; unlike x's or the parameters' only under autocast
    precision: str  # of the matrix products, in both passes: "float32", "tf32", "bfloat16" or "float16"
    context: Tensor | None = None  # (B,C,T), like x: what an AttentionStage takes its values from

    @property
    def width(self) -> int:
        return self.parameters[0].shape[0]

    def empty_outputs(self) -> "StageOutputs":
        stage, x, (batch, _, frames) = self.stage, self.x, self.x.shape
        logits = features = None
        if stage.project_out:
            logits = x.new_empty(batch, self.parameters[-1].shape[0], frames, dtype=self.dtype)
        if stage.return_features or not stage.project_out:
            features = x.new_empty(batch, self.width, frames, dtype=self.dtype)
        return StageOutputs(logits, features)


Kept = dict[Any, Any]  # what a back end has derived from parameters that never change


class StageOutputs(NamedTuple):
    """A stage's results, or their gradients. None stands for one that is absent or unused."""

    logits: Tensor | None  # (B,K,T)
    features: Tensor | None  # (B,C,T)


class StageGradients(NamedTuple):
    """Where a back end writes a stage's gradients. It skips the work for those not wanted."""

    x: Tensor | None  # contiguous, with the shape and dtype of x
    parameters: Tensor | None  # all of them flattened end to end, in their dtype
    # For each parameter; never the output projection's if the logits are unused. The places of the
    # others may hold anything.
    wanted: Sequence[bool]
    context: Tensor | None = None  # like x's


class WindowCall(NamedTuple):
    """A checked call of windowed attention. Its tensors share a device, and each size is at least 1."""

    window: Window
    query: Tensor  # (B,key_width,T), any strides. All three have one of KERNEL_DTYPES
    key: Tensor
    value: Tensor  # (B,value_width,T)
    mask: Tensor | None  # as in StageCall
    lengths: Tensor | None
    precision: str


class SeriesConv(NamedTuple):
    """One convolution of a series, with what surrounds it. Its weight gives its channels and kernel size.

    y = after(shortcut(an earlier input) + dropout(activation(conv(input_dropout(before(x))))))
    """

    dilation: int = 1
    padding: int | str = "same"  # zeros on the left, or "same" or "causal"; those on the right keep T
    before: str | None = None  # like `activation` and `after`, one of ACTIVATIONS
    activation: str | None = None
    dropout: float = 0.0
    channel_dropout: bool = False  # both dropouts drop whole channels of a sequence
    residual: int = 0  # how many convolutions the residual spans, this one included
    shortcut: bool = False  # the residual passes through a 1x1 convolution
    after: str | None = None
    negative_slope: float = 0.01
    input_dropout: float = 0.0

    def left_padding(self, taps: int) -> int:
        span = self.dilation * (taps - 1)
        return int({"same": span // 2, "causal": span}.get(str(self.padding), self.padding))


class Program(NamedTuple):
    steps: str  # from a fastdil.program.Builder


class ProgramCall(NamedTuple):
    """A checked call of a program, on the CPU. Its fields are as in StageCall."""

    program: Program
    inputs: Sequence[Tensor]  # each (B,any,T). In a backward pass, the gradients of the outputs
    parameters: Sequence[Tensor]
    lengths: Tensor | None
    seed: Tensor | None
    dtype: torch.dtype
    precision: str


class Loss(NamedTuple):
    """Cross-entropy, if there is a target, plus `smoothing` times a smoothing term."""

    smoothing: float  # at 0 the term is not computed
    tau: float
    kl: bool = False  # the KL term instead of the truncated MSE
    detach_previous: bool = True  # always True with `kl`
    ignore_index: int = -100


class LossCall(NamedTuple):
    """A checked call of the loss. Its tensors share a device, and each size is at least 1."""

    loss: Loss
    logits: Tensor  # (S,B,K,T), any strides, any of KERNEL_DTYPES
    target: Tensor | None  # (B,T) int64, contiguous
    weight: Tensor | None  # (K,) float32, contiguous
    mask: Tensor | None  # as in StageCall
    lengths: Tensor | None
