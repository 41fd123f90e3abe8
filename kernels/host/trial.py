"""Tries the attention kernels on a small case, before a process trusts them with a kind of call.

They have been tested in Triton's interpreter, which cannot show a fault of the compiler or of the chip.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdil import reference
from fastdil.kernels.host import attention_shapes, attention_stage, windows
from fastdil.spec import (
    AttentionStage,
    StageCall,
    StageGradients,
    StageOutputs,
    Window,
    WindowCall,
    parameter_table,
)

_SEQUENCES, _FRAMES = 2, 75  # two tiles each, of which the second is partial
_WINDOWS = (4, 64)  # one for each compiled form of attention
# Relative error in norm. Rounding stays several times below these, and a wrong index far above.
_BOUNDS = {torch.float32: 2e-2, torch.float16: 2e-2, torch.bfloat16: 2e-1}

Results = dict[str, Tensor]
verdicts: dict[tuple[Any, ...], str | None] = {}


class Kind(NamedTuple):
    """What a call's kernels are compiled for. The trial shares it, so that it runs those very kernels."""

    device: torch.device
    dtype: torch.dtype
    precision: str
    width: int  # 0 for `window_attention` alone
    key_width: int
    value_width: int
    has_context: bool
    has_mask: bool
    has_lengths: bool


