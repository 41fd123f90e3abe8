"""Tries the Triton kernels on a small case, before a process trusts them with a kind of call.

Tests on another machine cannot show a fault of this compiler, launcher or chip. The small case differs from
the call only in what no kernel is compiled for, so it runs the very kernels that the call will.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from operator import index
from typing import Any

import torch
from torch import Tensor

from fastdil import autograd, backends, reference, torch_private
from fastdil.spec import AttentionStage, Loss, LossCall, Stage, StageCall, WindowCall, parameter_table

DEVICE_TYPE = "cuda"
_FRAMES, _LENGTHS = 131, (131, 37)  # these give whole tiles, partial tiles and a tile of nothing but padding
# Relative errors. Rounding stays several times below these, and a wrong index lands far above them.
_BOUNDS = {"float32": 2e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 8e-2}
_NORM_MAGNIFIES = 5  # the rounding in the gradients of an attention stage
_OPS: dict[type, Any] = {
    StageCall: (autograd.stage, lambda call: reference.stage(*[*call[:5], call.context])),
    WindowCall: (autograd.window_attention, lambda call: reference.window_attention(*call[:-1])),
    LossCall: (autograd.loss, lambda call: reference.loss(*call)),
}
_passed: set[Any] = set()
_failures: dict[Any, str] = {}  # by device and spec, so that a checkpointed call runs again as it first did


def passes(backend: str, call: Any) -> bool:
    """Whether `backend` may run `call`. If not, the caller runs the reference."""
    if backend != "triton" or backends.device_type(call[1]) != DEVICE_TYPE:
        return True
    falls_back, kinds = backends.chosen() == "auto", (type(call), type(call[0]))
    reason = _refusal(falls_back, call[1].device, kinds, _plain_spec(call[0]), *map(_describe, call[1:]))
    if reason is not None and not falls_back:
        raise RuntimeError(f"the 'triton' back end cannot serve this call: {reason}")
    return reason is None


def _plain_spec(spec: Any) -> tuple[Any, ...]:
    """Its fields, without symbolic numbers and without the rates that may change at every step."""
    if isinstance(spec, Loss):
        return 1.0 if spec.smoothing else 0.0, 2.0, spec.kl, spec.detach_previous
    if hasattr(spec, "dropout"):
        spec = spec._replace(dilations=tuple(map(index, spec.dilations)), dropout=(0.0,) * len(spec.dropout))
    return tuple([1.0 if isinstance(x, float) else index(x) if isinstance(x, int) else x for x in spec])


def _describe(field: Any) -> Any:
    """All that the kernels are compiled for, of a tensor or of a stage's parameters."""
    wants = torch.is_grad_enabled()
    if isinstance(field, Tensor):
        if field.dim() < 3:
            return field.dtype, 0, "", False
        layout = "" if field.stride(-1) == 1 or field.stride(-2) != 1 or field.shape[-1] == 1 else "mT"
        return field.dtype, index(field.shape[-2]), layout, wants and field.requires_grad
    if isinstance(field, list | tuple):
        sizes = index(field[0].shape[1]), index(field[0].shape[0]), index(field[-1].shape[0])
        return field[0].dtype, sizes, "", tuple([wants and one.requires_grad for one in field])
    return field


@torch_private.constant_when_compiled
def _refusal(falls_back: bool, device: torch.device, kinds: Any, spec: Any, *fields: Any) -> str | None:
    reason, kind = _failures.get((device, spec)), (device, spec, fields)
    if reason is None and kind not in _passed:
        if (
            torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        ):  # the trial would spoil it
            reason = "its kernels must run once before a CUDA graph captures them"
        elif reason := _failure(device, kinds[0](kinds[1](*spec), *fields)):
            _failures[device, spec] = reason
        else:
            _passed.add(kind)
    if reason is not None and falls_back:
        backends.warn_once(f"fastdil runs a call in plain PyTorch, not on its 'triton' back end: {reason}")
    return reason


def _failure(device: torch.device, kind: Any) -> str | None:
    """It runs in a new thread, which has none of the caller's modes, such as autocast or no_grad."""
    with ExitStack() as stack:
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(0)
        try:
            errors = stack.enter_context(ThreadPoolExecutor(1)).submit(_errors, device, kind).result()
        except torch.OutOfMemoryError:
            raise  # which says nothing of the kernels
        except Exception as error:
            return f"its kernels failed on a small case with {type(error).__name__}: {error}"
    formats = [field[0] if isinstance(field, tuple) else field for field in kind[1:]]
    bound = max(_BOUNDS.get(str(one).removeprefix("torch."), 0) for one in formats)
    name = next((name for name, error in errors.items() if not error <= bound), None)
    return name and f"on a small case, {name} of its {type(kind[0]).__name__} kernels is wrong"


