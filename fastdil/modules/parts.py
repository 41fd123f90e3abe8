"""The submodules of a layer or stage, and whether one op may stand in for them."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from fastdil import torch_private
from fastdil.spec import AnyStage, Stage, anchor, parameter_table

# The function of torch.nn.functional that does each module's work.
FUNCTIONS: dict[type, str] = {
    nn.Conv1d: "conv1d",
    nn.Dropout: "dropout",
    nn.Dropout2d: "dropout2d",
    nn.InstanceNorm1d: "instance_norm",
    nn.ReLU: "relu",
}


class LayerParts(NamedTuple):
    """The submodules of one layer. A user may have put anything in their places."""

    form: str
    causal: bool
    dilated: Sequence[Any]
    mix: Any
    dropout: Any

    def options(self) -> Stage:
        """The spec without what the submodules themselves decide: dilations, dropout and filter size."""
        return Stage(self.form, (), (), causal=self.causal)

    def settings(self) -> dict[str, Any]:
        dilations = [int(conv.dilation[0]) for conv in self.dilated]
        if self.form == "residual":
            return {"causal": bool(self.causal), "dilation": dilations[0]}
        sides = {"dilation_1": dilations[0], "dilation_2": dilations[1]}
        return {"causal": bool(self.causal), "dual_form": str(self.form), **sides}


class StageParts(NamedTuple):
    """The submodules of a stage. A layer is a module, or LayerParts where the stage holds those itself."""

    layers: Sequence[Any]
    conv_in: Any = None
    conv_out: Any = None


class Reading(NamedTuple):
    """The op and the parameters that equal some submodules."""

    spec: Any
    parameters: list[Tensor]


def linked(reading: Reading, softmax: bool, return_features: bool) -> Reading:
    """The same stage, with the two options that depend on its place in a model."""
    return Reading(
        reading.spec._replace(softmax=softmax, return_features=return_features), reading.parameters
    )


def are_untouched(modules: Iterable[Any], kind: type) -> bool:
    """Whether calling each module would run the `forward` of `kind`, and nothing else."""
    checked: Any = None
    for module in modules:
        if type(module) is not checked:
            checked = type(module)
            if not (methods := _original_methods(checked, kind)):
                return False
        if any(torch_private.hook_tables(module)):
            return False
        for name in methods:
            if name in module.__dict__:
                return False
    return not torch_private.has_global_hooks()


@torch_private.constant_when_compiled
def _original_methods(actual: type, kind: type) -> tuple[str, ...]:
    """The names of the methods that a call passes through, or none if anyone has replaced or patched one."""
    if not (actual is kind or (issubclass(actual, kind) and actual.__module__.startswith("fastdil."))):
        return ()
    if kind in FUNCTIONS:
        function = getattr(F, FUNCTIONS[kind])
        if not torch_private.is_tensor_function(function) or function.__name__ != FUNCTIONS[kind]:
            return ()
    names = torch_private.call_methods(actual)
    for name in names:
        method = getattr(actual, name)
        if name == "__call__" and torch_private.is_exporting():
            continue  # the exporter patches this method of every module
        if type(method) is not FunctionType or not _is_written_in(actual, method):
            return ()
    return names


@lru_cache(256)
def _is_written_in(kind: type, method: Any) -> bool:
    """Whether it is the class's own. It goes by name, as a patch may precede fastdil's import."""
    home = method.__module__, method.__qualname__.partition(".")[0]
    return not hasattr(method, "__wrapped__") and home in [(c.__module__, c.__name__) for c in kind.__mro__]


def read_stage(layers: Sequence[LayerParts], conv_in: Any = None, conv_out: Any = None) -> Reading | None:
    """The op that equals these submodules, or None if they must be called."""
    if not layers:
        return None
    options = layers[0].options()
    convs = [conv for layer in layers for conv in (*layer.dilated, layer.mix)]
    rates = dropout_rates([layer.dropout for layer in layers])
    alike = all(layer.options() == options for layer in layers)
    if rates is None or not (alike and are_untouched(convs, nn.Conv1d)):
        return None
    dilations = tuple([conv.dilation[0] for layer in layers for conv in layer.dilated])
    size = convs[0].kernel_size[0]
    if size % 2 == 0 and not options.causal:
        return None
    spec = options._replace(dilations=dilations, dropout=rates, kernel_size=size)
    return read_convolutions(spec, convs, conv_in, conv_out, options.causal)


def dropout_rates(dropouts: Sequence[Any]) -> tuple[float, ...] | None:
    if not are_untouched(dropouts, nn.Dropout):
        return None
    return tuple([dropout.p if dropout.training else 0.0 for dropout in dropouts])


def read_convolutions(
    spec: AnyStage, layer_convs: Sequence[Any], conv_in: Any, conv_out: Any, causal: bool
) -> Reading | None:
    """Adds the projections to `spec`. None unless each convolution fits its row of the parameter table."""
    first, last = [] if conv_in is None else [conv_in], [] if conv_out is None else [conv_out]
    if not are_untouched(first + last, nn.Conv1d):
        return None
    convs = [*first, *layer_convs, *last]
    spec = spec._replace(project_in=conv_in is not None, project_out=conv_out is not None)
    table = parameter_table(spec, convs[0].in_channels, convs[0].out_channels, convs[-1].out_channels)
    parameters = []
    for conv, row in zip(convs, table.convs, strict=True):
        weight, bias = getattr(conv, "weight", None), conv.bias  # a wrapper may set the weight on each call
        if (
            weight is None
            or bias is None
            or (conv.out_channels, conv.in_channels) != (row.outputs, row.inputs)
            or conv.kernel_size != (row.taps,)
            or conv.padding != (anchor(row.taps, causal) * conv.dilation[0],)
            or (conv.stride, conv.groups, conv.padding_mode) != ((1,), 1, "zeros")
        ):
            return None
        parameters += [weight, bias]
    return Reading(spec, parameters)
