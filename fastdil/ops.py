"""The back ends as `torch.library` operators, and their autograd functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdil import backends, checks
from fastdil.spec import Loss, LossCall, Stage, StageCall, StageGradients, StageOutputs

# A schema has no structs, so a call travels as its fields, with its spec's fields last.
_STAGE_CALL = (
    "Tensor x, Tensor[] parameters, Tensor? mask, Tensor? lengths, Tensor? seed, ScalarType dtype, "
    "str form, int[] dilations, float[] dropout, int kernel_size, bool causal, bool replicate, "
    "bool softmax, bool project_in, bool project_out, bool return_features"
)
_LOSS_CALL = (
    "Tensor logits, Tensor? target, Tensor? weight, Tensor? mask, Tensor? lengths, "
    "float smoothing, float tau, bool kl, bool detach_previous, int ignore_index"
)
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_library = torch.library.Library("fastdil", "DEF")


def _fields(call: StageCall | LossCall) -> tuple[Any, ...]:
    return (*call[1:], *call[0])


def _stage_call(fields: Sequence[Any]) -> StageCall:
    return StageCall(Stage(*fields[6:]), *fields[:6])


def _loss_call(fields: Sequence[Any]) -> LossCall:
    return LossCall(Loss(*fields[5:]), *fields[:5])


def _named_outputs(stage: Stage, tensors: Sequence[Tensor | None]) -> StageOutputs:
    if not stage.project_out:
        return StageOutputs(None, tensors[0])
    return StageOutputs(tensors[0], tensors[1] if stage.return_features else None)


# Each operator allocates its results, and fills them unless it is being traced.


def _stage_forward(run: bool, backend: str, save: bool, *fields: Any) -> tuple[list[Tensor], list[Tensor]]:
    call, kernels = _stage_call(fields), backends.load(backend)
    stage, (batch, _, frames) = call.stage, call.x.shape
    channels = [call.parameters[-1].shape[0]] if stage.project_out else []
    if stage.return_features or not stage.project_out:
        channels.append(call.width)
    outputs = [call.x.new_empty((batch, count, frames), dtype=call.dtype) for count in channels]
    saved = kernels.allocate_saved(call) if save else []
    if run:
        checks.check_length_values(call.lengths, frames)
        kernels.stage_forward(call, _named_outputs(stage, outputs), saved)
    return outputs, saved


def _stage_backward(
    run: bool,
    backend: str,
    saved: list[Tensor],
    grad_logits: Tensor | None,
    grad_features: Tensor | None,
    x_wanted: bool,
    wanted: list[bool],
    *fields: Any,
) -> tuple[Tensor, Tensor]:
    call, any_wanted = _stage_call(fields), any(wanted)
    grad_x = call.x.new_empty(call.x.shape if x_wanted else (0,))
    flat = call.parameters[0].new_empty(sum(map(Tensor.numel, call.parameters)) if any_wanted else 0)
    if run:
        grads = StageGradients(grad_x if x_wanted else None, flat if any_wanted else None, wanted)
        backends.load(backend).stage_backward(call, saved, StageOutputs(grad_logits, grad_features), grads)
    return grad_x, flat


def _loss_forward(run: bool, backend: str, *fields: Any) -> tuple[Tensor, Tensor]:
    call = _loss_call(fields)
    loss = call.logits.new_empty((), dtype=torch.float32)
    scales = call.logits.new_empty(2, dtype=torch.float32)
    if run:
        _, _, classes, frames = call.logits.shape
        checks.check_length_values(call.lengths, frames)
        checks.check_label_values(call.target, classes, call.loss.ignore_index, call.lengths)
        backends.load(backend).loss_forward(call, loss, scales)
    return loss, scales


def _loss_backward(run: bool, backend: str, scales: Tensor, incoming: Tensor, *fields: Any) -> Tensor:
    call = _loss_call(fields)
    grad = call.logits.new_empty(call.logits.shape)
    if run:
        backends.load(backend).loss_backward(call, scales, incoming, grad)
    return grad


def _define(body: Any, arguments: str, results: str) -> Any:
    name = body.__name__.lstrip("_")
    # The kernels index raw memory, so the compiler must hand over the strides that it traced.
    _library.define(f"{name}(str backend, {arguments}) -> {results}", tags=[torch.Tag.needs_exact_strides])
    _library.impl(name, lambda *args: body(True, *args), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastdil::{name}", lambda *args: body(False, *args), lib=_library)
    operator = getattr(torch.ops.fastdil, name).default

    def call(tensors: Sequence[Tensor | None], parameters: Sequence[Tensor], *args: Any) -> Any:
        return body(True, *args) if _are_plain(tensors, parameters) else operator(*args)

    return call


def _are_plain(tensors: Sequence[Tensor | None], parameters: Sequence[Tensor]) -> bool:
    """Whether the dispatcher has nothing to add to a call. It would cost more than a layer's launch."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) is not Tensor or tensor.is_neg() or tensor._is_zerotensor()):
            return False
    return _PLAIN_TYPES.issuperset(map(type, parameters))


