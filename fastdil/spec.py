"""What the two ops compute, described once for the reference and every back end."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

DUAL_FORMS = ("official", "paper")
SMOOTHING_TERMS = ("truncated_mse", "kl")
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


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


def parameter_table(stage: Stage, inputs: int, width: int, classes: int) -> ParameterTable:
    """`inputs` and `classes` count only where the stage has that projection."""
    first = (("input", width, inputs, 1),) if stage.project_in else ()
    last = (("output", classes, width, 1),) if stage.project_out else ()
    # The compiler's symbolic sizes cannot be hashed.
    is_hashable = not torch.compiler.is_compiling() and type(inputs) is type(width) is type(classes) is int
    return (_cached_table if is_hashable else _table)(
        first, stage.layer_convs(width), len(stage.dropout), last
    )


def table_of(stage: Stage, parameters: Sequence[Tensor]) -> ParameterTable:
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

    stage: Stage
    x: Tensor  # (B,D,T), any strides, any of KERNEL_DTYPES
    parameters: Sequence[Tensor]  # contiguous, all of one of KERNEL_DTYPES
    mask: Tensor | None  # (B,T) float32, contiguous
    lengths: Tensor | None  # (B,) int64 in [1,T], contiguous; never together with a mask
    seed: Tensor | None  # (1,) int64; None when no layer has dropout
    dtype: torch.dtype  # of the outputs; unlike x's or the parameters' only under autocast

    @property
    def width(self) -> int:
        return self.parameters[0].shape[0]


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
