"""The back ends as `torch.library` operators. Each allocates its results, and fills them if `run`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdil import backends, checks, torch_private
from fastdil.spec import Loss, LossCall, Stage, StageCall, StageGradients, StageOutputs, table_of

# A schema has no structs, so a call travels as its tensors and then the fields of its spec.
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


def are_plain(tensors: Sequence[Tensor | None], parameters: Sequence[Tensor] = ()) -> bool:
    """Whether the dispatcher has nothing to add to a call. It costs more than a layer's launch."""
    if torch.compiler.is_compiling() or torch_private.count_dispatch_modes():
        return False
    for tensor in tensors:
        if tensor is not None and not (type(tensor) is Tensor and torch_private.has_ordinary_memory(tensor)):
            return False
    return _PLAIN_TYPES.issuperset(map(type, parameters))


def _operator(kind: Any, arguments: str, results: str) -> Callable[[Any], Any]:
    """Turns `body(run, call, ...)` into `function(plain, call, ...)`; a plain call skips the dispatcher."""
    spec, schema = (Stage, _STAGE_CALL) if kind is StageCall else (Loss, _LOSS_CALL)
    tensors = len(kind._fields) - 1
    fields = tensors + len(spec._fields)

    def define(body: Any) -> Any:
        def unpacking(run: bool) -> Any:
            return lambda *args: body(run, kind(spec(*args[tensors:fields]), *args[:tensors]), *args[fields:])

        name = body.__name__
        # The kernels index raw memory, so the compiler must hand over the strides that it traced.
        _library.define(f"{name}({schema}, {arguments}) -> {results}", tags=[torch.Tag.needs_exact_strides])
        _library.impl(name, unpacking(True), "CompositeExplicitAutograd")
        torch.library.register_fake(f"fastdil::{name}", unpacking(False), lib=_library)
        operator = getattr(torch.ops.fastdil, name).default

        def function(plain: bool, call: Any, *args: Any) -> Any:
            return body(True, call, *args) if plain else operator(*call[1:], *call[0], *args)

        return function

    return define


def named_outputs(stage: Stage, tensors: Sequence[Tensor | None]) -> StageOutputs:
    if not stage.project_out:
        return StageOutputs(None, tensors[0])
    return StageOutputs(tensors[0], tensors[1] if stage.return_features else None)


@_operator(StageCall, "str backend, bool save", "(Tensor[], Tensor[])")
def stage_forward(run: bool, call: StageCall, backend: str, save: bool) -> tuple[list[Tensor], list[Tensor]]:
    kernels, stage, x = backends.load(backend), call.stage, call.x
    batch, _, frames = x.shape
    outputs = []
    if stage.project_out:
        outputs.append(x.new_empty(batch, call.parameters[-1].shape[0], frames, dtype=call.dtype))
    if stage.return_features or not stage.project_out:
        outputs.append(x.new_empty(batch, call.width, frames, dtype=call.dtype))
    saved = kernels.allocate_saved(call) if save else []
    if run:
        checks.check_length_values(call.lengths, frames)
        kernels.stage_forward(call, named_outputs(stage, outputs), saved)
    return outputs, saved


@_operator(
    StageCall,
    "str backend, Tensor[] saved, Tensor? grad_logits, Tensor? grad_features, bool x_wanted, bool[] wanted",
    "(Tensor, Tensor)",
)
def stage_backward(
    run: bool,
    call: StageCall,
    backend: str,
    saved: list[Tensor],
    grad_logits: Tensor | None,
    grad_features: Tensor | None,
    x_wanted: bool,
    wanted: list[bool],
) -> tuple[Tensor, Tensor]:
    any_wanted = any(wanted)
    grad_x = call.x.new_empty(*call.x.shape) if x_wanted else call.x.new_empty(0)
    flat = call.parameters[0].new_empty(table_of(call.stage, call.parameters).size if any_wanted else 0)
    if run:
        grads = StageGradients(grad_x if x_wanted else None, flat if any_wanted else None, wanted)
        backends.load(backend).stage_backward(call, saved, StageOutputs(grad_logits, grad_features), grads)
    return grad_x, flat


@_operator(LossCall, "str backend", "(Tensor, Tensor)")
def loss_forward(run: bool, call: LossCall, backend: str) -> tuple[Tensor, Tensor]:
    loss = call.logits.new_empty((), dtype=torch.float32)
    scales = call.logits.new_empty(2, dtype=torch.float32)
    if run:
        _, _, classes, frames = call.logits.shape
        checks.check_length_values(call.lengths, frames)
        checks.check_label_values(call.target, classes, call.loss.ignore_index, call.lengths)
        backends.load(backend).loss_forward(call, loss, scales)
    return loss, scales


@_operator(LossCall, "str backend, Tensor scales, Tensor incoming", "Tensor")
def loss_backward(run: bool, call: LossCall, backend: str, scales: Tensor, incoming: Tensor) -> Tensor:
    grad = call.logits.new_empty(*call.logits.shape)
    if run:
        backends.load(backend).loss_backward(call, scales, incoming, grad)
    return grad
