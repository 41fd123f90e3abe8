"""Runs a causal model on live frames, in constant memory and constant time per frame."""

from collections.abc import Sequence
from itertools import chain, islice, repeat
from operator import contains
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdil import backends, checks, functional
from fastdil.backends import cpu
from fastdil.modules.fusion import are_untouched, describe, has_global_hooks
from fastdil.modules.layers import DilatedResidualLayer, DualDilatedLayer
from fastdil.modules.models import MS_TCN2, MultiStageModel
from fastdil.modules.stages import STAGE_KINDS
from fastdil.spec import Stage, StageOutputs

_MODELS = (MultiStageModel, MS_TCN2)
_LAYERS = (DilatedResidualLayer, DualDilatedLayer)


class Stream:
    """Feeds a causal model its sequences in chunks of any size, with the result of one call on the whole.

    `stream(chunk)` takes (B,D,t) and returns the last stage's (B,K,t). It runs as in eval mode, with no
    gradient, on the weights that the model has at that moment. `reset()` starts new sequences.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._plan = _Plan(model)
        self.reset()

    def reset(self) -> None:
        """Forgets all frames. The next chunk may have another batch size, dtype or device."""
        self._stages: list[cpu.ChunkedStage | _LayerByLayer] = []
        self._interrupted = False

    def __call__(self, chunk: Tensor) -> Tensor:
        checks.check_sequences("chunk", chunk, "B,D,t")
        if not self._stages:
            self._start(chunk)
        elif not self._plan.is_current():
            self._follow_model()
        if _layout(chunk) != self._layout:
            raise ValueError(
                f"until reset(), chunk must have the first one's (B,D), dtype and device {self._layout}, "
                f"got {_layout(chunk)}"
            )
        # An interrupted chunk has reached only some layers, so it must not be followed by another.
        if self._interrupted:
            raise RuntimeError("the last chunk did not finish: call reset()")
        self._interrupted = True
        logits, features = self._stages[0](chunk)
        for stage in self._stages[1:]:
            assert logits is not None
            logits, features = stage(
                logits if features is None else torch.cat([logits.softmax(1), features], 1)
            )
        self._interrupted = False
        result = features if logits is None else logits
        assert result is not None
        return result

    def _start(self, chunk: Tensor) -> None:
        plan = self._plan = _Plan(self.model)
        autocast = torch.is_autocast_enabled(backends.device_type(chunk))
        x = chunk
        for spec, parameters in plan.stages:
            checks.check_stage(spec)
            checks.check_parameters(spec, x, parameters, autocast)
            channels = len(parameters[-1]) + len(parameters[0]) * spec.return_features
            x = chunk.new_empty(0, channels, 0)  # stands for the next stage's input
        dense = all(parameter.is_contiguous() for _, parameters in plan.stages for parameter in parameters)
        native = backends.select(chunk) == "cpu" and dense and not autocast
        kind = cpu.ChunkedStage if native else _LayerByLayer
        self._stages = [
            kind(spec, parameters, len(chunk), _reaches(spec)) for spec, parameters in plan.stages
        ]
        self._layout = _layout(chunk)

    def _follow_model(self) -> None:
        plan = _Plan(self.model)
        if plan.signature != self._plan.signature:
            raise RuntimeError("the model's shapes, dtype or device changed between chunks: call reset()")
        for stage, (_, parameters) in zip(self._stages, plan.stages, strict=True):
            stage.use(parameters)
        self._plan = plan


def _layout(chunk: Tensor) -> tuple[Any, ...]:
    return tuple(chunk.shape[:2]), chunk.dtype, chunk.device


def _reaches(spec: Stage) -> list[int]:
    """How many frames back each layer reads."""
    sides = spec.convs_per_layer
    return [spec.anchor * max(spec.dilations[i * sides : (i + 1) * sides]) for i in range(spec.depth)]


class _PlannedStage(NamedTuple):
    spec: Stage
    parameters: list[Tensor]


class _Plan:
    """A model as a list of ops. Reading one takes longer than a frame, so it is kept while it is current."""

    def __init__(self, model: Any) -> None:
        if not isinstance(model, _MODELS + STAGE_KINDS + _LAYERS):
            raise TypeError(
                f"model must be one of fastdil's models, stages or layers, got {type(model).__name__}"
            )
        self.stages = _read_model(model) if isinstance(model, _MODELS) else [_read_stage(model)]
        self.signature = [
            (spec, [(p.shape, p.dtype, p.device, p.is_contiguous()) for p in parameters])
            for spec, parameters in self.stages
        ]
        modules = list(model.modules())
        self._hooks = [hooks for m in modules for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        self._attributes = [m.__dict__ for m in modules]
        self._children = [m._modules for m in modules if m._modules]
        self._parameters: list[Any] = [m._parameters for m in modules if m._parameters]
        self._known_children = [children.copy() for children in self._children]
        self._known_addresses = self._addresses()

    def is_current(self) -> bool:
        return (
            not (any(self._hooks) or has_global_hooks())
            and not any(map(contains, self._attributes, repeat("forward")))
            and self._children == self._known_children
            and self._addresses() == self._known_addresses
        )

    def _addresses(self) -> list[int]:
        try:
            return list(map(Tensor.data_ptr, chain.from_iterable(map(dict.values, self._parameters))))
        except TypeError:  # a parameter is None
            return [0 if p is None else p.data_ptr() for own in self._parameters for p in own.values()]


def _read_model(model: Any) -> list[_PlannedStage]:
    if not are_untouched([model], *_MODELS):
        raise _altered(model)
    stages, passes = [_read_stage(stage) for stage in model.all_stages()], model.pass_features
    return [
        _PlannedStage(
            spec._replace(
                softmax=index > 0 and not passes, return_features=passes and index < len(stages) - 1
            ),
            parameters,
        )
        for index, (spec, parameters) in enumerate(stages)
    ]


def _read_stage(module: Any) -> _PlannedStage:
    fused = None
    if are_untouched([module], *_LAYERS):
        fused = describe([module.parts()])
    elif are_untouched([module], *STAGE_KINDS):
        fused = describe(module.layer_parts() or [], module.projections())
    if fused is None:
        raise _altered(module)
    spec, parameters = fused
    if not spec.causal and spec.kernel_size > 1:
        raise ValueError(
            "Stream needs a causal model, but this one reads later frames: build it with causal=True"
        )
    return _PlannedStage(spec._replace(causal=True, dropout=[0.0] * spec.depth), parameters)


def _altered(module: nn.Module) -> ValueError:
    return ValueError(
        f"Stream cannot tell what this {type(module).__name__} needs of earlier frames: it is a subclass, "
        "has no layers, or has hooked, pruned, parametrised or replaced parts. Remove hooks, and make "
        "pruning and parametrisations permanent."
    )


class _LayerByLayer:
    """cpu.ChunkedStage for any device and dtype: runs each layer on its last inputs and the chunk."""

    def __init__(
        self, stage: Stage, parameters: Sequence[Tensor], batch: int, reaches: Sequence[int]
    ) -> None:
        self.stage, self._reaches = stage, reaches
        self._histories: list[Tensor | None] = [None] * stage.depth
        self.use(parameters)

    def use(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = [parameter.detach() for parameter in parameters]

    def __call__(self, x: Tensor) -> StageOutputs:
        stage, sides, rest = self.stage, self.stage.convs_per_layer, iter(self._parameters)
        x = x.detach().softmax(1) if stage.softmax else x.detach()
        if stage.project_in:
            x = F.conv1d(x, next(rest), next(rest))
        for index, (history, reach) in enumerate(zip(self._histories, self._reaches, strict=True)):
            known = F.pad(x, (reach, 0)) if history is None else torch.cat([history, x], 2)
            self._histories[index] = known[..., x.shape[2] :].clone()
            layer = Stage(
                stage.form, stage.dilations[index * sides :][:sides], [0.0], stage.kernel_size, True
            )
            features = functional.stage(known, layer, list(islice(rest, 2 * sides + 2))).features
            assert features is not None
            x = features[..., reach:]
        if not stage.project_out:
            return StageOutputs(None, x.contiguous())
        return StageOutputs(F.conv1d(x, next(rest), next(rest)), x if stage.return_features else None)
