"""A whole model with its data and loss, from which the model cases are made."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import fastdil
from bench import plain
from bench.case import Batch, Case
from bench.conversions import swapped, with_weights_of

SEGMENT_FRAMES = 300


def segment_labels(batch: int, frames: int, classes: int) -> Tensor:
    """(B,T) labels that hold for 20 seconds each."""
    segments = torch.randint(classes, (batch, frames // SEGMENT_FRAMES + 1))
    return segments[:, torch.arange(frames) // SEGMENT_FRAMES]


class Segmenter(nn.Module):
    """Returns a model's logits or, given a loss, the loss and then the logits."""

    def __init__(
        self, model: nn.Module, loss: nn.Module | None, transposed: bool, by_lengths: bool = False
    ) -> None:
        super().__init__()
        self.model, self.loss, self.transposed, self.by_lengths = model, loss, transposed, by_lengths

    def forward(
        self, x: Tensor, target: Tensor, mask: Tensor | None = None, lengths: Tensor | None = None
    ) -> Any:
        padding = {"lengths": lengths} if self.by_lengths else {} if mask is None else {"mask": mask}
        logits = self.model(x.transpose(1, 2) if self.transposed else x, **padding)
        return logits if self.loss is None else (self.loss(logits, target, **padding), logits.detach())


@dataclass(frozen=True)
class Workload:
    """By default MS-TCN++ with the paper's sizes, on one video's I3D features."""

    model: str = "MS_TCN2"
    depths: tuple[int, ...] = (11, 10, 3)  # the class's arguments before the width
    width: int = 64
    dim: int = 2048
    classes: int = 19
    options: Mapping[str, Any] = field(default_factory=dict)
    batch: int = 1
    padding: str | None = None  # how fastdil is told of a ragged batch: "mask" or "lengths"
    transposed: bool = False  # features are stored as (B,T,D)
    weights: Mapping[str, Tensor] | None = None

    def case(self, name: str, mode: str, frames: tuple[int, ...], swap: bool = False, **fields: Any) -> Case:
        training, by_lengths = mode == "training", self.padding == "lengths"

        def as_written() -> nn.Module:
            loss = plain.SegmentationLoss(self._peer_smoothing(frames[0])) if training else None
            return Segmenter(self._plain_model(), loss, self.transposed)

        def around(model: nn.Module) -> nn.Module:
            return Segmenter(
                model, fastdil.SegmentationLoss() if training else None, self.transposed, by_lengths
            )

        def swapped_alone(peer: Any) -> nn.Module:
            swapped(peer.model, self._layers())
            return peer

        fused: dict[str, Any] = {
            "fastdil": lambda peer: around(with_weights_of(peer.model, self.build(fastdil)))
        }
        if swap:
            fused["swapped"] = lambda peer: around(swapped(peer.model, self._layers()))
        if swap and training:
            fused["swapped-plain-loss"] = swapped_alone
        return Case(name, mode, frames, self.inputs, as_written, fused, **fields)

    def build(self, library: Any, **options: Any) -> nn.Module:
        sizes = (*self.depths, self.width, self.dim, self.classes)
        return getattr(library, self.model)(*sizes, **self.options, **options)

    def inputs(self, frames: int) -> Batch:
        x = torch.rand((self.batch, frames, self.dim) if self.transposed else (self.batch, self.dim, frames))
        target = segment_labels(self.batch, frames, self.classes)
        if self.weights:  # labels that it gets right give a trained model its usual tiny gradients
            with torch.no_grad():
                target = Segmenter(self._plain_model(), None, self.transposed).eval()(x, target)[-1].argmax(1)
        if self.padding is None:
            return x, target
        lengths = self._lengths(frames)
        valid = torch.arange(frames) < lengths[:, None]
        return x, target.where(valid, -100), valid[:, None].float(), lengths

    def _plain_model(self) -> nn.Module:
        model = self.build(plain, mask_projection=self.padding == "lengths")
        if self.weights:
            model.load_state_dict(self.weights)
        return model

    def _layers(self) -> int:
        if self.model == "MS_TCN2":
            return self.depths[0] + self.depths[1] * self.depths[2]
        return self.depths[0] * self.depths[1]

    def _lengths(self, frames: int) -> Tensor:
        """Evenly spread from all of the frames down to half of them."""
        return torch.linspace(frames, frames / 2, self.batch).ceil().long()

    def _peer_smoothing(self, frames: int) -> float:
        """With `lengths`, the term is a mean over the valid pairs; the official one is over all pairs."""
        if self.padding != "lengths":
            return 0.15
        return 0.15 * self.batch * (frames - 1) / int((self._lengths(frames) - 1).sum())


MS_TCN2 = Workload()
MS_TCN = Workload("MultiStageModel", (4, 10))
