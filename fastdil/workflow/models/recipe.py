"""How one kind of backbone is built, recognised from a checkpoint, trained and turned into labels.

`--help` and `eval` read the recipes and must start quickly, so a recipe imports torch only in its methods.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import fastdil
from fastdil.workflow.data.videos import Video
from fastdil.workflow.reporting import InputError
from fastdil.workflow.runs.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

MOST_LAYERS = 10_000
MOST_WEIGHTS = 2_000_000_000


class Outputs(NamedTuple):
    stages: Tensor  # (S,B,K,T) logits
    features: Tensor  # (B,C,T), which a refiner reads
    boundaries: Tensor | None = None  # (B,1,T) logits


@dataclass
class Recipe(ABC):
    """A subclass overrides `build`, and whatever else differs from MS-TCN."""

    settings: Settings

    # The fields of the architecture that `build` reads. Any other must keep its default.
    takes: ClassVar[tuple[str, ...]] = ()
    # The official values of settings, where they differ from the defaults of `Settings`.
    defaults: ClassVar[dict[str, Any]] = {}
    # What replaces those on data that was prepared from tracked poses.
    pose_defaults: ClassVar[dict[str, Any]] = {}
    # Settings whose default is the value of another.
    follows: ClassVar[dict[str, str]] = {}
    predicts_boundaries: ClassVar[bool] = False

    @classmethod
    def recognise(cls, weights: Mapping[str, Tensor]) -> dict[str, Any] | None:
        """The settings that the keys show, with `feature_dim` and `num_classes`; None for another model."""
        return None

    def check(self) -> None:
        """Refuses settings that this model cannot have."""
        s = self.settings
        if self.predicts_boundaries:
            s.require("causal", not s.causal, "off with --boundaries, which reads later frames")
        else:
            s.require(
                "boundary_stages", s.boundary_stages == Settings.boundary_stages, "given with --boundaries"
            )
        layers = s.layers + (s.stages - 1) * s.later_layers
        layers += self.predicts_boundaries * (s.boundary_stages - 1) * s.layers
        if layers > MOST_LAYERS or layers * s.width**2 * (s.kernel_size + 1) > MOST_WEIGHTS:
            raise InputError(
                f"a model has at most {MOST_LAYERS:,} layers and {MOST_WEIGHTS:,} weights in them; "
                "lower --stages, --layers, --width or --kernel-size"
            )

    @abstractmethod
    def build(self, feature_dim: int, num_classes: int) -> nn.Module:
        """A model that takes `lengths` and `return_features`, and gives (S,B,K,T) or (B,K,T) logits."""

    def criterion(self, videos: Sequence[Video], num_classes: int) -> nn.Module:
        """Given the training videos: a module to call as `criterion(model(x), target, lengths=...)`.

        If it has `takes_features` set, it also gets `features=x`.
        """
        from fastdil.workflow.models.losses import training_weights

        s = self.settings
        weight = training_weights(videos, num_classes)[0] if s.class_weights else None
        term = "kl" if s.loss == "kl" else "truncated_mse"
        return fastdil.SegmentationLoss(
            0.0 if s.loss == "ce" else s.smoothing, s.tau, weight, smoothing_term=term
        )

    def scheduler(self, optimizer: Optimizer) -> LRScheduler | None:
        """It steps after each epoch."""
        return None

    def projection(self, model: nn.Module) -> nn.Conv1d:
        """The 1x1 convolution that reads the features, and so takes their standardisation."""
        from torch import nn

        return next(module for module in model.modules() if isinstance(module, nn.Conv1d))

    def last_logits(self, output: Any) -> Tensor:
        """The (B,K,T) logits in what the model returns during training."""
        return fastdil.functional.stacked_stages(output)[-1]

    def streams(self) -> bool:
        """Whether a frame's label depends on no later frame."""
        return self.settings.causal

    def outputs(self, model: Any, x: Tensor, lengths: Sequence[int] | None = None) -> Outputs:
        logits, features = model(x, lengths=lengths, return_features=True)
        return Outputs(fastdil.functional.stacked_stages(logits), features)

    def label(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """(B,T) labels and (B,K,T) probabilities."""
        probabilities = outputs.stages[-1].softmax(1)
        return probabilities.max(1).indices, probabilities


def count_modules(weights: Mapping[str, Tensor], prefix: str) -> int:
    """The length of the `ModuleList` whose keys start with `prefix`."""
    return len({key.removeprefix(prefix).split(".")[0] for key in weights if key.startswith(prefix)})
