"""Runs a layer or stage as one op while its submodules are untouched, and otherwise by calling them."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdil import checks, functional, reference
from fastdil.checks import Lengths
from fastdil.frozen_stages import FrozenStage
from fastdil.modules.parts import LayerParts, Reading, StageParts, are_untouched, linked, read_stage
from fastdil.modules.settings import ModuleWithSettings
from fastdil.modules.snapshot import Snapshot
from fastdil.padding import apply_padding, clear_padding
from fastdil.spec import AnyStage, StageOutputs

# torch.fx cannot know whether `mask` and `lengths` will be None, so these stay calls in its graph.
torch.fx.wrap("apply_padding")
torch.fx.wrap("clear_padding")

Runner = Callable[..., StageOutputs]  # takes (x, mask=, lengths=), and for ASFormer's decoders context=


class FusedRunner:
    def __init__(self, spec: AnyStage, parameters: list[Tensor]) -> None:
        self.spec, self.parameters = spec, parameters

    def __call__(self, x: Tensor, mask: Tensor | None, **options: Any) -> StageOutputs:
        return functional.stage(x, self.spec, self.parameters, mask, **options)


class _Memo(NamedTuple):
    holds: Callable[[], bool]  # whether the module is still as it was read
    runners: dict[tuple[bool, bool], Runner]  # by `softmax` and `return_features`


class FusedModule(ModuleWithSettings):
    """Layers between optional projections. A subclass says in `parts` what it is made of."""

    # A slot, unlike an attribute, stays out of pickles, copies and DataParallel's replicas.
    __slots__ = ("_memo",)

    def parts(self) -> StageParts:
        raise NotImplementedError

    def read(self) -> Reading | None:
        """The op that equals the submodules as they are now, if there is one."""
        layers, conv_in, conv_out = self.parts()
        if not are_untouched([layer for layer in layers if not isinstance(layer, LayerParts)], LayerModule):
            return None
        layers = [layer if isinstance(layer, LayerParts) else layer.layer_parts() for layer in layers]
        return read_stage(layers, conv_in, conv_out)

    def runner(self, softmax: bool = False, return_features: bool = False) -> Runner:
        """The function that runs this module now. With `softmax`, it takes the logits of the stage before.

        Reading takes longer than launching the kernels, so a fused runner is kept until the module changes.
        """
        compiling, key = torch.compiler.is_compiling() or torch.jit.is_tracing(), (softmax, return_features)
        memo = None if compiling else getattr(self, "_memo", None)
        if memo is not None and not memo.holds():
            memo = self._memo = None
        if memo is not None and key in memo.runners:
            return memo.runners[key]
        reading = self.read()
        if reading is None:
            return partial(self.call_parts, softmax=softmax)
        runner = FusedRunner(*linked(reading, *key))
        if not compiling and _has_lasting_parameters(reading):
            memo = self._memo = memo or _Memo(Snapshot(self).has_same_objects, {})
            memo.runners[key] = runner
        return runner

    def keep_weights(self) -> None:
        """For `freeze`: from now on its weights are packed only once. Nobody may change it afterwards."""
        reading = self.read()
        if reading and _has_lasting_parameters(reading) and not any(reading.spec.dropout):
            keys = product((False, True) if reading.spec.project_in else (False,), (False, True))
            runners = {key: FrozenStage(*linked(reading, *key)) for key in keys}
            self._memo = _Memo(lambda: True, dict(runners))

    def call_parts(
        self, x: Tensor, mask: Tensor | None, lengths: Lengths | None, softmax: bool, context: Any = None
    ) -> StageOutputs:
        """Calls the projections, and runs the layers one at a time."""
        layers, conv_in, conv_out = self.parts()
        checks.check_sequences("x", x, "B,D,T")
        frame_mask, lengths = checks.checked_padding(x, mask, lengths)
        if conv_in is not None:
            x = probabilities(x, mask, lengths) if softmax else clear_padding(x, lengths)
            x = clear_padding(conv_in(x), lengths)
        for layer in layers:
            x = self.call_layer(layer, x, mask, lengths, context)
        return StageOutputs(None if conv_out is None else apply_padding(conv_out(x), frame_mask, lengths), x)

    def call_layer(
        self, layer: Any, x: Tensor, mask: Tensor | None, lengths: Tensor | None, context: Tensor | None
    ) -> Any:
        if not isinstance(layer, LayerParts):
            return call_with_padding(layer, x, mask, lengths)
        if (reading := read_stage([layer])) is None:
            return _call_layer(layer, x, mask, lengths)
        return functional.stage(x, reading.spec, reading.parameters, mask, lengths=lengths).features


class LayerModule(FusedModule):
    """What all dilated layers share: (B,C,T) in, (B,C,T) out."""

    def layer_parts(self) -> LayerParts:
        raise NotImplementedError

    def parts(self) -> StageParts:
        return StageParts([self.layer_parts()])

    def forward(self, x: Tensor, mask: Tensor | None = None, *, lengths: Lengths | None = None) -> Tensor:
        return as_layer_result(x, self.runner()(x, mask=mask, lengths=lengths).features)

    def settings(self) -> dict[str, Any]:
        return self.layer_parts().settings()


def as_layer_result(x: Tensor, y: Any) -> Tensor:
    """Gives a layer's result `y` the memory layout of `x`, unless replaced parts changed its shape."""
    return y if checks.is_traced(x) or y.shape != x.shape else functional.in_layout_of(x, y)


def _has_lasting_parameters(reading: Reading) -> bool:
    """False in a DataParallel replica or under `functional_call`, whose tensors last for one call."""
    return all(type(tensor) is nn.Parameter for tensor in reading.parameters)


def _call_layer(parts: LayerParts, x: Tensor, mask: Tensor | None, lengths: Tensor | None) -> Tensor:
    mask, _ = checks.checked_padding(x, mask, None)
    if lengths is not None and any(
        getattr(conv, "padding_mode", "zeros") != "zeros" for conv in parts.dilated
    ):
        raise ValueError('lengths needs convolutions with padding_mode="zeros": pass each sequence alone')

    def dilated(x: Tensor) -> list[Tensor]:
        sides = [conv(x)[..., : x.shape[2]] if parts.causal else conv(x) for conv in parts.dilated]
        return [clear_padding(side, lengths) for side in sides]

    y = reference.dilated_layer(parts.options(), clear_padding(x, lengths), dilated, parts.mix, parts.dropout)
    return apply_padding(y, mask, lengths)


def probabilities(logits: Tensor, mask: Tensor | None, lengths: Lengths | None) -> Tensor:
    """What a later stage takes from the stage before it."""
    return apply_padding(logits.softmax(1), *checks.checked_padding(logits, mask, lengths))


def call_with_padding(
    module: nn.Module, x: Tensor, mask: Tensor | None, lengths: Lengths | None, *more_inputs: Any
) -> Any:
    """Passes on only what was given, so that a user's own layer or stage need not take the rest."""
    inputs = (x, *more_inputs) if mask is None else (x, *more_inputs, mask)
    return module(*inputs) if lengths is None else module(*inputs, lengths=lengths)
