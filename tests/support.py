"""Comparisons with float64, and inputs to compare on."""

import math
from dataclasses import dataclass, replace
from itertools import compress
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from fastdil import functional, reference
from fastdil.padding import valid_frames
from fastdil.spec import AttentionStage, Stage, Window, parameter_table, table_of

FLOAT32_BOUND = 1e-5
FULL_SIZE_GRADIENT_BOUND = 2e-3


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def assert_agree(actual, expected, bound=FLOAT32_BOUND):
    """Compares two dicts of tensors. A NaN never agrees."""
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert not {name: error for name, error in errors.items() if not error <= bound}


def assert_within_twice_eagers_error(fused, eager, exact):
    errors = {name: [relative_error(run[name], exact[name]) for run in (fused, eager)] for name in exact}
    assert not {name: pair for name, pair in errors.items() if not pair[0] <= max(2 * pair[1], 1e-6)}


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    assert not [name for name in expected if not torch.equal(actual[name], expected[name])]


def with_layout(x, layout):
    """The same values in other memory: "transposed", or "sliced" out of a buffer of NaN."""
    if layout == "transposed":
        return x.transpose(-1, -2).contiguous().transpose(-1, -2)
    if layout in ("sliced", "strided"):
        step = 2 if layout == "strided" else 1
        buffer = x.new_full((*x.shape[:-2], x.shape[-2] + 2, x.shape[-1] * step + 3), math.nan)
        return buffer[..., 1:-1, 3::step].copy_(x)
    return x.clone()


def draw_padding(kind, batch, frames):
    """A mask and lengths, of which `kind` names the one that is not None."""
    if kind == "lengths":
        return None, torch.randint(1, frames + 1, (batch,))
    if kind == "bool mask":
        return torch.rand(batch, frames) < 0.8, None
    if kind == "float mask":
        return torch.rand(batch, frames).add(0.5) * (torch.rand(batch, frames) < 0.8), None
    return None, None


def fill_padding(x, lengths, value=math.nan):
    if lengths is None:
        return x
    return torch.where(valid_frames(lengths, x.shape[-1])[:, None], x, value)


def to(device, *tensors):
    return [None if tensor is None else tensor.to(device) for tensor in tensors]


def model_results(model, x, *args, **kwargs):
    """A module's output, and the gradients of a fixed random function of it."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    output = model(x, *args, **kwargs)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    output.backward(direction.to(output))
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"output": output.detach(), "x": x.grad, **grads}


class ReluMargin(TorchFunctionMode):
    """Finds how near to zero any ReLU's input comes. Padding is exactly zero, which does no harm."""

    margin = math.inf

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.relu:
            self.margin = min(self.margin, float(args[0].detach().abs().where(args[0] != 0, 1).min()))
        return function(*args, **(kwargs or {}))


