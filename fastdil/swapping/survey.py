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
from fastdil.swapping.advice import advice
from fastdil.swapping.attachment import attach
from fastdil.swapping.fusion import Fusion
from fastdil.swapping.graph import Stack
from fastdil.swapping.layers import ConvCall, ConvStep
from fastdil.swapping.marker import runs_class_forward
from fastdil.swapping.report import IN_SERIES, Report, counted
from fastdil.swapping.variants import Analysis, analyse, example_tensor
from fastdil.torch_private import CHILD_TABLE_NAME

_FORMS = {"residual": "residual layer", "official": "dual layer", "paper": "paper-form dual layer"}
_MOST_GUESSES = 8


def swap(model: nn.Module) -> Report:
    """Runs the model's 1-D convolutions, and the layers around them, on the fused kernels, in place.

    Layers are found by what they compute. Whatever is not provably the same runs as written, and that
    is checked again on every call. Print the report to see what was fused and what was not.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    survey = _Survey()
    near_misses = survey.convert_lone(survey.visit(model, ""))
    return survey.report(near_misses, dict(survey.advice(model, set())))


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
        if _is_fastdils(module):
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

    def convert_lone(self, convs: list[nn.Module]) -> dict[str, str]:
        """Swaps each wide convolution that no parent has fused. Returns why for those that are left."""
        covered, reasons = self._covered(), {}
        for conv in {id(conv): conv for conv in convs if id(conv) not in covered}.values():
            if isinstance(conv, nn.Conv1d) and conv.kernel_size != (1,):
                outcome, name = _convert(conv), self.names[id(conv)]
                if isinstance(outcome, str):
                    reasons[name] = f"forward {outcome}"
                elif outcome.stacks:
                    self.outcomes.insert(0, (conv, outcome))
                else:
                    reasons[name] = next(iter(outcome.misses.values()), "forward makes no convolution")
        return reasons

    def advice(self, module: nn.Module, seen: set[int]) -> Iterator[tuple[int, str]]:
        """For the outermost modules that have some."""
        if id(module) not in seen and id(module) in self.names and not _is_fastdils(module):
            seen.add(id(module))
            if text := advice(module):
                yield id(module), text
            for _, child in () if text else _children(module):
                yield from self.advice(child, seen)

    def report(self, near_misses: dict[str, str], advised: dict[int, str]) -> Report:
        stacks, covered = self._stacks(), self._covered()
        # Tracing would gain little in or around attention, which `swap` does not fuse.
        covered -= {id(conv) for key in advised for conv in self.convs[key]}
        untraced = [
            (self.names[id(module)], f"forward {outcome}" if self.convs[id(module)] else f"it {outcome}")
            for module, outcome in self.outcomes
            if isinstance(outcome, str)
            and (not self.convs[id(module)] or any(id(conv) in covered for conv in self.convs[id(module)]))
            and not any(id(part) in advised for part in module.modules())
        ]
        fused = [stack for stack in stacks if _refusal(stack) is None]
        return Report(
            fused_layers=len({key for stack in fused for key in self._layer_keys(stack)}),
            stacks=tuple((self._place(stack), _describe(stack)) for stack in fused),
            near_misses=tuple(near_misses.items()),
            untraced=tuple(untraced),
            without_kernels=tuple((self._place(one), reason) for one in stacks if (reason := _refusal(one))),
            advice=tuple((self.names[key], text) for key, text in advised.items()),
        )

    def _stacks(self) -> list[Stack[Any]]:
        """In the model's order, without those that a parent's stacks cover."""
        found: set[tuple[int, int]] = set()
        stacks = []
        for _, outcome in reversed(self.outcomes):
            for stack in outcome.stacks if isinstance(outcome, Fusion) else ():
                if not self._layer_keys(stack) <= found:
                    found |= self._layer_keys(stack)
                    stacks.append(stack)
        order = {key: place for place, key in enumerate(self.names)}
        return sorted(stacks, key=lambda stack: order.get(self._holder(_first_convs(stack)[0]), 0))

    def _covered(self) -> set[int]:
        return {
            self._holder(conv) for one in self._stacks() for layer in one.layers for conv in layer.dilated
        }

    def _holder(self, conv: ConvCall) -> int:
        """The module with a convolution's weight, which need not be the one that was called."""
        holders = self.holders.get(id(conv.weight.example), [id(conv.node.owner)])
        return id(conv.node.owner) if id(conv.node.owner) in holders else holders[0]

    def _layer_keys(self, stack: Stack[Any]) -> set[tuple[int, int]]:
        """A module may hold several weights. A computed weight is a new tensor in each trace."""
        weights = [(conv, id(conv.weight.example)) for conv in _first_convs(stack)]
        return {(self._holder(conv), weight if weight in self.holders else 0) for conv, weight in weights}

    def _place(self, stack: Stack[Any]) -> str:
        """From the first layer's dilated convolution to the last one's."""
        convs = _first_convs(stack)
        names = [self.names.get(self._holder(conv), "?") for conv in (convs[0], convs[-1])]
        return " to ".join(dict.fromkeys(names))


def _is_fastdils(module: nn.Module) -> bool:
    return type(module).__module__.startswith("fastdil.")


def _first_convs(stack: Stack[Any]) -> list[ConvCall]:
    """One wide convolution for each layer."""
    return [conv for layer in stack.layers for conv in layer.dilated[:1]]


def _refusal(stack: Stack[Any]) -> str | None:
    """Why no kernel runs where the stack's weights are. On the meta device, they are nowhere yet."""
    device = _first_convs(stack)[0].weight.example.device
    if device.type == "meta":
        return None
    if device.type == "cuda" and isinstance(stack.layers[0], ConvStep):
        return f"convolutions {IN_SERIES} have no CUDA kernel"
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


def _describe(stack: Stack[Any]) -> str:
    convs, kind = _first_convs(stack), stack.layers[0].kind
    parts: dict[str, Any]
    if isinstance(stack.layers[0], ConvStep):
        specs = [step.spec for step in stack.layers]
        parts = {f"{counted(len(convs), 'convolution')} {IN_SERIES}": True}
        parts |= {name: name for spec in specs for name in (spec.before, spec.activation, spec.after)}
        parts["dropout"] = any(spec.dropout or spec.input_dropout for spec in specs)
        parts["residual"] = any(spec.residual for spec in specs)
    else:
        parts = {
            counted(len(convs), _FORMS[kind.form]): True,
            f"kernel size {kind.kernel_size}": kind.kernel_size != 3,
            "causal": kind.causal,
            "replicate padding": kind.replicate,
            "mask": stack.masks,
            "softmax": stack.softmax,
            "input projection": stack.project_in,
            "output projection": stack.project_out,
        }
    dtype = convs[0].weight.example.dtype
    parts[f"but in plain PyTorch while it is {dtype}"] = dtype not in KERNEL_DTYPES
    return ", ".join(part for part, present in parts.items() if present)
