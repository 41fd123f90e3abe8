"""Finds the modules of a model that hold dilated layers, swaps them and writes the report."""

import inspect
import itertools
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

from fastdil import backends
from fastdil.spec import KERNEL_DTYPES
from fastdil.swapping import asformer
from fastdil.swapping.attachment import attach
from fastdil.swapping.marker import runs_class_forward
from fastdil.swapping.program import Node
from fastdil.swapping.report import Report, counted
from fastdil.swapping.stacks import Fusion, Stack
from fastdil.swapping.variants import Analysis, analyse, example_tensor
from fastdil.torch_private import CHILD_TABLE_NAME

_FORMS = {"residual": "residual layer", "official": "dual layer", "paper": "paper-form dual layer"}
_MOST_GUESSES = 8


def swap(model: nn.Module) -> Report:
    """Runs the model's dilated residual and dual dilated layers on the fused kernels, in place.

    Layers are found by what they compute. Whatever is not provably the same runs as written, and that
    is checked again on every call. Print the report to see what was fused and what was not.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    survey = _Survey()
    survey.visit(model, "")
    return survey.report()


class _Survey:
    """Modules are keyed by `id`, since their classes may define equality."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self.convs: dict[int, list[nn.Module]] = {}  # the 1-D convolutions in and below each module
        self.holders: dict[int, list[int]] = {}  # by the id of a parameter, which several may share
        self.outcomes: list[tuple[nn.Module, Fusion | str]] = []  # children before their parents

    def visit(self, module: nn.Module, name: str) -> list[nn.Module]:
        if id(module) in self.names:
            return self.convs[id(module)]
        self.names[id(module)], self.convs[id(module)] = name or type(module).__name__, []
        if type(module).__module__.startswith("fastdil."):
            self.outcomes.append((module, "is fastdil's own, and fused already"))
            return []
        if isinstance(module, torch.jit.ScriptModule):
            self.outcomes.append((module, "is TorchScript; swap before scripting"))
            return []
        for parameter in module.parameters(recurse=False):
            self.holders.setdefault(id(parameter), []).append(id(module))
        below = [
            conv
            for key, child in _children(module)
            for conv in self.visit(child, f"{name}.{key}".lstrip("."))
        ]
        own = any(not nn.parameter.is_lazy(p) and p.dim() == 3 for p in module.parameters(recurse=False))
        self.convs[id(module)] = convs = [module] * (own or isinstance(module, nn.Conv1d)) + below
        if convs and not isinstance(module, nn.Conv1d) and type(module).forward is not nn.Module.forward:
            self.outcomes.append((module, _convert(module)))
        return convs

    def report(self) -> Report:
        found: set[tuple[int, int]] = set()
        stacks = []
        for _, outcome in reversed(self.outcomes):
            for stack in outcome.stacks if isinstance(outcome, Fusion) else ():
                if not self._layer_keys(stack) <= found:
                    found |= self._layer_keys(stack)
                    stacks.append(stack)
        covered = {
            self._holder(conv.node) for one in stacks for layer in one.layers for conv in layer.dilated
        }
        order = {key: place for place, key in enumerate(self.names)}
        stacks.sort(key=lambda stack: order.get(self._holder(stack.layers[0].dilated[0].node), 0))
        untraced = [
            (self.names[id(module)], f"forward {outcome}" if self.convs[id(module)] else f"it {outcome}")
            for module, outcome in self.outcomes
            if isinstance(outcome, str)
            and (not self.convs[id(module)] or any(id(conv) in covered for conv in self.convs[id(module)]))
        ]
        fused = [stack for stack in stacks if _refusal(stack) is None]
        return Report(
            fused_layers=len({key for stack in fused for key in self._layer_keys(stack)}),
            stacks=tuple((self._place(stack), _describe(stack)) for stack in fused),
            near_misses=tuple(self._near_misses(covered)),
            untraced=tuple(untraced),
            without_kernels=tuple((self._place(one), reason) for one in stacks if (reason := _refusal(one))),
        )

    def _holder(self, call: Node) -> int:
        """The module with a convolution's weight, which need not be the one that was called."""
        weight = call.args[1] if len(call.args) > 1 else call.kwargs["weight"]
        holders = self.holders.get(id(weight.example), [id(call.owner)])
        return id(call.owner) if id(call.owner) in holders else holders[0]

    def _layer_keys(self, stack: Stack) -> set[tuple[int, int]]:
        convs = [layer.dilated[0] for layer in stack.layers]
        return {(self._holder(conv.node), id(conv.weight.example)) for conv in convs}

    def _near_misses(self, covered: set[int]) -> Iterator[tuple[str, str]]:
        """Each wide convolution that is in no stack, with the reason found closest to it."""
        reasons: dict[int, str] = {}
        for module, _ in self.outcomes:
            if kind := asformer.class_to_import(module):  # a parent's replaces its children's
                reasons |= {id(conv): asformer.reason_for(kind) for conv in self.convs[id(module)]}
        for module, outcome in self.outcomes:
            if isinstance(outcome, Fusion):
                for call, reason in outcome.misses.items():
                    if call.name == "conv1d":
                        reasons.setdefault(self._holder(call), reason)
            else:
                for conv in self.convs[id(module)]:
                    reasons.setdefault(id(conv), f"{self.names[id(module)]}.forward {outcome}")
        for key, name in self.names.items():
            itself = next((conv for conv in self.convs[key][:1] if id(conv) == key), None)
            is_wide = isinstance(itself, nn.Conv1d) and itself.kernel_size != (1,)
            if is_wide and key not in covered:
                yield name, reasons.get(key, "it feeds no residual sum")

    def _place(self, stack: Stack) -> str:
        """From the first layer's dilated convolution to the last one's."""
        ends = (stack.layers[0], stack.layers[-1])
        names = [self.names.get(self._holder(layer.dilated[0].node), "?") for layer in ends]
        return " to ".join(dict.fromkeys(names))


