"""Runs a causal model on live frames, in constant memory and constant time per frame."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdil import backends, checks, functional
from fastdil.backends import cpu
from fastdil.modules.fusion import FusedModule
from fastdil.modules.models import MultiStageModule, chain, links
from fastdil.modules.reading import Reading, are_untouched
from fastdil.modules.snapshot import Snapshot
from fastdil.spec import Stage, StageOutputs


class Stream:
    """Feeds a causal model its sequences in chunks of any size, with the result of one call on the whole.

    `stream(chunk)` takes (B,D,t) and returns the last stage's (B,K,t). It runs as in eval mode, with no
    gradient, on the weights that the model has at that moment. `reset()` starts new sequences.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        _read_causal(model)
        self.reset()

    def reset(self) -> None:
        """Forgets all frames. The next chunk may have another batch size, dtype or device."""
        self._stages: list[cpu.ChunkedStage | _LayerByLayer] = []
        self._interrupted = False

    def __call__(self, chunk: Tensor) -> Tensor:
        checks.check_sequences("chunk", chunk, "B,D,t")
        if not self._stages:
            self._start(chunk)
        elif not (self._snapshot.has_same_parts() and self._snapshot.has_same_addresses()):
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
        runners = [lambda x, stage=stage, **_: stage(x) for stage in self._stages]
        (*_, logits), features = chain(runners, chunk, None, None, self._pass_features)
        self._interrupted = False
        return features if logits is None else logits

    def _start(self, chunk: Tensor) -> None:
        stages = _read_causal(self.model)
        autocast = torch.is_autocast_enabled(backends.device_type(chunk))
        x = chunk
        for spec, parameters in stages:
            checks.check_stage(spec)
            checks.check_parameters(spec, x, parameters, autocast)
            channels = len(parameters[-1]) + len(parameters[0]) * spec.return_features
            x = chunk.new_empty(0, channels, 0)  # stands for the next stage's input
        dense = all(parameter.is_contiguous() for _, parameters in stages for parameter in parameters)
        native = backends.select(chunk) == "cpu" and dense and not autocast
        kind = cpu.ChunkedStage if native else _LayerByLayer
        self._stages = [kind(spec, parameters, len(chunk), _reaches(spec)) for spec, parameters in stages]
        self._layout, self._pass_features = _layout(chunk), getattr(self.model, "pass_features", False)
        self._signature, self._snapshot = _signature(stages), Snapshot(self.model)

    def _follow_model(self) -> None:
        stages = _read_causal(self.model)
        if _signature(stages) != self._signature:
            raise RuntimeError("the model's shapes, dtype or device changed between chunks: call reset()")
        for stage, (_, parameters) in zip(self._stages, stages, strict=True):
            stage.use(parameters)
        self._snapshot = Snapshot(self.model)


def _layout(chunk: Tensor) -> tuple[Any, ...]:
    return tuple(chunk.shape[:2]), chunk.dtype, chunk.device


def _reaches(spec: Stage) -> list[int]:
    """How many frames back each layer reads."""
    sides = spec.convs_per_layer
    return [spec.anchor * max(spec.dilations[i * sides : (i + 1) * sides]) for i in range(spec.depth)]


def _signature(stages: Sequence[Reading]) -> list[Any]:
    return [(spec, [(p.shape, p.dtype, p.device, p.is_contiguous()) for p in own]) for spec, own in stages]


def _read_causal(model: Any) -> list[Reading]:
    """The model's stages as ops, without dropout."""
    if not isinstance(model, MultiStageModule | FusedModule):
        raise TypeError(
            f"model must be one of fastdil's models, stages or layers, got {type(model).__name__}"
        )
    stages = model.all_stages() if are_untouched([model], MultiStageModule) else [model]
    flags, readings = links(len(stages), getattr(model, "pass_features", False), False), []
    for stage, (softmax, features) in zip(stages, flags, strict=True):
        reading = stage.read() if are_untouched([stage], FusedModule) else None
        if reading is None:
            raise ValueError(
                f"Stream cannot tell what this {type(stage).__name__} needs of earlier frames: it is a "
                "subclass, has no layers, or has hooked, pruned, parametrised or replaced parts. Remove "
                "hooks, and make pruning and parametrisations permanent."
            )
        spec = reading.spec
        if not isinstance(spec, Stage) or (not spec.causal and spec.kernel_size > 1):
            raise ValueError(
                "Stream needs a causal model, but this one reads later frames: build it with causal=True"
            )
        spec = spec._replace(
            causal=True, dropout=(0.0,) * spec.depth, softmax=softmax, return_features=features
        )
        readings.append(reading._replace(spec=spec))
    return readings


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
