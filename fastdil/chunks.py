"""A causal stage on one chunk of frames, in plain PyTorch, and two ways to keep what came before it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdil.spec import Stage, StageOutputs, table_of


def reaches(spec: Stage) -> list[int]:
    """How many frames back each layer reads."""
    sides = spec.convs_per_layer
    return [spec.anchor * max(spec.dilations[i * sides : (i + 1) * sides]) for i in range(spec.depth)]


def silence(spec: Stage, parameters: Sequence[Tensor], batch: int) -> list[Tensor]:
    """Each layer's (B,C,reach) inputs before the first frame."""
    return [parameters[0].new_zeros(batch, len(parameters[0]), reach) for reach in reaches(spec)]


class Tail:
    """A layer's last inputs (B,C,reach), oldest first. It edits no tensor, so it can be exported."""

    def __init__(self, inputs: Tensor) -> None:
        self.inputs = inputs

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor, dilation: int) -> Tensor:
        first = self.inputs.shape[2] - (weight.shape[2] - 1) * dilation
        return F.conv1d(torch.cat([self.inputs[..., first:], x], 2), weight, bias, dilation=dilation)

    def remember(self, x: Tensor) -> None:
        self.inputs = torch.cat([self.inputs, x], 2)[..., x.shape[2] :]


class Ring:
    """A layer's last inputs (B,C,reach), frame n at place n % reach. A chunk costs only its own frames."""

    def __init__(self, inputs: Tensor) -> None:
        self.inputs, self.frames = inputs, 0

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor, dilation: int) -> Tensor:
        # No tap of a short chunk reads the frames between the taps, so those are left out.
        step = min(dilation, x.shape[2])
        starts = range(self.frames - (weight.shape[2] - 1) * dilation, self.frames, dilation)
        earlier = [piece for start in starts for piece in self._pieces(start, step)]
        return F.conv1d(torch.cat([*earlier, x], 2), weight, bias, dilation=step)

    def remember(self, x: Tensor) -> None:
        self.frames += x.shape[2]
        if count := min(x.shape[2], self.inputs.shape[2]):
            pieces = self._pieces(self.frames - count, count)
            sources = x[..., -count:].split([piece.shape[2] for piece in pieces], 2)
            for piece, source in zip(pieces, sources, strict=True):
                piece.copy_(source)

    def _pieces(self, start: int, count: int) -> list[Tensor]:
        """The places of `count` frames from frame `start`: two pieces if they wrap around."""
        place, reach = start % self.inputs.shape[2], self.inputs.shape[2]
        piece = self.inputs[..., place : place + count]
        return [piece] if place + count <= reach else [piece, self.inputs[..., : place + count - reach]]


def run_chunk(
    spec: Stage, parameters: Sequence[Tensor], histories: Sequence[Tail | Ring], x: Tensor
) -> StageOutputs:
    table, dilations = table_of(spec, parameters), iter(spec.dilations)
    x = x.softmax(1) if spec.softmax else x
    if table.input is not None:
        x = F.conv1d(x, *table.input.tensors(parameters))
    for (*dilated, mix), history in zip(table.layers, histories, strict=True):
        sides = [history.convolve(x, *conv.tensors(parameters), next(dilations)) for conv in dilated]
        history.remember(x)
        hidden, tensors = torch.cat(sides, 1) if len(sides) > 1 else sides[0], mix.tensors(parameters)
        x = x + (
            F.conv1d(hidden, *tensors).relu()
            if spec.form == "official"
            else F.conv1d(hidden.relu(), *tensors)
        )
    if table.output is None:
        return StageOutputs(None, x.contiguous())
    return StageOutputs(F.conv1d(x, *table.output.tensors(parameters)), x if spec.return_features else None)


class RingStage:
    """`cpu.ChunkedStage` for any device and dtype."""

    def __init__(self, spec: Stage, parameters: Sequence[Tensor], batch: int) -> None:
        self.spec = spec
        self.use(parameters)
        self.rings = silence(spec, self._parameters, batch)
        self._histories = [Ring(inputs) for inputs in self.rings]

    def use(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = [parameter.detach() for parameter in parameters]

    def __call__(self, x: Tensor) -> StageOutputs:
        return run_chunk(self.spec, self._parameters, self._histories, x.detach())