stage_forward = _define(_stage_forward, f"bool save, {_STAGE_CALL}", "(Tensor[], Tensor[])")
stage_backward = _define(
    _stage_backward,
    "Tensor[] saved, Tensor? grad_logits, Tensor? grad_features, bool x_wanted, bool[] wanted, "
    + _STAGE_CALL,
    "(Tensor, Tensor)",
)
loss_forward = _define(_loss_forward, _LOSS_CALL, "(Tensor, Tensor)")
loss_backward = _define(_loss_backward, f"Tensor scales, Tensor incoming, {_LOSS_CALL}", "Tensor")


def _refuse_second_order() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "fastdil's kernels give first-order gradients only: for create_graph=True, "
            'run the forward pass under fastdil.use_backend("reference")'
        )


def _split_like(flat: Tensor, parameters: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    if _are_plain((flat,), parameters):
        # Nothing else sees `flat`, so its pieces need not be tracked as views, which is slow.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            pieces = torch._utils._unflatten_dense_tensors(flat, parameters)
    else:
        flat_pieces = flat.split([parameter.numel() for parameter in parameters])
        pieces = [piece.view_as(parameter) for piece, parameter in zip(flat_pieces, parameters, strict=True)]
    return [piece if keep else None for piece, keep in zip(pieces, wanted, strict=True)]


class _FusedStage(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        stage: Stage,
        dtype: torch.dtype,
        mask: Tensor | None,
        lengths: Tensor | None,
        seed: Tensor | None,
        x: Tensor,
        *parameters: Tensor,
    ) -> tuple[Tensor, ...]:
        call = StageCall(stage, x, parameters, mask, lengths, seed, dtype)
        outputs, saved = stage_forward((x, mask, lengths), parameters, backend, True, *_fields(call))
        ctx.backend, ctx.stage, ctx.dtype, ctx.count = backend, stage, dtype, len(parameters)
        ctx.save_for_backward(mask, lengths, seed, x, *parameters, *saved)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        _refuse_second_order()
        if all(grad is None for grad in incoming):
            return (None,) * (7 + ctx.count)
        mask, lengths, seed, x, *rest = ctx.saved_tensors
        parameters, saved = rest[: ctx.count], rest[ctx.count :]
        x_wanted, *wanted = ctx.needs_input_grad[6:]
        call = StageCall(ctx.stage, x, parameters, mask, lengths, seed, ctx.dtype)
        grad_x, flat = stage_backward(
            (x, *incoming),
            parameters,
            ctx.backend,
            saved,
            *_named_outputs(ctx.stage, incoming),
            x_wanted,
            wanted,
            *_fields(call),
        )
        grads = _split_like(flat, parameters, wanted) if any(wanted) else [None] * ctx.count
        return (None,) * 6 + (grad_x if x_wanted else None, *grads)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, spec: Loss, *tensors: Tensor | None) -> Tensor:
        loss, scales = loss_forward(tensors, (), backend, *tensors, *spec)
        ctx.backend, ctx.spec = backend, spec
        ctx.save_for_backward(scales, *tensors)
        return loss

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_order()
        scales, *tensors = ctx.saved_tensors
        grad = loss_backward((incoming, *tensors), (), ctx.backend, scales, incoming, *tensors, *ctx.spec)
        return None, None, grad, None, None, None, None


def stage(backend: str, call: StageCall) -> StageOutputs:
    spec, x, parameters, mask, lengths, seed, dtype = call
    if torch.is_grad_enabled() and (x.requires_grad or any(p.requires_grad for p in parameters)):
        outputs = _FusedStage.apply(backend, spec, dtype, mask, lengths, seed, x, *parameters)
    else:
        outputs, _ = stage_forward((x, mask, lengths), parameters, backend, False, *_fields(call))
    return _named_outputs(spec, outputs)


def loss(backend: str, call: LossCall) -> Tensor:
    return _FusedLoss.apply(backend, *call)
