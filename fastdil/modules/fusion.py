"""Reads submodules on each call, to decide whether a kernel may stand in for them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from fastdil.checks import Lengths
from fastdil.spec import Stage, anchor

# A convolution's outputs and inputs (None for any), its kernel_size, and its anchor if it is dilated.
_Role = tuple[int | None, int | None, tuple[int], int | None]


class LayerParts(NamedTuple):
    """The submodules of one layer. A user may have put any module in their places."""

    form: str
    causal: bool
    dilated: Sequence[Any]
    mix: Any
    dropout: Any


def submodule(module: nn.Module, kind: type, name: str) -> Any:
    """`getattr`, less its slow search for a property or a plain attribute where there can be none."""
    own = module.__dict__
    if type(module) is kind and name not in own and name in own["_modules"]:
        return own["_modules"][name]
    return getattr(module, name)


def are_untouched(modules: Iterable[Any], *kinds: type) -> bool:
    """Whether calling each module would run the `forward` of one of `kinds`, and nothing else."""
    for module in modules:
        if type(module) not in kinds:
            return False
        own = module.__dict__  # a module's attributes are slow to read, and this runs on every call
        if (
            own["_forward_hooks"]
            or own["_forward_pre_hooks"]
            or own["_backward_hooks"]
            or own["_backward_pre_hooks"]
            or "forward" in own
        ):
            return False
    return True


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def describe(
    layers: Sequence[LayerParts],
    projections: Sequence[Any] = (),
    softmax: bool = False,
    return_features: bool = False,
) -> tuple[Stage, list[Tensor]] | None:
    """The op and parameters that equal these submodules, or None if they must be called instead.

    `projections` is empty, or a stage's input and output convolutions.
    """
    if not layers or has_global_hooks():
        return None
    form, causal, sides, _, _ = layers[0]
    convs: list[Any] = []
    dropouts = []
    for its_form, its_causal, dilated, mix, dropout in layers:
        if its_form != form or its_causal != causal:
            return None
        convs += dilated
        convs.append(mix)
        dropouts.append(dropout)
    projected = len(projections) > 0
    if projected:
        convs = [projections[0], *convs, projections[1]]
    if not (are_untouched(convs, nn.Conv1d) and are_untouched(dropouts, nn.Dropout)):
        return None
    size, width = sides[0].kernel_size[0], sides[0].out_channels
    if size % 2 == 0 and not causal:
        return None
    roles: list[_Role] = [(width, width, (size,), anchor(size, causal))] * len(sides)
    roles = [*roles, (width, width * len(sides), (1,), None)] * len(layers)
    if projected:
        roles = [(width, None, (1,), None), *roles, (None, width, (1,), None)]
    found = _read_convolutions(convs, roles)
    if found is None:
        return None
    rates = [dropout.p if dropout.training else 0.0 for dropout in dropouts]
    dilations, parameters = found
    stage = Stage(
        form,
        dilations,
        rates,
        size,
        causal,
        softmax=softmax,
        project_in=projected,
        project_out=projected,
        return_features=return_features,
    )
    return stage, parameters


def _read_convolutions(convs: list[Any], roles: list[_Role]) -> tuple[list[int], list[Tensor]] | None:
    """The dilations and the parameters, or None unless each is an ordinary convolution that fits its role."""
    dilations: list[int] = []
    parameters: list[Tensor] = []
    for conv, (outputs, inputs, kernel_size, reach) in zip(convs, roles, strict=True):
        own, padding = conv.__dict__, (0,)
        if reach is not None:
            dilation = own["dilation"][0]
            dilations.append(dilation)
            padding = (reach * dilation,)
        # A DataParallel replica keeps its tensors as plain attributes.
        tensors = own["_parameters"]
        bias = tensors["bias"] if "bias" in tensors else conv.bias
        if (
            bias is None
            or (outputs is not None and own["out_channels"] != outputs)
            or (inputs is not None and own["in_channels"] != inputs)
            or own["kernel_size"] != kernel_size
            or own["padding"] != padding
            or own["stride"] != (1,)
            or own["groups"] != 1
            or own["padding_mode"] != "zeros"
        ):
            return None
        parameters.append(tensors["weight"] if "weight" in tensors else conv.weight)
        parameters.append(bias)
    return dilations, parameters


def call_with_padding(module: nn.Module, x: Tensor, mask: Tensor | None, lengths: Lengths | None) -> Any:
    """Passes on only what was given, so that a user's own layer or stage need not take the rest."""
    if lengths is not None:
        return module(x, lengths=lengths)
    return module(x) if mask is None else module(x, mask)
