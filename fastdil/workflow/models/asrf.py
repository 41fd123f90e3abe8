"""ASRF, and its boundary branch on another backbone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from fastdil.workflow.data.videos import Video
from fastdil.workflow.models.recipe import Outputs, Recipe, count_modules

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

MOST_BRANCH_LAYERS = 10  # ASRF's own depth


class Voting(Recipe):
    """For a model that returns class logits and boundary logits."""

    predicts_boundaries = True

    def last_logits(self, output: Any) -> Tensor:
        return output[0][-1]

    def outputs(self, model: Any, x: Tensor, lengths: Sequence[int] | None = None) -> Outputs:
        (logits, boundaries), features = model(x, lengths=lengths, return_features=True)
        return Outputs(logits[None], features, boundaries)

    def label(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        from fastdil.asrf.voting import vote_in_pieces

        assert outputs.boundaries is not None
        return vote_in_pieces(outputs.stages[-1].softmax(1), outputs.boundaries)


class ASRF(Voting):
    takes = ("stages", "boundary_stages", "layers", "width", "dropout")
    defaults: ClassVar = {"layers": 10, "smoothing": 1.0, "class_weights": True}
    follows: ClassVar = {"boundary_stages": "stages"}

    @classmethod
    def recognise(cls, weights: Mapping[str, Tensor]) -> dict[str, Any] | None:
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

    def check(self) -> None:
        super().check()
        self.settings.require("loss", self.settings.loss != "kl", "ce or tmse for asrf")

    def build(self, feature_dim: int, num_classes: int) -> nn.Module:
        from fastdil import asrf

        s = self.settings
        sizes = feature_dim, s.width, num_classes, s.stages, s.layers
        return asrf.ActionSegmentRefinementFramework(
            *sizes, n_stages_brb=s.boundary_stages, dropout=s.dropout
        )

    def criterion(self, videos: Sequence[Video], num_classes: int) -> nn.Module:
        from fastdil import asrf
        from fastdil.workflow.models.losses import training_weights

        s, (class_weight, pos_weight) = self.settings, training_weights(videos, num_classes)
        smoothing = 0.0 if s.loss == "ce" else s.smoothing
        return asrf.ASRFLoss(
            class_weight if s.class_weights else None, pos_weight, smoothing=smoothing, tau=s.tau
        )


@dataclass
class Boundaries(Voting):
    """`--boundaries`: the backbone trains as it would alone, with the boundaries' loss added to its own."""

    backbone: Recipe

    def check(self) -> None:
        super().check()
        replace(self.backbone, settings=self.settings.without_boundaries()).check()

    def build(self, feature_dim: int, num_classes: int) -> nn.Module:
        from fastdil import asrf

        s, backbone = self.settings, self.backbone.build(feature_dim, num_classes)
        layers = min(s.layers, MOST_BRANCH_LAYERS)
        return asrf.WithBoundaries(backbone, s.width, s.boundary_stages, layers, dropout=s.dropout)

    def criterion(self, videos: Sequence[Video], num_classes: int) -> nn.Module:
        from fastdil.workflow.models.losses import WithBoundaryLoss, training_weights

        return WithBoundaryLoss(
            self.backbone.criterion(videos, num_classes), training_weights(videos, num_classes)[1]
        )

    def scheduler(self, optimizer: Optimizer) -> LRScheduler | None:
        return self.backbone.scheduler(optimizer)

    def projection(self, model: Any) -> nn.Conv1d:
        return self.backbone.projection(model.backbone)