@dataclass
class StageCase:
    spec: Stage
    x: torch.Tensor
    parameters: list
    mask: torch.Tensor | None = None
    lengths: torch.Tensor | None = None
    layout: str = "contiguous"
    context: torch.Tensor | None = None

    @classmethod
    def random(cls, spec, batch, frames, width, inputs=7, classes=5, padding=None, layout="contiguous"):
        inputs = inputs if spec.project_in else width
        parameters = [
            torch.randn(shape) / (math.sqrt(math.prod(shape[1:])) if len(shape) > 1 else 3)
            for shape in parameter_table(spec, inputs, width, classes).shapes
        ]
        mask, lengths = draw_padding(padding, batch, frames)
        x = fill_padding(torch.randn(batch, inputs, frames), lengths)
        return cls(spec, x, parameters, mask, lengths, layout)

    @classmethod
    def draw(cls, spec, *args, **kwargs):
        """A random case that float32 can get right."""
        for _ in range(200):
            case = cls.random(spec, *args, **kwargs)
            if replace(case, spec=spec._replace(dropout=[0.0] * len(spec.dropout))).is_well_conditioned():
                return case
        raise AssertionError("this case is too large to keep every ReLU away from zero")

    @classmethod
    def steady(cls, spec, *args, **kwargs):
        """A case with each ReLU held on or off: in low precision, chance flips swamp all other error."""
        case, per_layer = cls.random(spec, *args, **kwargs), 2 * spec.convs_per_layer + 2
        biases_before_relu = [per_layer - 1] if spec.form == "official" else range(1, per_layer - 2, 2)
        for layer in range(spec.depth):
            for place in biases_before_relu:
                index = 2 * spec.project_in + layer * per_layer + place
                case.parameters[index].sign_()
                case.parameters[index - 1].div_(20)
        return case

    def is_well_conditioned(self):
        """A ReLU at all but zero, or a sum that cancels, would defeat any float32 code."""
        with ReluMargin() as probe:
            reference.stage(self.spec, self.x, self.parameters, self.mask, self.lengths, self.context)
        if probe.margin < 1e-5:
            return False
        eager, exact = self.plain(dtype=torch.float32), self.plain()
        return all(relative_error(eager[name], exact[name]) < FLOAT32_BOUND / 5 for name in exact)

    def rounded_to(self, dtype):
        parameters = [parameter.to(dtype).float() for parameter in self.parameters]
        context = None if self.context is None else self.context.to(dtype).float()
        return replace(self, x=self.x.to(dtype).float(), parameters=parameters, context=context)

    def fused(self, device, dtype=torch.float32, **options):
        def run(x, parameters, mask, lengths, context):
            return functional.stage(x, self.spec, parameters, mask, lengths=lengths, context=context)

        return self._results(run, device, dtype, **options)

    def plain(self, device="cpu", dtype=torch.float64, **options):
        return self._results(lambda *args: reference.stage(self.spec, *args), device, dtype, **options)

    def _results(self, run, device, dtype, wanted=lambda name: True, used=("logits", "features")):
        """The outputs, and the `wanted` gradients of a fixed random function of the `used` ones."""
        x = with_layout(self.x.to(device, dtype), self.layout)
        parameters = [parameter.to(device, dtype, copy=True) for parameter in self.parameters]
        inputs = {"x": x} | {f"parameter {i}": parameter for i, parameter in enumerate(parameters)}
        context = self.context
        if context is not None:
            context = inputs["context"] = with_layout(context.to(device, dtype), self.layout)
        inputs = {name: tensor.requires_grad_() for name, tensor in inputs.items() if wanted(name)}
        outputs = run(x, parameters, *to(device, self.mask, self.lengths), context)._asdict()
        outputs = {name: output for name, output in outputs.items() if output is not None and name in used}
        if not inputs:
            return outputs
        generator = torch.Generator().manual_seed(1)
        directions = [
            with_layout(torch.randn(output.shape, generator=generator).bfloat16().to(output), self.layout)
            for output in outputs.values()
        ]
        grads = torch.autograd.grad(
            list(outputs.values()), list(inputs.values()), directions, materialize_grads=True
        )
        return outputs | dict(zip(inputs, grads, strict=True))


class AttentionCase(StageCase):
    @classmethod
    def random(cls, spec, batch, frames, width, *args, decoder=False, **kwargs):
        case = super().random(spec, batch, frames, width, *args, **kwargs)
        case.context = fill_padding(torch.randn(batch, width, frames), case.lengths) if decoder else None
        return case

    @classmethod
    def steady(cls, spec, *args, **kwargs):
        case = cls.random(spec, *args, **kwargs)
        for conv in table_of(spec, case.parameters).convs:
            if conv.role in ("dilated", "value"):
                case.parameters[conv.bias].sign_()
                case.parameters[conv.weight].div_(12 if conv.role == "dilated" else 6)
        return case

    def is_well_conditioned(self):
        """The norm magnifies the rounding of a channel that barely passes its ReLU. Eager may miss that by
        luck, so the exact result must also stand a change in the weights' last bits."""
        if not super().is_well_conditioned():
            return False
        generator, exact = torch.Generator().manual_seed(2), self.plain()
        parameters = [p * (1 + 2**-23 * torch.randn(p.shape, generator=generator)) for p in self.parameters]
        moved = replace(self, parameters=parameters).plain()
        return all(relative_error(moved[name], exact[name]) < FLOAT32_BOUND / 4 for name in exact)

    def _results(self, *args, **options):
        """A bias's gradient may all but cancel, as a key's does, so it forms one vector with its weight's.

        With one frame the scores' gradients cancel too, and the whole layer forms one vector.
        """
        results, is_lone = super()._results(*args, **options), self.x.shape[2] == 1
        for index, layer in enumerate(table_of(self.spec, self.parameters).layers):
            for convs in [layer] if is_lone else [[conv] for conv in layer]:
                names = [f"parameter {place}" for conv in convs for place in (conv.weight, conv.bias)]
                if grads := [results.pop(name).flatten() for name in names if name in results]:
                    results[f"layer {index}" if is_lone else f"{convs[0].role} {index}"] = torch.cat(grads)
        return results


