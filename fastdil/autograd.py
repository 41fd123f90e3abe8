"""The autograd functions that join each forward operator to its backward one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdil import operators, torch_private
from fastdil.operators import are_plain
from fastdil.spec import (
    AnyStage,
    Kept,
    Loss,
    LossCall,
    ProgramCall,
    StageCall,
    StageOutputs,
    WindowCall,
    table_of,
)


def _refuse_unsupported(plain: bool, incoming: Sequence[Tensor | None]) -> None:
    batched = not (plain or torch.compiler.is_compiling()) and any(
        grad is not None and torch_private.is_batched_gradient(grad) for grad in incoming
    )
    if torch.is_grad_enabled() or batched:
        raise RuntimeError(
            "fastdil's kernels give one first-order gradient at a time: for create_graph=True or "
            'is_grads_batched=True, run the forward pass under fastdil.use_backend("reference")'
        )


def _named_outputs(stage: AnyStage, tensors: Sequence[Tensor | None]) -> StageOutputs:
    if not stage.project_out:
        return StageOutputs(None, tensors[0])
    return StageOutputs(tensors[0], tensors[1] if stage.return_features else None)


def _dense(tensors: Sequence[Any]) -> list[Any]:
    """A saved-tensor hook may hand back other strides than the kernels were promised."""
    return [tensor if tensor is None else tensor.contiguous() for tensor in tensors]


class _FusedStage(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        settings: tuple[str, bool, AnyStage, torch.dtype, str],
        mask: Tensor | None,
        lengths: Tensor | None,
        seed: Tensor | None,
        x: Tensor,
        context: Tensor | None,
        *parameters: Tensor,
    ) -> tuple[Tensor, ...]:
        backend, plain, stage, dtype, precision = ctx.settings = settings
        call = StageCall(stage, x, parameters, mask, lengths, seed, dtype, precision, context)
        outputs, saved = operators.stage_forward(plain, call, backend, True)
        ctx.save_for_backward(x, context, mask, lengths, seed, *parameters, *saved)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        backend, plain, stage, dtype, precision = ctx.settings
        plain = plain and are_plain(incoming)
        _refuse_unsupported(plain, incoming)
        x_wanted, context_wanted, *wanted = ctx.needs_input_grad[4:]
        if incoming[0] is None and incoming[-1] is None:
            return (None,) * (6 + len(wanted))
        x, context, *rest = ctx.saved_tensors
        mask, lengths, seed, *rest = _dense(rest)
        parameters, saved = rest[: len(wanted)], rest[len(wanted) :]
        if incoming[0] is None and (unused := table_of(stage, parameters).output) is not None:
            wanted[unused.weight] = wanted[unused.bias] = False  # zeros would let weight decay move it
        call = StageCall(stage, x, parameters, mask, lengths, seed, dtype, precision, context)
        found = operators.stage_backward(
            plain, call, backend, saved, *_named_outputs(stage, incoming), x_wanted, context_wanted, wanted
        )
        split = torch_private.split_untracked if plain else torch_private.split_like
        grads: Sequence[Tensor | None] = split(found[-1], parameters) if any(wanted) else parameters
        if not all(wanted):
            grads = [grad if keep else None for grad, keep in zip(grads, wanted, strict=True)]
        inputs = found[0] if x_wanted else None, found[x_wanted] if context_wanted else None
        return None, None, None, None, *inputs, *grads


class _FusedWindow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, plain: bool, *fields: Any) -> Tensor:
        result, normalisers = operators.window_forward(plain, WindowCall(*fields), backend)
        ctx.window, *tensors, ctx.precision = fields
        ctx.backend = backend
        ctx.save_for_backward(*tensors, result, normalisers)
        return result

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *rest = ctx.saved_tensors
        mask, lengths, result, normalisers = _dense(rest)
        call = WindowCall(ctx.window, query, key, value, mask, lengths, ctx.precision)
        plain = are_plain((incoming, *call[1:-1]))
        _refuse_unsupported(plain, (incoming,))
        grads = operators.window_backward(plain, call, ctx.backend, result, normalisers, incoming)
        return None, None, None, *grads, None, None, None


class _FusedProgram(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: Any, lengths: Tensor | None, seed: Tensor | None, *tensors: Tensor
    ) -> Any:
        plain, program, count, wanted, (dtype, _), precision = ctx.settings = settings
        call = ProgramCall(program, tensors[:count], tensors[count:], lengths, seed, dtype, precision)
        *outputs, saved = operators.program_forward(plain, call, wanted)
        ctx.save_for_backward(lengths, saved, *tensors[count:])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        plain, program, count, wanted, (_, dtype), precision = ctx.settings
        plain = plain and are_plain(incoming)
        _refuse_unsupported(plain, incoming)
        lengths, saved, *parameters = _dense(ctx.saved_tensors)
        call = ProgramCall(program, incoming, parameters, lengths, None, dtype, precision)
        *found, flat = operators.program_backward(plain, call, wanted, saved)
        inputs = [found.pop(0) if keep else None for keep in wanted[:count]]
        pieces = (torch_private.split_untracked if plain else torch_private.split_like)(flat, parameters)
        grads = [piece if keep else None for piece, keep in zip(pieces, wanted[count:], strict=True)]
        return None, None, None, *inputs, *grads


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, plain: bool, spec: Loss, *tensors: Any) -> Tensor:
        loss, scales = operators.loss_forward(plain, LossCall(spec, *tensors), backend)
        ctx.backend, ctx.spec = backend, spec
        ctx.save_for_backward(*tensors, scales)
        return loss

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        logits, *rest = ctx.saved_tensors
        *constants, scales = _dense(rest)
        call = LossCall(ctx.spec, logits, *constants)
        plain = are_plain((incoming, *call[1:]))
        _refuse_unsupported(plain, (incoming,))
        grad = operators.loss_backward(plain, call, ctx.backend, scales, incoming)
        return None, None, None, grad, None, None, None, None


def _watch_gradient(result: Tensor) -> Tensor:
    if result.requires_grad:
        result.register_hook(lambda grad: _refuse_unsupported(True, ()))
    return result.view_as(result)


_watched = operators.opaque_to_dynamo("first_order_only(Tensor(a) result) -> Tensor(a)", _watch_gradient)


def _first_order_only(result: Tensor) -> Tensor:
    """Dynamo traces a backward pass once, with gradients off, so that pass cannot see create_graph=True."""
    return _watched(result) if torch.compiler.is_compiling() else result


def stage(backend: str, call: StageCall) -> StageOutputs:
    spec, x, parameters, mask, lengths, seed, dtype, precision, context = call
    plain = are_plain((x, mask, lengths, context), parameters)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, context, *parameters)):
        apply = torch_private.direct_apply(_FusedStage) if plain else _FusedStage.apply
        outputs = apply(
            (backend, plain, spec, dtype, precision), mask, lengths, seed, x, context, *parameters
        )
        outputs = outputs if plain else [_first_order_only(output) for output in outputs]
    else:
        outputs, _ = operators.stage_forward(plain, call, backend, False)
    return _named_outputs(spec, outputs)


def window_attention(backend: str, call: WindowCall) -> Tensor:
    return _first_order_only(_FusedWindow.apply(backend, are_plain(call[1:-1]), *call))


def program(call: ProgramCall, kept: Kept | None) -> list[Tensor]:
    steps, inputs, parameters, lengths, seed, dtype, precision = call
    plain, tensors = are_plain((*inputs, lengths), parameters), (*inputs, *parameters)
    wanted = [tensor.requires_grad for tensor in tensors] if torch.is_grad_enabled() else []
    if not any(wanted):
        return operators.program_forward(plain, call, [], *[kept] * plain)[:-1]
    dtypes = dtype, torch.promote_types(inputs[0].dtype, inputs[-1].dtype)  # of the results of each pass
    apply = torch_private.direct_apply(_FusedProgram) if plain else _FusedProgram.apply
    outputs = apply((plain, steps, len(inputs), wanted, dtypes, precision), lengths, seed, *tensors)
    return [_first_order_only(output) for output in outputs]


def loss(backend: str, call: LossCall) -> Tensor:
    if are_plain(call[1:]):
        return torch_private.direct_apply(_FusedLoss)(backend, True, *call)
    return _first_order_only(_FusedLoss.apply(backend, False, *call))
