"""ASFormer: an encoder and decoders of windowed attention."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from fastdil.workflow.models.recipe import Recipe, count_modules

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

_ATTENTION = ("window_form", "key_ratio", "value_ratio")


class ASFormer(Recipe):
    takes = (
        "stages",
        "layers",
        "width",
        "dropout",
        "channel_masking",
        "boundaries",
        "boundary_stages",
        *_ATTENTION,
    )
    defaults: ClassVar = {"layers": 10, "epochs": 120, "weight_decay": 1e-5}

    @classmethod
    def recognise(cls, weights: Mapping[str, Tensor]) -> dict[str, Any] | None:
        if "encoder.conv_1x1.weight" not in weights:
            return None
        width, feature_dim, _ = weights["encoder.conv_1x1.weight"].shape
        return {
            "feature_dim": feature_dim,
            "num_classes": len(weights["encoder.conv_out.weight"]),
            "width": width,
            "stages": 1 + count_modules(weights, "decoders."),
            "layers": count_modules(weights, "encoder.layers."),
            "key_ratio": width // len(weights["encoder.layers.0.att_layer.key_conv.weight"]),
            "value_ratio": width // len(weights["encoder.layers.0.att_layer.value_conv.weight"]),
        }

    def check(self) -> None:
        super().check()
        for name in ("key_ratio", "value_ratio"):
            self.settings.require(
                name, getattr(self.settings, name) <= self.settings.width, "at most --width"
            )

    def build(self, feature_dim: int, num_classes: int) -> nn.Module:
        from fastdil.asformer import MyTransformer

        s = self.settings
        sizes = s.stages - 1, s.layers, s.key_ratio, s.value_ratio, s.width, feature_dim, num_classes
        return MyTransformer(*sizes, s.channel_masking, dropout=s.dropout, window_form=s.window_form)

    def scheduler(self, optimizer: Optimizer) -> LRScheduler:
        from torch.optim.lr_scheduler import ReduceLROnPlateau

        return ReduceLROnPlateau(optimizer, factor=0.5, patience=3)