@dataclass
class WindowCase:
    window: Window
    inputs: dict  # the query, the key and the value
    mask: torch.Tensor | None = None
    lengths: torch.Tensor | None = None
    layout: str = "contiguous"

    @classmethod
    def random(cls, window, batch, frames, key_width, value_width, padding=None, layout="contiguous"):
        """Its values are exact in bfloat16."""
        mask, lengths = draw_padding(padding, batch, frames)
        inputs = {
            name: fill_padding(torch.randn(batch, width, frames).bfloat16().float(), lengths)
            for name, width in [("query", key_width), ("key", key_width), ("value", value_width)]
        }
        return cls(window, inputs, mask, lengths, layout)

    def fused(self, device, dtype=torch.float32):
        def run(window, query, key, value, mask, lengths):
            return functional.window_attention(
                query, key, value, window.size, mask, lengths=lengths, window_form=window.form
            )

        return self._results(run, device, dtype)

    def plain(self, device="cpu", dtype=torch.float64):
        return self._results(reference.window_attention, device, dtype)

    def _results(self, run, device, dtype):
        inputs = [
            with_layout(x.to(device, dtype), self.layout).requires_grad_() for x in self.inputs.values()
        ]
        result = run(self.window, *inputs, *to(device, self.mask, self.lengths))
        direction = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
        grads = torch.autograd.grad(result, inputs, with_layout(direction.to(result), self.layout))
        return {"result": result, **dict(zip(self.inputs, grads, strict=True))}


def drawn_masks(case, device, seed):
    """(L,B,C,T): with no weights, layer l adds 2^l wherever it keeps a unit."""
    parameters = [torch.zeros_like(parameter) for parameter in case.parameters]
    per_layer = len(parameters) // len(case.spec.dropout)
    for layer, rate in enumerate(case.spec.dropout):
        parameters[(layer + 1) * per_layer - 1] += 2**layer * (1 - rate)
    probe = replace(case, x=torch.zeros_like(case.x), parameters=parameters, mask=None)
    torch.manual_seed(seed)
    sums = probe.fused(device, wanted=lambda name: False)["features"].cpu()
    assert (sums - sums.round()).abs().max() < 1e-4, "kept units are scaled by 1/(1-p)"
    return torch.stack([(sums.round().long() >> layer) & 1 for layer in range(len(case.spec.dropout))])


def assert_agree_under_dropout(case, device):
    """The reference is given the masks that the kernels draw."""
    masks = compress(drawn_masks(case, device, seed=3), case.spec.dropout)
    torch.manual_seed(3)
    fused = case.fused(device)
    with mock.patch("torch.nn.functional.dropout", lambda x, rate: x * next(masks) / (1 - rate)):
        assert_agree(fused, case.plain())


def stack(form, dilations, dropout=0.0, **options):
    depth = len(dilations) // (1 if form == "residual" else 2)
    return Stage(form, dilations, [dropout] * depth, **options)


def whole_stage(form, dilations, dropout=0.0, **options):
    return stack(form, dilations, dropout, project_in=True, project_out=True, **options)


def attention_stack(form, dilations, key_width=8, value_width=8, dropout=0.0, **options):
    return AttentionStage(form, dilations, [dropout] * len(dilations), key_width, value_width, **options)


def whole_attention_stage(*args, **options):
    return attention_stack(*args, project_in=True, project_out=True, return_features=True, **options)


FORMS = ["residual", "official", "paper"]
