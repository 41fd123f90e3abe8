"""A variant is a `forward` that was traced and fused for one kind of call. A module keeps its recent ones."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from fastdil.swapping.constants import changes_no_weight, fold_constants
from fastdil.swapping.fusion import Fusion
from fastdil.swapping.guards import Check
from fastdil.swapping.program import as_function
from fastdil.swapping.standins import Untraceable
from fastdil.swapping.tracing import Tracer, needs_reading
from fastdil.torch_private import constant_when_compiled, has_global_hooks, is_exporting

_KEPT_VARIANTS = 8
# A module that changes before every call must not be traced for every call.
_TRACES_IN_A_ROW = 16
_CALLS_PER_TRACE = 256


class Variant(NamedTuple):
    check: Check
    run: Callable[..., Any] | None  # None where the code runs as written
    spares_weights: bool = False  # it was made for a frozen model, and provably changes no weight


class Analysis(NamedTuple):
    variant: Variant
    outcome: Fusion | str  # the stacks, or why `forward` cannot be traced


def analyse(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], frozen: Sequence[Tensor] = ()
) -> Analysis:
    """An argument such as a video's name is guarded only if `forward` cannot do without its value.

    Only the module's own calls can change the `frozen` tensors.
    """
    if any(map(needs_reading, (*args, *kwargs.values()))):
        analysis = _analyse(module, args, kwargs, frozen, blind=True)
        if isinstance(analysis.outcome, Fusion):
            return analysis
    return _analyse(module, args, kwargs, frozen, blind=False)


def _analyse(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], frozen: Sequence[Tensor], blind: bool
) -> Analysis:
    tracer = Tracer()
    try:
        result = tracer.trace(module, args, kwargs, blind)
        fusion = Fusion(tracer.recorder.calls, result)
    except Exception as error:  # if the fault is the model's own, running it as written shows that
        reason = str(error) if isinstance(error, Untraceable) else f"cannot be followed ({error!r})"
        return Analysis(Variant(tracer.guards.finish([]), None), reason)
    inputs = tracer.recorder.inputs
    spares_weights = bool(frozen) and changes_no_weight(tracer, fusion.graph, [*args, *kwargs.values()])
    constants = fold_constants(tracer, fusion.graph, frozen) if spares_weights else ()
    run = as_function(list(inputs), fusion.rewritten(constants), result) if fusion.stacks else None
    return Analysis(Variant(tracer.guards.finish(list(inputs.values())), run, spares_weights), fusion)


class Dispatcher:
    def __init__(self, module: nn.Module, frozen: Sequence[Tensor] = ()) -> None:
        self.frozen = frozen  # tensors that no call so far can have changed
        self.variants: list[Variant] = []  # the last one used comes first
        self.credit = _TRACES_IN_A_ROW * _CALLS_PER_TRACE
        self.compiled = SimpleNamespace()
        self.module, self.key = module, str(id(self))
        _dispatchers[self.key] = self

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run, inputs = None, None
        if is_exporting() or has_global_hooks():
            pass
        elif torch.compiler.is_compiling():
            sketches = tuple(_sketch(value) for value in (*args, *kwargs.values()))
            check, run = getattr(self.compiled, _variant_for_compiler(self.key, sketches, tuple(kwargs)))
            inputs = None if run is None else check(module, args, kwargs)
        else:
            run, inputs = self.find(module, args, kwargs)
        if run is None or inputs is None:
            self.thaw()
            return type(module).forward(module, *args, **kwargs)
        return run(*inputs)

    def find(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The function for this call and its inputs, or None for either."""
        self.credit += 1
        variants = self.variants  # replaced and never changed, since replicas share it across threads
        for variant in variants:
            inputs = variant.check(module, args, kwargs)
            if inputs is not None:
                if variant is not variants[0]:
                    self.keep(variant)
                return variant.run, inputs
        if self.credit < _CALLS_PER_TRACE:
            return None, None
        self.credit = min(self.credit, _TRACES_IN_A_ROW * _CALLS_PER_TRACE) - _CALLS_PER_TRACE
        variant = analyse(module, args, kwargs, self.frozen).variant
        if not variant.spares_weights:
            self.thaw()
        self.keep(variant)
        return variant.run, variant.check(module, args, kwargs)

    def thaw(self) -> None:
        """Code that might change a weight is about to run, so nothing packed may be used again."""
        if self.frozen:
            self.frozen, self.variants = (), []

    def keep(self, variant: Variant) -> None:
        self.variants = [variant, *(one for one in self.variants if one is not variant)][:_KEPT_VARIANTS]


_dispatchers: WeakValueDictionary[str, Dispatcher] = WeakValueDictionary()


def example_tensor(rank: int = 3) -> Tensor:
    return torch.empty((0,) * rank, device="meta")


def _sketch(value: Any) -> tuple[str, Any]:
    """Describes an argument without its sizes or its value, so that the compiler keeps those dynamic."""
    if isinstance(value, Tensor):
        return "tensor", value.dim()
    if value is None or isinstance(value, bool | str):
        return "constant", value
    return "constant", 0 if isinstance(value, int) else 0.0


@constant_when_compiled
def _variant_for_compiler(key: str, sketches: tuple[tuple[str, Any], ...], keywords: tuple[str, ...]) -> str:
    """Runs outside the compiler, which then traces the variant's guards and program like any code."""
    dispatcher = _dispatchers[key]
    dispatcher.thaw()
    values = [example_tensor(detail) if kind == "tensor" else detail for kind, detail in sketches]
    count = len(values) - len(keywords)
    kwargs = dict(zip(keywords, values[count:], strict=True))
    name = f"variant_{len(vars(dispatcher.compiled))}"
    variant = analyse(dispatcher.module, tuple(values[:count]), kwargs).variant
    setattr(dispatcher.compiled, name, (variant.check, variant.run))
    return name
