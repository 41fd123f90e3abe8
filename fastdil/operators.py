"""The back ends as `torch.library` operators. Each allocates its results, and fills them if `run`."""

from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from fastdil import backends, checks, torch_private
from fastdil.spec import (
    AttentionStage,
    Kept,
    Loss,
    LossCall,
    Program,
    ProgramCall,
    Stage,
    StageCall,
    StageGradients,
    StageOutputs,
    Window,
    WindowCall,
    table_of,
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


def _schema(name: str, kind: Any, spec: Any, body: Any) -> str:
    """A schema has no structs, so a call travels as its tensors and then the fields of its spec."""
    _, *tensors = signature(kind).parameters.values()
    _, _, *own = (one for one in signature(body).parameters.values() if one.default is one.empty)
    fields = [*tensors, *signature(spec).parameters.values(), *own]
    fields = [one.replace(default=one.empty) for one in fields]
    prototype: Any = lambda: None  # noqa: E731
    prototype.__signature__ = signature(body).replace(parameters=fields)
    # The kernels plan for a spec's integers, so those cannot be symbolic.
    return torch.library.infer_schema(prototype, mutates_args=(), op_name=name).replace("SymInt", "int")


def _define(name: str, kind: Any, spec: Any, body: Any) -> Any:
    tensors = len(kind._fields) - 1
    fields = tensors + len(spec._fields)

    def unpacking(run: bool) -> Any:
        return lambda *args: body(run, kind(spec(*args[tensors:fields]), *args[:tensors]), *args[fields:])

    # The kernels index raw memory, so the compiler must hand over the strides that it traced.
    _library.define(_schema(name, kind, spec, body), tags=[torch.Tag.needs_exact_strides])
    _library.impl(name, unpacking(True), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastdil::{name}", unpacking(False), lib=_library)
    return getattr(torch.ops.fastdil, name).default


def _operator(kind: Any, spec: Any) -> Callable[[Any], Any]:
    """Turns `body(run, call, ...)` into `function(plain, call, ...)`; a plain call skips the dispatcher."""

    def define(body: Any) -> Any:
        usual = attending = _define(body.__name__, kind, spec, body)
        if spec is Stage:
            attending = _define(f"attention_{body.__name__}", kind, AttentionStage, body)

        def function(plain: bool, call: Any, *args: Any) -> Any:
            if plain:
                return body(True, call, *args)
            return (attending if isinstance(call[0], AttentionStage) else usual)(*call[1:], *call[0], *args)

        return function

    return define


def opaque_to_dynamo(schema: str, function: Callable[..., Any]) -> Any:
    """An operator that Dynamo leaves in its graph. It runs `function` above autograd, as ordinary code."""
    name = _library.define(schema)
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.fastdil, name).default


@_operator(StageCall, Stage)
def stage_forward(run: bool, call: StageCall, backend: str, save: bool) -> tuple[list[Tensor], list[Tensor]]:
    kernels, outputs = backends.load(backend), call.empty_outputs()
    saved = kernels.allocate_saved(call) if save else []
    if run:
        checks.check_length_values(call.lengths, call.x.shape[2])
        kernels.stage_forward(call, outputs, saved)
    return [output for output in outputs if output is not None], saved


@_operator(StageCall, Stage)
def stage_backward(
    run: bool,
    call: StageCall,
    backend: str,
    saved: list[Tensor],
    grad_logits: Tensor | None,
    grad_features: Tensor | None,
    x_wanted: bool,
    context_wanted: bool,
    wanted: list[bool],
) -> list[Tensor]:
    """Returns those that are wanted of the gradients of x, the context and the flat parameters."""
    x, context, parameters = call.x, call.context, call.parameters
    grads = StageGradients(
        x=x.new_empty(*x.shape) if x_wanted else None,
        parameters=parameters[0].new_empty(table_of(call.stage, parameters).size) if any(wanted) else None,
        wanted=wanted,
        context=context.new_empty(*context.shape) if context is not None and context_wanted else None,
    )
    if run:
        backends.load(backend).stage_backward(call, saved, StageOutputs(grad_logits, grad_features), grads)
    return [grad for grad in (grads.x, grads.context, grads.parameters) if grad is not None]


@_operator(WindowCall, Window)
def window_forward(run: bool, call: WindowCall, backend: str) -> tuple[Tensor, Tensor]:
    batch, _, frames = call.value.shape
    result = call.value.new_empty(call.value.shape)
    normalisers = result.new_empty((batch * frames, 2), dtype=torch.float32)
    if run:
        checks.check_length_values(call.lengths, frames)
        backends.load(backend).window_forward(call, result, normalisers)
    return result, normalisers


@_operator(WindowCall, Window)
def window_backward(
    run: bool, call: WindowCall, backend: str, result: Tensor, normalisers: Tensor, incoming: Tensor
) -> list[Tensor]:
    grads = [one.new_empty(one.shape) for one in (call.query, call.key, call.value)]
    if run:
        backends.load(backend).window_backward(call, result, normalisers, incoming, grads)
    return grads


@_operator(ProgramCall, Program)
def program_forward(
    run: bool, call: ProgramCall, wanted: list[bool], kept: Kept | None = None
) -> list[Tensor]:
    """The outputs, and then what is saved for the `wanted` gradients of the inputs and the parameters."""
    kernels: Any = backends.load("cpu")
    results = kernels.allocate_program(call, wanted, backward=False)
    if run:
        checks.check_length_values(call.lengths, call.inputs[0].shape[2])
        kernels.program_forward(call, wanted, results, kept)
    return results


@_operator(ProgramCall, Program)
def program_backward(run: bool, call: ProgramCall, wanted: list[bool], saved: Tensor) -> list[Tensor]:
    """Those that are wanted of the inputs' gradients, and then the flat gradient of the parameters."""
    kernels: Any = backends.load("cpu")
    results = kernels.allocate_program(call, wanted, backward=True)
    if run:
        kernels.program_backward(call, wanted, results, saved)
    return results


@_operator(LossCall, Loss)
def loss_forward(run: bool, call: LossCall, backend: str) -> tuple[Tensor, Tensor]:
    loss = call.logits.new_empty((), dtype=torch.float32)
    scales = call.logits.new_empty(2, dtype=torch.float32)
    if run:
        _, _, classes, frames = call.logits.shape
        checks.check_length_values(call.lengths, frames)
        checks.check_label_values(call.target, classes, call.loss.ignore_index, call.lengths)
        backends.load(backend).loss_forward(call, loss, scales)
    return loss, scales


@_operator(LossCall, Loss)
def loss_backward(run: bool, call: LossCall, backend: str, scales: Tensor, incoming: Tensor) -> Tensor:
    grad = call.logits.new_empty(*call.logits.shape)
    if run:
        backends.load(backend).loss_backward(call, scales, incoming, grad)
    return grad