class _Case:
    def __init__(self, kind: Kind) -> None:
        self.kind, self.generator = kind, torch.Generator().manual_seed(0)
        mask = torch.rand(_SEQUENCES, _FRAMES, generator=self.generator, dtype=torch.float32) < 0.9
        lengths = torch.tensor([_FRAMES, _FRAMES // 2])
        self.padding = mask.float() if kind.has_mask else None, lengths if kind.has_lengths else None

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        """In float64 on the CPU, but exact in the kernels' dtype."""
        values = torch.randn(shape, generator=self.generator, dtype=torch.float64) * scale
        return values.to(self.kind.dtype).double().requires_grad_()

    def frames(self, channels: int) -> Tensor:
        return self.random(_SEQUENCES, channels, _FRAMES)

    def moved(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.kind.device, self.kind.dtype)

    def blank(self, like: Tensor) -> Tensor:
        return torch.full_like(self.moved(like), math.nan, memory_format=torch.contiguous_format)

    def moved_padding(self) -> list[Tensor | None]:
        return [None if tensor is None else tensor.to(self.kind.device) for tensor in self.padding]

    def window(self, size: int) -> tuple[Results, Results]:
        """What the kernels give, and what they should."""
        kind, window = self.kind, Window(size, "official")
        query, key, value = map(self.frames, (kind.key_width, kind.key_width, kind.value_width))
        result, incoming = (
            reference.window_attention(window, query, key, value, *self.padding),
            self.frames(kind.value_width),
        )
        grads = torch.autograd.grad(result, (query, key, value), incoming)
        expected = dict(
            zip(("result", "query gradient", "key gradient", "value gradient"), (result, *grads), strict=True)
        )

        actual = {name: self.blank(tensor) for name, tensor in expected.items()}
        result, *blank_grads = actual.values()
        mask, lengths = self.moved_padding()
        call = WindowCall(
            window, self.moved(query), self.moved(key), self.moved(value), mask, lengths, kind.precision
        )
        normalisers = result.new_empty((_SEQUENCES * _FRAMES, 2), dtype=torch.float32)
        windows.forward(call, result, normalisers)
        windows.backward(call, result, normalisers, self.moved(incoming), blank_grads)
        return actual, expected

    def parameters(self, stage: AttentionStage) -> list[Tensor]:
        """Large biases hold each ReLU on or off, so that rounding flips none."""
        parameters = []
        for conv in parameter_table(stage, *[self.kind.width] * 3).convs:
            is_gated, fan_in = conv.role in ("dilated", "value"), conv.inputs * conv.taps
            scale = fan_in**-0.5 / (3 if conv.role == "mix" else 1)
            bias = self.random(conv.outputs, scale=0.3).detach()
            if is_gated:
                bias = torch.where(torch.arange(conv.outputs) % 4 == 3, -1.0, 1.0).double()
            parameters += [
                self.random(conv.outputs, conv.inputs, conv.taps, scale=scale / (6 if is_gated else 1)),
                bias.requires_grad_(),
            ]
        return parameters

    def stage(self) -> tuple[Results, Results]:
        kind = self.kind
        stage = AttentionStage("official", _WINDOWS, (0.0, 0.0), kind.key_width, kind.value_width)
        parameters, incoming = self.parameters(stage), self.frames(kind.width)
        inputs = {name: self.frames(kind.width) for name in ("x", "context")[: 1 + kind.has_context]}
        features = reference.stage(
            stage, inputs["x"], parameters, *self.padding, inputs.get("context")
        ).features
        assert features is not None
        grads = torch.autograd.grad(features, [*inputs.values(), *parameters], incoming)
        expected = {f"{name} gradient": grad for name, grad in zip(inputs, grads, strict=False)}
        expected |= {"result": features, "flat": torch.cat([grad.flatten() for grad in grads[len(inputs) :]])}

        actual = {name: self.blank(tensor) for name, tensor in expected.items()}
        mask, lengths = self.moved_padding()
        context = self.moved(inputs["context"]) if kind.has_context else None
        seed = torch.zeros(1, dtype=torch.int64, device=kind.device)  # compiles the dropout, which keeps all
        moved = [self.moved(parameter) for parameter in parameters]
        call = StageCall(
            stage, self.moved(inputs["x"]), moved, mask, lengths, seed, kind.dtype, kind.precision, context
        )
        shape = attention_shapes.shape_of(call)
        saved = attention_shapes.allocate(shape, call.x, save=True)
        attention_stage.forward(call, StageOutputs(None, actual["result"]), saved, None)
        wanted = [True] * len(moved)
        blank_grads = StageGradients(
            actual["x gradient"], actual["flat"], wanted, actual.get("context gradient")
        )
        attention_stage.backward(call, saved, StageOutputs(None, self.moved(incoming)), blank_grads)
        for results in (actual, expected):
            flat = results.pop("flat")
            for convs in zip(*shape.table.layers, strict=True):
                results[f"{convs[0].role} gradient"] = torch.cat(
                    [flat[conv.offset : conv.end] for conv in convs]
                )
        return actual, expected


def _first_difference(kind: Kind) -> str | None:
    case = _Case(kind)
    for actual, expected in [case.stage()] if kind.width else map(case.window, _WINDOWS):
        for name, exact in expected.items():
            exact = exact.detach()
            error = float((actual[name].cpu().double() - exact).norm() / exact.norm().clamp(min=1e-30))
            if not error <= _BOUNDS[kind.dtype]:
                return f"on a small case the {name} of its attention kernels is off by {error:.2g}"
    return None


def _failure(kind: Kind) -> str | None:
    """What went wrong, or None.

    A new thread has none of the caller's modes: autocast, no_grad, tracing, checkpointing, a default device.
    """
    with ExitStack() as stack:
        if kind.device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):  # to set it warns
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(0)
        try:
            return stack.enter_context(ThreadPoolExecutor(1)).submit(_first_difference, kind).result()
        except torch.OutOfMemoryError:
            raise  # says nothing of the kernels
        except Exception as error:
            return f"its attention kernels failed on a small case with {type(error).__name__}: {error}"


def is_needed(device: torch.device) -> bool:
    return device.type == "cuda"


def is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def refusal(fields: tuple[Any, ...]) -> str | None:
    """The verdict on a Kind, which is reached once for each of torch's TF32 settings."""
    kind = Kind._make(fields)
    if not is_needed(kind.device):
        return None
    key = (kind, kind.precision)
    if key not in verdicts:
        if is_capturing(kind.device):  # waiting for the trial's results would spoil the capture
            return "its attention kernels must run once before a CUDA graph captures them"
        verdicts[key] = _failure(kind)
    return verdicts[key]
