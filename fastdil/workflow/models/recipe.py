"""How one kind of backbone is built, recognised from a checkpoint, trained and turned into labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fastdil import SegmentationLoss
from fastdil.asrf import loss_weights
from fastdil.workflow.data.videos import Video
from fastdil.workflow.runs.checkpoints import Weights
from fastdil.workflow.runs.settings import Settings


class Outputs(NamedTuple):
    stages: Tensor  # (S,B,K,T) logits
    features: Tensor  # (B,C,T), which a refiner reads
    boundaries: Tensor | None = None  # (B,1,T) logits


@dataclass
class Recipe:
    """A subclass overrides `build`, and whatever else differs from MS-TCN."""

    settings: Settings

    # The fields of the architecture that `build` reads. Any other must keep its default.
    takes: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The settings whose official values differ from the defaults of `Settings`."""
        return {}

    @classmethod
    def recognise(cls, weights: Weights) -> dict[str, Any] | None:
        """The settings that the keys show, with `feature_dim` and `num_classes`; None for another model."""
        return None

    def build(self, feature_dim: int, num_classes: int) -> nn.Module:
        raise NotImplementedError

    def criterion(self, videos: Sequence[Video], num_classes: int) -> nn.Module:
        """Given the training videos: a module to call as `criterion(model(x), target, lengths=...)`.

        If it has `takes_features` set, it also gets `features=x`.
        """
        smoothing = 0.0 if self.settings.loss == "ce" else self.settings.smoothing
        term = "kl" if self.settings.loss == "kl" else "truncated_mse"
        labels = [torch.from_numpy(video.labels) for video in videos]
        weight = loss_weights(labels, num_classes)[0] if self.settings.class_weights else None
        return SegmentationLoss(smoothing, self.settings.tau, weight, smoothing_term=term)

    def scheduler(self, optimizer: Optimizer) -> LRScheduler | None:
        """It steps after each epoch."""
        return None

    def projections(self, model: nn.Module) -> list[nn.Conv1d]:
        """The 1x1 convolutions that read the features, into which their standardisation folds."""
        return [next(module for module in model.modules() if isinstance(module, nn.Conv1d))]

    def last_logits(self, output: Any) -> Tensor:
        """The (B,K,T) logits in what the model returns during training."""
        return output[-1]

    def streams(self) -> bool:
        """Whether a frame's label depends on no later frame."""
        return self.settings.causal

    def outputs(self, model: Any, x: Tensor, lengths: Sequence[int] | None = None) -> Outputs:
        return Outputs(*model(x, lengths=lengths, return_features=True))

    def label(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """(B,T) labels and (B,K,T) probabilities."""
        probabilities = outputs.stages[-1].softmax(1)
        return probabilities.max(1).indices, probabilities


def count_modules(weights: Weights, prefix: str) -> int:
    """The length of the `ModuleList` whose keys start with `prefix`."""
    return len({key.removeprefix(prefix).split(".")[0] for key in weights if key.startswith(prefix)})