def _errors(device: torch.device, kind: Any) -> dict[str, float]:
    """Each tensor's error. Gradients come from a second case, in which rounding can flip no ReLU."""
    run_kernels, run_reference = _OPS[type(kind)]
    errors, scale, attends = {}, 0.0, isinstance(kind[0], AttentionStage)
    for is_steady in (False, True):
        (call, inputs), (exact, exact_inputs) = (_small_call(kind, is_steady, on) for on in (device, None))
        outputs, expected = _named(run_kernels("triton", call)), _named(run_reference(exact))
        if is_steady:
            outputs, expected = _gradients(outputs, inputs), _gradients(expected, exact_inputs)
        for name, tensor in expected.items():
            # A bias's gradient may cancel to zero, as a key's does, so its weight's gives the scale.
            scale = max(_size(tensor), scale * (tensor.dim() == 1), 0.1 if type(kind) is WindowCall else 1e-6)
            if name in outputs:
                errors[name] = (
                    _size(outputs[name].cpu() - tensor)
                    / scale
                    / (_NORM_MAGNIFIES if is_steady and attends else 1)
                )
        if not inputs:
            break
    return errors


def _named(outputs: Any) -> dict[str, Tensor]:
    named = {"result": outputs} if isinstance(outputs, Tensor) else outputs._asdict()
    return {f"the {name}": tensor for name, tensor in named.items() if tensor is not None}


def _gradients(outputs: dict[str, Tensor], inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    incoming = [_random(torch.Generator().manual_seed(1), *one.shape).to(one) for one in outputs.values()]
    with torch.autograd.set_multithreading_enabled(False):  # autograd's own thread may be waiting for us
        grads = torch.autograd.grad(list(outputs.values()), list(inputs.values()), incoming)
    return {f"the gradient of {name}": grad for name, grad in zip(inputs, grads, strict=True)}


def _size(tensor: Tensor) -> float:
    return float(tensor.detach().square().mean().sqrt())


def _random(generator: torch.Generator, *shape: int, scale: float = 1.0) -> Tensor:
    """In float64, but exact in every format of the kernels."""
    return (torch.randn(shape, generator=generator, dtype=torch.float32) * scale).bfloat16().double()


def _small_call(kind: Any, is_steady: bool, device: torch.device | None) -> tuple[Any, dict[str, Tensor]]:
    """A call and its inputs that want a gradient. Without a device it is the reference's, in float64."""
    spec, generator, inputs = kind[0], torch.Generator().manual_seed(0), {}
    if hasattr(spec, "dilations"):  # short enough to reach other frames, and aligned to tiles as before
        spec = spec._replace(dilations=[3 + d % 7 if d % 32 else math.gcd(d, 64) for d in spec.dilations])

    def placed(name: str, values: Tensor, dtype: torch.dtype, wants: bool) -> Tensor:
        tensor = values if device is None else values.to(device, dtype)
        if wants or (device is None and name.startswith("parameter")):
            inputs[name] = tensor.requires_grad_()
        return tensor

    def field(name: str, dtype: torch.dtype, size: Any, layout: str, wants: Any) -> Any:
        if name == "parameters":
            weights = enumerate(_parameters(spec, size, is_steady, generator))
            return [placed(f"parameter {i}", values, dtype, wants[i]) for i, values in weights]
        if name in ("lengths", "seed"):
            values = torch.tensor(_LENGTHS[: 1 if name == "seed" else 2])
        elif name == "target":  # each class, and a label that is ignored
            values = torch.randint(kind.logits[1], (2, _FRAMES), generator=generator)
            values[:, ::9] = spec.ignore_index
        elif name in ("mask", "weight"):
            shape = (2, _FRAMES) if name == "mask" else (kind.logits[1],)
            values = _random(generator, *shape).add(1.5).clamp(0, 1)
        else:
            values = _random(generator, *(2, 2) if name == "logits" else (2,), size, _FRAMES)
        return placed(name, values.mT.contiguous().mT if layout else values, dtype, wants)

    fields = [field(name, *like) if type(like) is tuple else like for name, like in kind._asdict().items()]
    return type(kind)(spec, *fields[1:]), inputs


def _parameters(spec: Any, sizes: Any, is_steady: bool, generator: torch.Generator) -> list[Tensor]:
    """If `is_steady`, a large bias beside small weights holds each ReLU on or off."""
    parameters, depth = [], len(spec.dropout)
    gated = ("mix",) if isinstance(spec, Stage) and spec.form == "official" else ("dilated", "value")
    for role, outputs, inputs, taps, *_ in parameter_table(spec, *sizes).convs:
        gain = (1 / depth if is_steady else depth**-0.5) if role == "mix" else 1.0  # keeps the stream's size
        bias = _random(generator, outputs, scale=gain / 3)
        if is_steady and role in gated:
            signs = torch.where(torch.arange(outputs) % 4 == 3, -gain, gain)
            gain, bias = gain / 6, signs.bfloat16().double()
        gain *= inputs / 2 if role == "input" and spec.softmax else 1
        parameters += [_random(generator, outputs, inputs, taps, scale=gain / math.sqrt(inputs * taps)), bias]
    return parameters
