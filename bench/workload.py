"""A whole model with its data and loss, from which the model cases are made."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastdil
from bench import plain
from bench.case import Batch, Case
from bench.conversions import swapped, with_weights_of
from fastdil import asformer, asrf

SEGMENT_FRAMES = 300


def segment_labels(batch: int, frames: int, classes: int) -> Tensor:
    """(B,T) labels that hold for 20 seconds each."""
    segments = torch.randint(classes, (batch, frames // SEGMENT_FRAMES + 1))
    return segments[:, torch.arange(frames) // SEGMENT_FRAMES]


def tensors_in(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [x for item in value for x in tensors_in(item)]


class Segmenter(nn.Module):
    """Returns a model's logits or, given a loss, the loss and then the logits."""

    def __init__(self, workload: "Workload", model: Any, loss: nn.Module | None, fused: bool = False) -> None:
        super().__init__()
        self.model, self.loss = model, loss
        self.transposed, self.loss_takes_features = workload.transposed, workload.loss_takes_features
        self.by_lengths = fused and workload.padding == "lengths"

    def train(self, mode: bool = True) -> "Segmenter":
        super().train(mode)
        if self.loss is not None:
            self.model.training = True  # dropout may be off, but ASRF must still return every stage
        return self

    def arguments(
        self, x: Tensor, target: Tensor, mask: Tensor | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """A batch as the model's input, the target, and the keyword that tells of padding."""
        padding = {"lengths": lengths} if self.by_lengths else {} if mask is None else {"mask": mask}
        return x.transpose(1, 2) if self.transposed else x, target, padding

    def forward(self, *batch: Tensor) -> Any:
        x, target, padding = self.arguments(*batch)
        logits = self.model(x, **padding)
        if self.loss is None:
            return logits
        loss = self.loss(logits, target, *[x] * self.loss_takes_features, **padding)
        return loss, *(one.detach() for one in tensors_in(logits))


@dataclass(frozen=True)
class Workload:
    """By default MS-TCN++ with the paper's sizes, on one video's I3D features."""

    model: str = "MS_TCN2"
    depths: tuple[int, ...] = (11, 10, 3)  # the class's arguments other than its three sizes
    width: int = 64
    dim: int = 2048
    classes: int = 19
    options: Mapping[str, Any] = field(default_factory=dict)
    batch: int = 1
    padding: str | None = None  # how fastdil is told of a ragged batch: "mask" or "lengths"
    transposed: bool = False  # features are stored as (B,T,D)
    weights: Mapping[str, Tensor] | None = None

    loss_takes_features = False

    def case(
        self,
        name: str,
        mode: str,
        frames: tuple[int, ...],
        swap: bool = False,
        train_step: bool = False,
        freeze: bool = True,
        beside_float32: bool = False,
        **fields: Any,
    ) -> Case:
        """The switches add contestants, in the modes that they apply to."""
        training = mode == "training"

        def as_written() -> nn.Module:
            return Segmenter(self, self._plain_model(), self.plain_loss() if training else None)

        def around(model: nn.Module) -> nn.Module:
            return Segmenter(self, model, self.fused_loss() if training else None, fused=True)

        def swapped_alone(peer: Any) -> nn.Module:
            swapped(peer.model, self._layers())
            return peer

        fused: dict[str, Any] = {
            "fastdil": lambda peer: around(with_weights_of(peer.model, self.build_fused()))
        }
        if train_step if training else freeze:
            fused["TrainStep" if training else "freeze"] = fused["fastdil"]
        if beside_float32:
            fused[f"{list(fused)[-1]}-float32"] = fused["fastdil"]
        if swap:
            fused["swapped"] = lambda peer: around(swapped(peer.model, self._layers()))
        if swap and training:
            fused["swapped-plain-loss"] = swapped_alone
        pad = pad_batch if self.padding is None and not self.transposed else None
        return Case(name, mode, frames, self.inputs, as_written, fused, pad=pad, **fields)

    def build(self, library: Any, **options: Any) -> nn.Module:
        sizes = (*self.depths, self.width, self.dim, self.classes)
        return getattr(library, self.model)(*sizes, **self.options, **options)

    def build_plain(self) -> nn.Module:
        return self.build(plain, mask_projection=self.padding != "mask")

    def build_fused(self) -> nn.Module:
        return self.build(fastdil)

    def plain_loss(self) -> nn.Module:
        return plain.SegmentationLoss(valid_pairs=self.padding != "mask")

    def fused_loss(self) -> nn.Module:
        return fastdil.SegmentationLoss()

    def inputs(self, frames: int) -> Batch:
        x = torch.rand((self.batch, frames, self.dim) if self.transposed else (self.batch, self.dim, frames))
        target = segment_labels(self.batch, frames, self.classes)
        if self.weights:  # labels that it gets right give a trained model its usual tiny gradients
            with torch.no_grad():
                target = Segmenter(self, self._plain_model(), None).eval()(x, target)[-1].argmax(1)
        if self.padding is None:
            return x, target
        lengths = torch.linspace(frames, frames / 2, self.batch).ceil().long()
        valid = torch.arange(frames) < lengths[:, None]
        return x, target.where(valid, -100), valid[:, None].float(), lengths

    def _plain_model(self) -> nn.Module:
        model = self.build_plain()
        if self.weights:
            model.load_state_dict(self.weights)
        return model

    def _layers(self) -> int:
        if self.model == "MS_TCN2":
            return self.depths[0] + self.depths[1] * self.depths[2]
        return self.depths[0] * self.depths[1]


class ASFormerWorkload(Workload):
    def build_plain(self) -> nn.Module:
        return self.build(plain, channel_masking_rate=0.3)

    def build_fused(self) -> nn.Module:
        return self.build(asformer, channel_masking_rate=0.3)


class ASRFWorkload(Workload):
    loss_takes_features = True

    def build(self, library: Any, **options: Any) -> nn.Module:
        return getattr(library, self.model)(self.dim, self.width, self.classes, *self.depths)

    def build_fused(self) -> nn.Module:
        return self.build(asrf)

    def plain_loss(self) -> nn.Module:
        return plain.ASRFLoss(torch.linspace(0.5, 2, self.classes), float(SEGMENT_FRAMES))

    def fused_loss(self) -> nn.Module:
        return asrf.ASRFLoss(torch.linspace(0.5, 2, self.classes), SEGMENT_FRAMES)


def pad_batch(batch: Batch, frames: int) -> Batch:
    """Whole videos as a longer batch with a mask, on which a plain model gives the same results."""
    x, target = batch
    after = (0, frames - x.shape[2])
    return F.pad(x, after), F.pad(target, after, value=-100), F.pad(torch.ones_like(x[:, :1]), after)


MS_TCN2 = Workload()
MS_TCN = Workload("MultiStageModel", (4, 10))
ASFORMER = ASFormerWorkload("MyTransformer", (3, 10, 2, 2))
ASRF = ASRFWorkload("ActionSegmentRefinementFramework", (4, 10))
