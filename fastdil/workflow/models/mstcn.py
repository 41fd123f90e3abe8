"""MS-TCN and MS-TCN++."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import fastdil
from fastdil.workflow.models.recipe import Recipe, count_modules

if TYPE_CHECKING:
    from torch import Tensor, nn

_SIZES = ("stages", "layers", "later_layers", "width")
_KEYWORDS = ("dropout", "kernel_size", "causal", "dual_form", "max_dilation", "dual_layers", "pass_features")
# A lab has few recordings of poses, which the papers' large models learn by heart.
POSE_DEFAULTS = {
    "stages": 3,
    "layers": 4,
    "width": 32,
    "learning_rate": 2e-3,
    "weight_decay": 3e-3,
    "noise": 0.5,
    "average_weights": True,
}


class MSTCN(Recipe):
    takes: ClassVar[tuple[str, ...]] = (*_SIZES, "boundaries", "boundary_stages", *_KEYWORDS)
    defaults: ClassVar = {"layers": 10}
    pose_defaults = POSE_DEFAULTS
    follows: ClassVar = {"later_layers": "layers"}

    @classmethod
    def recognise(cls, weights: Mapping[str, Tensor]) -> dict[str, Any] | None:
        return _read_keys(weights, "stage1", "conv_1x1", "layers", "stages")

    def build(self, feature_dim: int, num_classes: int) -> nn.Module:
        s, keywords = self.settings, {name: getattr(self.settings, name) for name in _KEYWORDS}
        sizes = s.stages, s.layers, s.width, feature_dim, num_classes
        return fastdil.MultiStageModel(*sizes, num_layers_later=s.later_layers, **keywords)


class SSTCN(MSTCN):
    """MS-TCN with one stage, so that it too returns (S,B,K,T)."""

    takes = tuple(name for name in MSTCN.takes if name != "stages")
    defaults: ClassVar = MSTCN.defaults | {"stages": 1}
    pose_defaults: ClassVar = {name: value for name, value in POSE_DEFAULTS.items() if name != "stages"}


class MSTCN2(Recipe):
    takes = MSTCN.takes
    pose_defaults: ClassVar = POSE_DEFAULTS | {"later_layers": POSE_DEFAULTS["layers"]}
    shares_refinement = False

    @classmethod
    def recognise(cls, weights: Mapping[str, Tensor]) -> dict[str, Any] | None:
        return _read_keys(weights, "PG", "conv_1x1_in", "conv_fusion", "Rs")

    def build(self, feature_dim: int, num_classes: int) -> nn.Module:
        s, keywords = self.settings, {name: getattr(self.settings, name) for name in _KEYWORDS}
        sizes = s.layers, s.later_layers, s.stages - 1, s.width, feature_dim, num_classes
        return fastdil.MS_TCN2(*sizes, share_refinement=self.shares_refinement, **keywords)


class SharedMSTCN2(MSTCN2):
    shares_refinement = True


def _read_keys(
    weights: Mapping[str, Tensor], first: str, projection: str, layers: str, later: str
) -> dict[str, Any] | None:
    if f"{first}.{projection}.weight" not in weights:
        return None
    width, feature_dim, _ = weights[f"{first}.{projection}.weight"].shape
    num_classes, stages = len(weights[f"{first}.conv_out.weight"]), 1 + count_modules(weights, f"{later}.")
    depth = count_modules(weights, f"{first}.{layers}.")
    return {
        "feature_dim": feature_dim,
        "num_classes": num_classes,
        "width": width,
        "stages": stages,
        "layers": depth,
        "later_layers": count_modules(weights, f"{later}.0.layers.") or depth,
        "kernel_size": max(value.shape[2] for value in weights.values() if value.dim() == 3),
        "dual_layers": any(".layers.0.conv_fusion." in key for key in weights),
        "pass_features": stages > 1 and weights[f"{later}.0.conv_1x1.weight"].shape[1] > num_classes,
    }
