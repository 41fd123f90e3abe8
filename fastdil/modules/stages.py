"""Single stages: an input projection, a stack of layers and an output projection."""

from typing import Any

from torch import Tensor, nn

from fastdil import checks
from fastdil.checks import Lengths
from fastdil.modules.fusion import FusedModule
from fastdil.modules.layers import DilatedResidualLayer, DualDilatedLayer, dilated_conv
from fastdil.modules.parts import LayerParts, StageParts
from fastdil.modules.settings import merged, settings_of
from fastdil.modules.tracing import wants_features
from fastdil.spec import DUAL_FORMS


def doubling_dilations(num_layers: int, max_dilation: int | None) -> list[int]:
    """1, 2, 4 and so on, starting again from 1 after `max_dilation`."""
    checks.check_count("num_layers", num_layers, least=0)
    if max_dilation is None:
        return [2**i for i in range(num_layers)]
    checks.check_count("max_dilation", max_dilation)
    return [2 ** (i % int(max_dilation).bit_length()) for i in range(num_layers)]


class StageModule(FusedModule):
    """What all stages share: (B,D,T) in; logits (B,K,T) out, and on request features (B,C,T)."""

    return_features = False

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        return_features: bool | None = None,
    ) -> Any:
        wanted = wants_features(return_features, self.return_features)
        logits, features = self.runner(return_features=wanted)(x, mask=mask, lengths=lengths)
        return (logits, features) if wanted else logits

    def settings(self) -> dict[str, Any]:
        layers = [
            one.settings() if isinstance(one, LayerParts) else settings_of(one) for one in self.parts().layers
        ]
        rising: list[Any] = [layer.get("dilation") or layer.get("dilation_2") for layer in layers]
        if None in rising:
            return {}
        # A `max_dilation` that the stage is too shallow to reach changes nothing.
        restarts = rising != doubling_dilations(len(rising), None)
        return merged(layers, "causal", "dual_form") | {"max_dilation": max(rising) if restarts else None}


class SingleStageModel(StageModule):
    """A stage of MS-TCN. Layer i has dilation 2^i; with `dual_layers` each is a dual layer."""

    def __init__(
        self,
        num_layers: int,
        num_f_maps: int,
        dim: int,
        num_classes: int,
        *,
        dropout: float = 0.5,
        kernel_size: int = 3,
        causal: bool = False,
        dual_layers: bool = False,
        dual_form: str = "official",
        max_dilation: int | None = None,
        return_features: bool = False,
    ) -> None:
        super().__init__()
        checks.check_choice("dual_form", dual_form, DUAL_FORMS)
        self.return_features = return_features
        rising = doubling_dilations(num_layers, max_dilation)
        options: dict[str, Any] = {"dropout": dropout, "kernel_size": kernel_size, "causal": causal}
        self.conv_1x1 = nn.Conv1d(dim, num_f_maps, 1)
        self.layers = nn.ModuleList(
            DualDilatedLayer(falling, dilation, num_f_maps, dual_form=dual_form, **options)
            if dual_layers
            else DilatedResidualLayer(dilation, num_f_maps, num_f_maps, **options)
            for falling, dilation in zip(reversed(rising), rising, strict=True)
        )
        self.conv_out = nn.Conv1d(num_f_maps, num_classes, 1)

    def parts(self) -> StageParts:
        return StageParts(list(self.layers), self.conv_1x1, self.conv_out)


class Refinement(SingleStageModel):
    """A later stage of MS-TCN++, which is built like a stage of MS-TCN."""


class Prediction_Generation(StageModule):
    """The first stage of MS-TCN++. Dual layer i of L has dilations 2^(L-1-i) and 2^i."""

    def __init__(
        self,
        num_layers: int,
        num_f_maps: int,
        dim: int,
        num_classes: int,
        *,
        dropout: float = 0.5,
        kernel_size: int = 3,
        causal: bool = False,
        dual_form: str = "official",
        max_dilation: int | None = None,
        return_features: bool = False,
    ) -> None:
        super().__init__()
        checks.check_choice("dual_form", dual_form, DUAL_FORMS)
        self.num_layers, self.causal, self.dual_form = num_layers, causal, dual_form
        self.return_features = return_features
        rising = doubling_dilations(num_layers, max_dilation)
        self.conv_1x1_in = nn.Conv1d(dim, num_f_maps, 1)
        self.conv_dilated_1, self.conv_dilated_2 = (
            nn.ModuleList(dilated_conv(num_f_maps, num_f_maps, d, kernel_size, causal) for d in dilations)
            for dilations in (rising[::-1], rising)
        )
        self.conv_fusion = nn.ModuleList(nn.Conv1d(2 * num_f_maps, num_f_maps, 1) for _ in rising)
        self.dropout = nn.Dropout(dropout)
        self.conv_out = nn.Conv1d(num_f_maps, num_classes, 1)

    def parts(self) -> StageParts:
        dilated = zip(self.conv_dilated_1, self.conv_dilated_2, strict=True)
        convs = list(zip(dilated, self.conv_fusion, strict=True))[: self.num_layers]
        layers = [LayerParts(self.dual_form, self.causal, pair, mix, self.dropout) for pair, mix in convs]
        return StageParts(layers, self.conv_1x1_in, self.conv_out)
