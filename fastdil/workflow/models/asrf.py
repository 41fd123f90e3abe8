"""ASRF, and its boundary branch on another backbone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fastdil import asrf
from fastdil.asrf.loss import BOUNDARY_WEIGHT
from fastdil.asrf.voting import vote_in_pieces
from fastdil.workflow.data.videos import Video
from fastdil.workflow.models.recipe import Outputs, Recipe, count_modules
from fastdil.workflow.runs.checkpoints import Weights

MOST_BRANCH_LAYERS = 10  # ASRF's own depth


class Voting(Recipe):
    """For a model that returns class logits and boundary logits."""

    def last_logits(self, output: Any) -> Tensor:
        return output[0][-1]

    def outputs(self, model: Any, x: Tensor, lengths: Sequence[int] | None = None) -> Outputs:
        (logits, boundaries), features = model(x, lengths=lengths, return_features=True)
        return Outputs(logits[None], features, boundaries)

    def label(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        assert outputs.boundaries is not None
        return vote_in_pieces(outputs.stages[-1].softmax(1), outputs.boundaries)


class ASRF(Voting):
    takes = ("stages", "boundary_stages", "layers", "width", "dropout")

    @classmethod
    def defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        stages = given.get("stages", 4)
        return {"layers": 10, "boundary_stages": stages, "smoothing": 1.0, "class_weights": True}

    @classmethod
    def recognise(cls, weights: Weights) -> dict[str, Any] | None:
        if "conv_bound.weight" not in weights or "conv_cls.weight" not in weights:
            return None
        width, feature_dim, _ = weights["conv_in.weight"].shape
        return {
            "feature_dim": feature_dim,
            "num_classes": len(weights["conv_cls.weight"]),
            "width": width,
            "stages": 1 + count_modules(weights, "asb."),
            "boundary_stages": 1 + count_modules(weights, "brb."),
            "layers": count_modules(weights, "shared_layers."),
        }

    def build(self, feature_dim: int, num_classes: int) -> nn.Module:
        s = self.settings
        sizes = feature_dim, s.width, num_classes, s.stages, s.layers
        return asrf.ActionSegmentRefinementFramework(
            *sizes, n_stages_brb=s.boundary_stages, dropout=s.dropout
        )

    def criterion(self, videos: Sequence[Video], num_classes: int) -> nn.Module:
        s, (class_weight, pos_weight) = self.settings, _loss_weights(videos, num_classes)
        smoothing = 0.0 if s.loss == "ce" else s.smoothing
        return asrf.ASRFLoss(
            class_weight if s.class_weights else None, pos_weight, smoothing=smoothing, tau=s.tau
        )


@dataclass
class WithBoundaries(Voting):
    """`--boundaries`: the backbone trains as it would alone, with the boundaries' loss added to its own."""

    backbone: Recipe

    def build(self, feature_dim: int, num_classes: int) -> nn.Module:
        s, backbone = self.settings, self.backbone.build(feature_dim, num_classes)
        layers = min(s.layers, MOST_BRANCH_LAYERS)
        return asrf.WithBoundaries(backbone, s.width, s.boundary_stages, layers, dropout=s.dropout)

    def criterion(self, videos: Sequence[Video], num_classes: int) -> nn.Module:
        _, pos_weight = _loss_weights(videos, num_classes)
        return _BothLosses(self.backbone.criterion(videos, num_classes), asrf.BoundaryLoss(pos_weight))

    def scheduler(self, optimizer: Optimizer) -> LRScheduler | None:
        return self.backbone.scheduler(optimizer)

    def projections(self, model: Any) -> list[nn.Conv1d]:
        return self.backbone.projections(model.backbone)


class _BothLosses(nn.Module):
    def __init__(self, classes: nn.Module, boundaries: nn.Module) -> None:
        super().__init__()
        self.classes, self.boundaries = classes, boundaries

    def forward(self, outputs: Any, target: Tensor, *, lengths: Any = None) -> Tensor:
        classes = self.classes(outputs[0], target, lengths=lengths)
        return classes + BOUNDARY_WEIGHT * self.boundaries(outputs[1], target, lengths=lengths)


def _loss_weights(videos: Sequence[Video], num_classes: int) -> tuple[Tensor, float]:
    return asrf.loss_weights([torch.from_numpy(video.labels) for video in videos], num_classes)
