"""Two ways to keep the frames before a chunk, so that `reference.stage` can run a causal stage on it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdil import reference
from fastdil.reference import Filters
from fastdil.spec import Stage, StageOutputs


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

    def __call__(self, x: Tensor, filters: Filters) -> list[Tensor]:
        reach, joined = self.inputs.shape[2], torch.cat([self.inputs, x], 2)
        self.inputs = joined[..., x.shape[2] :]
        return [
            F.conv1d(joined[..., reach - (weight.shape[2] - 1) * dilation :], weight, bias, dilation=dilation)
            for weight, bias, dilation in filters
        ]


class Ring:
    """A layer's last inputs (B,C,reach). Frame n is at place n % reach, so a new chunk moves no old frame."""

    def __init__(self, inputs: Tensor) -> None:
        self.inputs, self.frames = inputs, 0

    def __call__(self, x: Tensor, filters: Filters) -> list[Tensor]:
        sides = [self._convolve(x, *one) for one in filters]
        self.frames += x.shape[2]
        if count := min(x.shape[2], self.inputs.shape[2]):
            pieces = self._pieces(self.frames - count, count)
            sources = x[..., -count:].split([piece.shape[2] for piece in pieces], 2)
            for piece, source in zip(pieces, sources, strict=True):
                piece.copy_(source)
        return sides

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor, dilation: int) -> Tensor:
        # A chunk that is shorter than the dilation reads only as many frames at each tap as it has itself.
        step = min(dilation, x.shape[2])
        starts = range(self.frames - (weight.shape[2] - 1) * dilation, self.frames, dilation)
        earlier = [piece for start in starts for piece in self._pieces(start, step)]
        return F.conv1d(torch.cat([*earlier, x], 2), weight, bias, dilation=step)

    def _pieces(self, start: int, count: int) -> list[Tensor]:
        """The places of `count` frames from frame `start`: two pieces if they wrap around."""
        place, reach = start % self.inputs.shape[2], self.inputs.shape[2]
        piece = self.inputs[..., place : place + count]
        return [piece] if place + count <= reach else [piece, self.inputs[..., : place + count - reach]]


class RingStage:
    """A stream's stage in plain PyTorch, with the methods of `cpu.ChunkedStage`."""

    def __init__(self, spec: Stage, parameters: Sequence[Tensor], batch: int) -> None:
        self.spec = spec
        self.use(parameters)
        self.rings = silence(spec, self._parameters, batch)
        self._histories = [Ring(inputs) for inputs in self.rings]

    def use(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = [parameter.detach() for parameter in parameters]

    def __call__(self, x: Tensor) -> StageOutputs:
        return reference.stage(self.spec, x.detach(), self._parameters, histories=self._histories)
