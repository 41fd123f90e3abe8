"""Networks that are no stage, as a program: a list of small steps, which the CPU back end fuses.

Each step makes one value, which has some channels for every frame, and is known by its place in the list.
csrc/api.h says what each kind of step computes.
"""

import json
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdil import torch_private
from fastdil.checks import check_choice, check_count
from fastdil.spec import ACTIVATIONS, SeriesConv

Shapes = tuple[tuple[int, ...] | None, ...]  # of the parameters, with None for a missing bias
ABSENT = -1


class Step(NamedTuple):
    kind: str
    sources: Sequence[int]
    width: int  # of its value
    tensor: int = ABSENT  # the place of an input, an output or a weight, among its like
    bias: int = ABSENT
    first_input: int = 0  # a convolution may use only some of the weight's `all_inputs`
    all_inputs: int = 0
    taps: int = 1
    dilation: int = 1
    padding: int = 0
    factor: float = 0.0  # a slope, a dropout rate or the scale of some scores


class Builder:
    """Collects steps. Its convolutions take the parameters in order, and check their shapes."""

    def __init__(self, shapes: Shapes = (), steps: Sequence[Step] = ()) -> None:
        self.steps, self._shapes, self._taken = list(steps), shapes, 0

    def width(self, value: int) -> int:
        return self.steps[value].width

    def step(self, kind: str, *sources: int, width: int | None = None, **fields: Any) -> int:
        self.steps.append(Step(kind, sources, width or self.width(sources[0]), **fields))
        return len(self.steps) - 1

    def take_weight(self, inputs: int, outputs: int | None = None, taps: int | None = None) -> dict[str, int]:
        """The fields of a convolution with the next weight and bias."""
        index, self._taken = self._taken, self._taken + 2
        if self._taken > len(self._shapes):
            raise ValueError(f"parameters must hold at least {self._taken} entries, got {len(self._shapes)}")
        weight, bias = self._shapes[index : self._taken]
        if not weight or 0 in weight or weight != (outputs or weight[0], inputs, taps or weight[-1]):
            expected = f"({outputs or 'any'},{inputs},{taps or 'any'})"
            raise ValueError(f"parameters[{index}] must have shape {expected}, got {weight}")
        if bias not in (None, weight[:1]):
            raise ValueError(f"parameters[{index + 1}] must be None or have shape {weight[:1]}, got {bias}")
        place = index - self._shapes[:index].count(None)
        places = {"tensor": place, "bias": place + 1 if bias else ABSENT}
        return places | {"width": weight[0], "all_inputs": inputs, "taps": weight[2]}

    def convolve(self, x: int, weight: dict[str, int], addend: int = ABSENT, **fields: Any) -> int:
        return self.step("convolve", x, addend, **weight | fields)

    def activate(self, x: int, name: str | None, slope: float = 0.0) -> int:
        if name is None:
            return x
        if name == "gelu":
            return self.step("gelu", x)
        self.step("signs", x)  # all that the gradient needs, which finds it just before the ReLU
        return self.step("rectify", x, factor=float(slope) if name == "leaky_relu" else 0.0)

    def drop(self, x: int, rate: float, channels: bool = False) -> int:
        if isinstance(rate, Tensor) or not 0 <= rate <= 1:
            raise ValueError(f"dropout must be a float between 0 and 1, got {rate}")
        if rate == 0:
            return x
        kept = self.step("draw_channels" if channels else "draw", width=self.width(x), factor=float(rate))
        return self.step("drop", x, kept, factor=float(rate))

    def finish(self) -> str:
        """The program as text, which an operator's schema can carry."""
        if self._taken != len(self._shapes):
            raise ValueError(f"parameters must hold {self._taken} entries, got {len(self._shapes)}")
        return json.dumps(self.steps, default=operator.index)


def steps_of(program: str) -> list[Step]:
    return [Step(*fields) for fields in json.loads(program)]


def shapes_of(parameters: Sequence[Tensor | None]) -> Shapes:
    return tuple([None if one is None else tuple(one.shape) for one in parameters])


def cached_program(build: Callable[..., str]) -> Callable[..., str]:
    """Builds a program once for each set of arguments. To torch.compile it is then a constant."""
    cached = lru_cache(256)(build)

    @torch_private.constant_when_compiled
    def constant(*arguments: Any) -> str:
        return cached(*arguments)

    def program(*arguments: Any) -> str:
        is_traced = torch.compiler.is_compiling() or torch_private.count_dispatch_modes()
        return constant(*(_fixed(arguments) if is_traced else arguments))

    return program


def _fixed(value: Any) -> Any:
    """The compiler may hold any number as a symbol. This fixes it at its present value."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

    if isinstance(value, tuple):
        items = [_fixed(item) for item in value]
        return SeriesConv(*items) if isinstance(value, SeriesConv) else tuple(items)
    return guard_scalar(value) if isinstance(value, (int, float, torch.SymInt)) else value


@cached_program
def series_program(spec: tuple[SeriesConv, ...], channels: int, shapes: Shapes) -> str:
    """Raises if the spec is wrong, or does not fit the shapes."""
    if not spec or not all(isinstance(conv, SeriesConv) for conv in spec):
        raise TypeError(f"spec must list one or more SeriesConv, got {spec}")
    program = Builder(shapes)
    x = program.step("read", width=channels, tensor=0)
    inputs = []  # of each convolution since the last residual
    for conv in spec:
        inputs.append(x)
        weight = program.take_weight(program.width(x))
        _check_conv(conv, weight["taps"], len(inputs))
        x = program.activate(x, conv.before, conv.negative_slope)
        x = program.drop(x, conv.input_dropout, conv.channel_dropout)
        x = program.convolve(x, weight, dilation=conv.dilation, padding=conv.left_padding(weight["taps"]))
        x = program.activate(x, conv.activation, conv.negative_slope)
        x = program.drop(x, conv.dropout, conv.channel_dropout)
        if conv.residual:
            skip, inputs = inputs[-conv.residual], []
            widths = program.width(skip), program.width(x)
            if conv.shortcut:
                x = program.convolve(skip, program.take_weight(*widths, 1), x)
            elif widths[0] == widths[1]:
                x = program.step("add", x, skip)
            else:
                raise ValueError(f"a residual from {widths[0]} to {widths[1]} channels needs shortcut=True")
        x = program.activate(x, conv.after, conv.negative_slope)
    program.step("write", x, tensor=0)
    return program.finish()


def _check_conv(conv: SeriesConv, taps: int, open_convs: int) -> None:
    check_count("dilation", conv.dilation)
    if conv.dilation * taps > 2**60:
        raise ValueError(f"dilation times kernel size must be at most 2**60, got {conv.dilation} and {taps}")
    if isinstance(conv.padding, str):
        check_choice("padding", conv.padding, ("same", "causal"))
    elif operator.index(conv.padding) not in range((span := conv.dilation * (taps - 1)) + 1):
        raise ValueError(f"padding must be from 0 to dilation*(kernel_size-1) = {span}, got {conv.padding}")
    for name in ("before", "activation", "after"):
        if getattr(conv, name) is not None:
            check_choice(name, getattr(conv, name), ACTIVATIONS)
    check_count("residual", conv.residual, least=int(conv.shortcut))
    if conv.residual > open_convs:
        raise ValueError(
            f"residual={conv.residual} reaches past the start or into another residual: "
            f"it can span at most {open_convs} here"
        )
