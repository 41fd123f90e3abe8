"""Reads submodules on each call, to decide whether a kernel may stand in for them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from fastdil.checks import Lengths
from fastdil.spec import Stage, anchor


class LayerParts(NamedTuple):
    """The submodules of one layer. A user may have put any module in their places."""

    form: str
    causal: bool
    dilated: Sequence[Any]
    mix: Any
    dropout: Any


def is_untouched(module: nn.Module, kind: type) -> bool:
    """Whether calling `module` would run `kind.forward` and nothing else."""
    if type(module) is not kind:
        return False
    own = module.__dict__  # a module's attributes are slow to read, and this runs for each on every call
    return not (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
    )


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def describe(
    layers: Sequence[LayerParts], projections: Sequence[Any] = ()
) -> tuple[Stage, list[Tensor]] | None:
    """The op and parameters that equal these submodules, or None if they must be called instead.

    `projections` is empty, or a stage's input and output convolutions.
    """
    if not layers or has_global_hooks() or type(layers[0].dilated[0]) is not nn.Conv1d:
        return None
    form, causal, (first, *_), _, _ = layers[0]
    size, width = first.kernel_size[0], first.out_channels
    if size % 2 == 0 and not causal:
        return None
    reach = anchor(size, causal)
    parameters: list[Tensor] = []
    dilations, rates = [], []
    if projections and not _collect(parameters, projections[0], (width, None, 1), 0):
        return None
    for layer in layers:
        if layer.form != form or layer.causal != causal or not is_untouched(layer.dropout, nn.Dropout):
            return None
        for conv in layer.dilated:
            if not _collect(parameters, conv, (width, width, size), reach):
                return None
            dilations.append(conv.dilation[0])
        if not _collect(parameters, layer.mix, (width, width * len(layer.dilated), 1), 0):
            return None
        rates.append(layer.dropout.p if layer.dropout.training else 0.0)
    if projections and not _collect(parameters, projections[1], (None, width, 1), 0):
        return None
    projected = len(projections) > 0
    stage = Stage(form, dilations, rates, size, causal, project_in=projected, project_out=projected)
    return stage, parameters


def _collect(
    parameters: list[Tensor], conv: Any, shape: tuple[int | None, int | None, int], reach: int
) -> bool:
    """Appends the weight and bias of an ordinary convolution that pads by `reach` taps."""
    if not is_untouched(conv, nn.Conv1d):
        return False
    (outputs, inputs, size), own = shape, conv.__dict__
    # A DataParallel replica keeps its tensors as plain attributes.
    tensors = own["_parameters"]
    bias = tensors["bias"] if "bias" in tensors else conv.bias
    parameters += (tensors["weight"] if "weight" in tensors else conv.weight, bias)
    return (
        bias is not None
        and (outputs is None or own["out_channels"] == outputs)
        and (inputs is None or own["in_channels"] == inputs)
        and own["kernel_size"] == (size,)
        and own["padding"] == (reach * own["dilation"][0],)
        and own["stride"] == (1,)
        and own["groups"] == 1
        and own["padding_mode"] == "zeros"
    )


def call_with_padding(module: nn.Module, x: Tensor, mask: Tensor | None, lengths: Lengths | None) -> Any:
    """Passes on only what was given, so that a user's own layer or stage need not take the rest."""
    if lengths is not None:
        return module(x, lengths=lengths)
    return module(x) if mask is None else module(x, mask)