def _refusal(stack: Stack) -> str | None:
    """Why no kernel runs where the stack's weights are. On the meta device, they are nowhere yet."""
    device = stack.layers[0].mix.weight.example.device
    if device.type == "meta":
        return None
    name = "triton" if device.type == "cuda" else "cpu"
    reason = backends.load(name).refusal(device)
    return reason and f"the {name!r} back end cannot serve {device}: {reason}"


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Submodules, and modules that are held in plain lists, tuples and dicts."""
    attributes = dict(vars(module))
    pending: list[tuple[str, Any]] = [*attributes.pop(CHILD_TABLE_NAME).items(), *attributes.items()]
    seen = set()
    for name, value in pending:
        if isinstance(value, nn.Module):
            yield name, value
        elif isinstance(value, list | tuple | dict) and id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [
                (f"{name}.{k}", v) for k, v in items if isinstance(v, nn.Module | list | tuple | dict)
            ]


def _convert(module: nn.Module) -> Fusion | str:
    if not runs_class_forward(module) or not isinstance(type(module).forward, FunctionType):
        return "is not a plain method of its class"
    first: Analysis | None = None
    for args, kwargs in _guessed_calls(module):
        analysis = analyse(module, args, kwargs)
        if analysis.variant.run is not None:
            attach(module, analysis.variant)
            return analysis.outcome
        first = first or analysis
    assert first is not None
    return first.outcome


def _guessed_calls(module: nn.Module) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """An input, and a tensor or None for each other required argument. Real calls get their own variants."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[2:]
    required = [
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    guesses = itertools.product((example_tensor(), None), repeat=len(required))
    for values in itertools.islice(guesses, _MOST_GUESSES):
        pairs = list(zip(required, values, strict=True))
        yield (
            (example_tensor(), *(value for p, value in pairs if p.kind is not p.KEYWORD_ONLY)),
            {p.name: value for p, value in pairs if p.kind is p.KEYWORD_ONLY},
        )


def _describe(stack: Stack) -> str:
    kind, dtype = stack.layers[0].kind, stack.layers[0].mix.weight.example.dtype
    parts = {
        counted(len(stack.layers), _FORMS[kind.form]): True,
        f"kernel size {kind.kernel_size}": kind.kernel_size != 3,
        "causal": kind.causal,
        "replicate padding": kind.replicate,
        "mask": stack.masks,
        "softmax": stack.softmax,
        "input projection": stack.project_in,
        "output projection": stack.project_out,
        f"but in plain PyTorch while it is {dtype}": dtype not in KERNEL_DTYPES,
    }
    return ", ".join(part for part, present in parts.items() if present)
