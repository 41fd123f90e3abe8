"""What the recipes add to the library's losses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdil.asrf import BoundaryLoss, loss_weights
from fastdil.asrf.loss import BOUNDARY_WEIGHT
from fastdil.workflow.data.videos import Video


def training_weights(videos: Sequence[Video], num_classes: int) -> tuple[Tensor, float]:
    """The weight of each class, and that of a boundary frame."""
    return loss_weights([torch.from_numpy(video.labels) for video in videos], num_classes)


class WithBoundaryLoss(nn.Module):
    def __init__(self, classes: nn.Module, pos_weight: float) -> None:
        super().__init__()
        self.classes, self.boundaries = classes, BoundaryLoss(pos_weight)

    def forward(self, outputs: Any, target: Tensor, *, lengths: Any = None) -> Tensor:
        classes = self.classes(outputs[0], target, lengths=lengths)
        return classes + BOUNDARY_WEIGHT * self.boundaries(outputs[1], target, lengths=lengths)
