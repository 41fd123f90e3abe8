"""Cases of `conv_series`, and the dropout masks that a program draws."""

import math
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fastdil import functional, reference
from fastdil.backends import cpu
from fastdil.program import Builder, steps_of
from tests.support import fill_padding, with_layout


@contextmanager
def programs_run():
    """Yields a list of the calls that reach the kernels."""
    calls, forward = [], cpu.program_forward
    with mock.patch.object(cpu, "program_forward", lambda *args: (calls.append(args[0]), forward(*args))[1]):
        yield calls


@contextmanager
def with_masks_of(call):
    """Makes torch's dropout use the masks of this call. Each comes from a program with only its draw."""
    batch, _, frames = call.inputs[0].shape
    masks = []
    for number, step in enumerate(steps_of(call.program.steps)):
        if step.kind.startswith("draw"):
            probe = Builder()
            for _ in range(number):  # a mask depends on its step's place
                ones = probe.step("read", width=step.width, tensor=0)
            probe.step("write", probe.drop(ones, step.factor, step.kind == "draw_channels"), tensor=0)
            inputs = [torch.ones(batch, step.width, frames)]
            own = call._replace(program=call.program._replace(steps=probe.finish()), inputs=inputs)
            results = cpu.allocate_program(own, [], backward=False)
            cpu.program_forward(own, [], results)
            masks.append(results[0] != 0)

    def dropout(x, rate, *_):
        return x * masks.pop(0) / (1 - rate) if rate else x

    with mock.patch.object(F, "dropout", dropout), mock.patch.object(F, "dropout1d", dropout):
        yield
    assert not masks


class Kinks(TorchFunctionMode):
    """Finds how near a ReLU's input comes to zero, where rounding would flip its gradient."""

    margin = math.inf

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.relu, F.relu, F.leaky_relu):
            self.margin = min(self.margin, float(args[0].detach().abs().where(args[0] != 0, 1).min()))
        return function(*args, **(kwargs or {}))


@dataclass
class SeriesCase:
    spec: tuple
    x: torch.Tensor
    parameters: list
    lengths: torch.Tensor | None = None
    layout: str = "contiguous"

    @classmethod
    def random(cls, spec, widths, taps, batch, frames, ragged=False, layout="contiguous", bias=lambda: True):
        """`widths` has that of the input, and then of each convolution's output."""
        parameters = []
        for index, conv in enumerate(spec):
            shapes = [(widths[index + 1], widths[index], taps[index])]
            shapes += [(widths[index + 1], widths[index + 1 - conv.residual], 1)] if conv.shortcut else []
            for shape in shapes:
                weight = torch.randn(shape) / math.sqrt(shape[1] * shape[2])
                parameters += [weight, torch.randn(shape[0]) / 3 if bias() else None]
        lengths = torch.randint(1, frames + 1, (batch,)) if ragged else None
        x = fill_padding(torch.randn(batch, widths[0], frames), lengths)
        return cls(tuple(spec), x, parameters, lengths, layout)

    def fused(self, dtype=torch.float32, **options):
        def run(x, parameters):
            with programs_run() as calls:
                result = functional.conv_series(x, self.spec, parameters, lengths=self.lengths)
            (self.call,) = calls
            return result

        return self._results(run, dtype, **options)

    def plain(self, dtype=torch.float64, **options):
        return self._results(
            lambda *args: reference.conv_series(self.spec, *args, self.lengths), dtype, **options
        )

    def _results(self, run, dtype, wanted=lambda name: True):
        """The result, and the `wanted` gradients of a fixed random function of it."""
        x = with_layout(self.x.to(dtype), self.layout)
        parameters = [None if one is None else one.to(dtype, copy=True) for one in self.parameters]
        inputs = {"x": x} | {f"parameter {i}": one for i, one in enumerate(parameters) if one is not None}
        inputs = {name: tensor.requires_grad_() for name, tensor in inputs.items() if wanted(name)}
        result = run(x, parameters)
        if not inputs:
            return {"result": result}
        direction = (
            torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(result)
        )
        direction = with_layout(fill_padding(direction, self.lengths), self.layout)
        grads = torch.autograd.grad(result, list(inputs.values()), direction)
        return {"result": result.detach(), **dict(zip(inputs, grads, strict=True))}
