"""MS-TCN and MS-TCN++. SS-TCN is MS-TCN with one stage, so that it too returns (S,B,K,T)."""

from typing import Any

from torch import nn

from fastdil import MS_TCN2, MultiStageModel
from fastdil.workflow.models.recipe import Recipe, count_modules
from fastdil.workflow.runs.checkpoints import Weights

_KEYWORDS = ("dropout", "kernel_size", "causal", "dual_form", "max_dilation", "dual_layers", "pass_features")


class MSTCN(Recipe):
    takes = ("stages", "layers", "later_layers", "width", "boundaries", "boundary_stages", *_KEYWORDS)

    @classmethod
    def defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        stages = 1 if given["model"] == "ss-tcn" else 4
        return {"stages": stages, "layers": 10, "later_layers": given.get("layers", 10)}

    @classmethod
    def recognise(cls, weights: Weights) -> dict[str, Any] | None:
        return _read_keys(weights, "stage1", "conv_1x1", "layers", "stages")

    def build(self, feature_dim: int, num_classes: int) -> nn.Module:
        s, keywords = self.settings, {name: getattr(self.settings, name) for name in _KEYWORDS}
        sizes = s.stages, s.layers, s.width, feature_dim, num_classes
        return MultiStageModel(*sizes, num_layers_later=s.later_layers, **keywords)


class MSTCN2(Recipe):
    takes = MSTCN.takes

    @classmethod
    def recognise(cls, weights: Weights) -> dict[str, Any] | None:
        return _read_keys(weights, "PG", "conv_1x1_in", "conv_fusion", "Rs")

    def build(self, feature_dim: int, num_classes: int) -> nn.Module:
        s, keywords = self.settings, {name: getattr(self.settings, name) for name in _KEYWORDS}
        sizes = s.layers, s.later_layers, s.stages - 1, s.width, feature_dim, num_classes
        return MS_TCN2(*sizes, share_refinement=s.model == "ms-tcn++sh", **keywords)


def _read_keys(
    weights: Weights, first: str, projection: str, layers: str, later: str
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
