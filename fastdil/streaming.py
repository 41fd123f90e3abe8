"""Runs a causal model on live frames, in constant memory and constant time per frame."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from fastdil import backends, checks, chunks, reference, torch_private
from fastdil.backends import cpu
from fastdil.modules.fusion import FusedModule
from fastdil.modules.models import MultiStageModule, chain, links
from fastdil.modules.parts import Reading, are_untouched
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

    def reset(self, sequence: int | None = None) -> None:
        """Forgets all frames, or with `sequence` those of that one in the batch, while the others go on.

        After all are forgotten, the next chunk may have another batch size, dtype or device.
        """
        if sequence is None:
            self._stages: list[cpu.ChunkedStage | chunks.RingStage] = []
            self._interrupted = False
            return
        index = operator.index(sequence)
        if self._stages and not 0 <= index < self._layout[0][0]:
            raise IndexError(f"sequence must be from 0 to {self._layout[0][0] - 1}, got {index}")
        for stage in self._stages:
            for ring in stage.rings:
                ring[index] = 0  # the same as the padding before a first frame

    def __call__(self, chunk: Tensor) -> Tensor:
        if _is_recorded(chunk):
            raise RuntimeError(
                "a Stream cannot be exported, traced or captured, because the graph would lose what it keeps "
                "between chunks: use fastdil.streaming.StreamStep, whose state is an input and an output"
            )
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._feed)(chunk)
        return self._feed(chunk)

    def _feed(self, chunk: Tensor) -> Tensor:
        checks.check_sequences("chunk", chunk, "B,D,t")
        if not self._stages:
            self._start(chunk)
        elif not (self._snapshot.has_same_objects() and self._snapshot.has_same_addresses()):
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
        result = _last_result(self._stages, chunk.resolve_neg(), self._pass_features)
        self._interrupted = False
        return result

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
        with torch.inference_mode(False):  # later chunks may come from outside that mode
            self._stages = [
                cpu.ChunkedStage(spec, parameters, len(chunk), chunks.reaches(spec))
                if native
                else chunks.RingStage(spec, parameters, len(chunk))
                for spec, parameters in stages
            ]
        self._layout, self._pass_features = _layout(chunk), getattr(self.model, "pass_features", False)
        self._signature, self._snapshot = _signature(stages), Snapshot(self.model)

    def _follow_model(self) -> None:
        stages = _read_causal(self.model)
        if _signature(stages) != self._signature:
            raise RuntimeError("the model's shapes, dtype or device changed between chunks: call reset()")
        for stage, (_, parameters) in zip(self._stages, stages, strict=True):
            stage.use(parameters)
        self._snapshot = Snapshot(self.model)


class StreamStep(nn.Module):
    """A stream for export: a pure function in standard operators, which shares the model's parameters.

    `step(chunk, state)` returns the last stage's (B,K,t) and the state for the next chunk.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        stages = _read_causal(model)
        self.specs = [stage.spec for stage in stages]
        self.pass_features = getattr(model, "pass_features", False)
        self.stages: Any = nn.ModuleList(nn.ParameterList(stage.parameters) for stage in stages)

    def initial_state(self, batch: int = 1) -> list[Tensor]:
        """Zeros: one (B,C,reach) tensor for each layer."""
        stages = zip(self.specs, self.stages, strict=True)
        return [zeros for spec, parameters in stages for zeros in chunks.silence(spec, parameters, batch)]

    def forward(self, chunk: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        checks.check_sequences("chunk", chunk, "B,D,t")
        if len(state) != (layers := sum(spec.depth for spec in self.specs)):
            raise ValueError(f"state must hold a tensor for each of the {layers} layers, got {len(state)}")
        tails = [chunks.Tail(inputs) for inputs in state]
        remaining = iter(tails)
        stages = [
            partial(reference.stage, spec, parameters=[*own], histories=[*islice(remaining, spec.depth)])
            for spec, own in zip(self.specs, self.stages, strict=True)
        ]
        return _last_result(stages, chunk, self.pass_features), [tail.inputs for tail in tails]


def _last_result(
    stages: Sequence[Callable[[Tensor], StageOutputs]], x: Tensor, pass_features: bool
) -> Tensor:
    runners = [lambda x, stage=stage, **_: stage(x) for stage in stages]
    logits, features = chain(runners, x, None, None, pass_features)
    return features.contiguous() if logits[-1] is None else logits[-1]


def _is_recorded(chunk: Any) -> bool:
    """Whether the call is being exported, traced, or captured in a CUDA graph."""
    if torch_private.is_exporting() or isinstance(chunk, torch.fx.Proxy):
        return True
    if torch.compiler.is_compiling() or not isinstance(chunk, Tensor):
        return False
    return torch_private.is_under_make_fx() or (chunk.is_cuda and torch.cuda.is_current_stream_capturing())


def _layout(chunk: Tensor) -> tuple[Any, ...]:
    return tuple(chunk.shape[:2]), chunk.dtype, chunk.device


def _signature(stages: Sequence[Reading]) -> list[Any]:
    """What new weights must share with the old ones, for the kept frames to fit them."""
    return [(spec, [(p.shape, p.dtype, p.device, p.is_contiguous()) for p in own]) for spec, own in stages]


def _read_causal(model: Any) -> list[Reading]:
    """The model's stages as ops, without dropout."""
    if not isinstance(model, MultiStageModule | FusedModule):
        raise TypeError(
            f"model must be one of fastdil's models, stages or layers, got {type(model).__name__}"
        )
    stages: list[Any] = [model]
    if isinstance(model, MultiStageModule) and are_untouched([model], MultiStageModule):
        stages = model.all_stages()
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
