"""A plan is a traced and fused `forward` with its guards. A module keeps those of its recent calls."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from fastdil.swapping.guards import Check
from fastdil.swapping.program import as_function
from fastdil.swapping.stacks import Fusion
from fastdil.swapping.standins import Untraceable
from fastdil.swapping.tracing import Tracer, needs_reading
from fastdil.torch_private import has_global_hooks

_KEPT_PLANS = 8
# A module that changes before every call must not be traced for every call.
_TRACES_IN_A_ROW = 16
_CALLS_PER_TRACE = 256


class Plan(NamedTuple):
    check: Check
    run: Callable[..., Any] | None  # None where the code runs as written


class Analysis(NamedTuple):
    plan: Plan
    outcome: Fusion | str  # the stacks, or why `forward` cannot be traced


def analyse(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Analysis:
    """An argument such as a video's name is guarded only if `forward` cannot do without its value."""
    if any(map(needs_reading, (*args, *kwargs.values()))):
        analysis = _analyse(module, args, kwargs, blind=True)
        if isinstance(analysis.outcome, Fusion):
            return analysis
    return _analyse(module, args, kwargs, blind=False)


def _analyse(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], blind: bool) -> Analysis:
    tracer = Tracer()
    try:
        result = tracer.trace(module, args, kwargs, blind)
        fusion = Fusion(tracer.recorder.calls, result)
    except Exception as error:  # if the fault is the model's own, running it as written shows that
        reason = str(error) if isinstance(error, Untraceable) else f"cannot be followed ({error!r})"
        return Analysis(Plan(tracer.guards.finish([]), None), reason)
    inputs = tracer.recorder.inputs
    run = as_function(list(inputs), fusion.rewritten(), result) if fusion.stacks else None
    return Analysis(Plan(tracer.guards.finish(list(inputs.values())), run), fusion)


class Planner:
    def __init__(self, module: nn.Module) -> None:
        self.plans: list[Plan] = []  # the last one used comes first
        self.credit = _TRACES_IN_A_ROW * _CALLS_PER_TRACE
        self.compiled = SimpleNamespace()
        self.module, self.key = module, str(id(self))
        _planners[self.key] = self

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run, inputs = None, None
        # The flag, not is_exporting(): see backends._common_refusal.
        if torch.compiler._is_exporting_flag or torch.jit.is_tracing() or has_global_hooks():
            pass
        elif torch.compiler.is_compiling():
            sketches = tuple(_sketch(value) for value in (*args, *kwargs.values()))
            check, run = getattr(self.compiled, _plan_for_compiler(self.key, sketches, tuple(kwargs)))
            inputs = None if run is None else check(module, args, kwargs)
        else:
            run, inputs = self.find(module, args, kwargs)
        if run is None or inputs is None:
            return type(module).forward(module, *args, **kwargs)
        return run(*inputs)

    def find(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The function for this call and its inputs, or None for either."""
        self.credit += 1
        plans = self.plans  # replaced and never changed, since replicas share it across threads
        for plan in plans:
            inputs = plan.check(module, args, kwargs)
            if inputs is not None:
                if plan is not plans[0]:
                    self.keep(plan)
                return plan.run, inputs
        if self.credit < _CALLS_PER_TRACE:
            return None, None
        self.credit = min(self.credit, _TRACES_IN_A_ROW * _CALLS_PER_TRACE) - _CALLS_PER_TRACE
        plan = analyse(module, args, kwargs).plan
        self.keep(plan)
        return plan.run, plan.check(module, args, kwargs)

    def keep(self, plan: Plan) -> None:
        self.plans = [plan, *(other for other in self.plans if other is not plan)][:_KEPT_PLANS]


_planners: WeakValueDictionary[str, Planner] = WeakValueDictionary()


def example_tensor(rank: int = 3) -> Tensor:
    return torch.empty((0,) * rank, device="meta")


def _sketch(value: Any) -> tuple[str, Any]:
    """As much of an argument as the compiler can hand over without fixing a size or a number."""
    if isinstance(value, Tensor):
        return "tensor", value.dim()
    if value is None or isinstance(value, bool | str):
        return "constant", value
    return "constant", 0 if isinstance(value, int) else 0.0


def _plan_for_compiler(key: str, sketches: tuple[tuple[str, Any], ...], keywords: tuple[str, ...]) -> str:
    """Runs outside the compiler, which then traces the plan's guards and program like any code."""
    planner = _planners[key]
    values = [example_tensor(detail) if kind == "tensor" else detail for kind, detail in sketches]
    count = len(values) - len(keywords)
    kwargs = dict(zip(keywords, values[count:], strict=True))
    name = f"plan_{len(vars(planner.compiled))}"
    setattr(planner.compiled, name, tuple(analyse(planner.module, tuple(values[:count]), kwargs).plan))
    return name


# `torch.compiler.assume_constant_result` would import Dynamo, which takes longer than a swap.
_plan_for_compiler._dynamo_marked_constant = True  # type: ignore[attr-defined]
