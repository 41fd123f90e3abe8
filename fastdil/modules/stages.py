"""Single stages: an input projection, a stack of layers and an output projection."""

from typing import Any

from torch import Tensor, nn

from fastdil import checks, functional
from fastdil.checks import Lengths
from fastdil.modules.fusion import LayerParts, are_untouched, call_with_padding, describe
from fastdil.modules.layers import DilatedResidualLayer, DualDilatedLayer, dilated_conv, run_layer
from fastdil.padding import apply_padding, clear_padding
from fastdil.spec import DUAL_FORMS, StageOutputs


def doubling_dilations(num_layers: int, max_dilation: int | None) -> list[int]:
    """1, 2, 4 and so on, starting again from 1 after `max_dilation`."""
    checks.check_count("num_layers", num_layers, least=0)
    if max_dilation is None:
        return [2**i for i in range(num_layers)]
    checks.check_count("max_dilation", max_dilation)
    return [2 ** (i % int(max_dilation).bit_length()) for i in range(num_layers)]


def probabilities(logits: Tensor, mask: Tensor | None, lengths: Lengths | None) -> Tensor:
    """What a later stage takes from the stage before it."""
    return apply_padding(logits.softmax(1), *checks.checked_padding(logits, mask, lengths))


class StageModule(nn.Module):
    """What all stages share: (B,D,T) in; logits (B,K,T) out, and on request features (B,C,T)."""

    return_features: bool

    def projections(self) -> tuple[Any, Any]:
        raise NotImplementedError

    def layer_parts(self) -> list[LayerParts] | None:
        """Every layer's submodules, or None if some layer must be called itself."""
        raise NotImplementedError

    def run_layers(self, x: Tensor, mask: Tensor | None, lengths: Lengths | None) -> Tensor:
        """Runs the layers one at a time."""
        raise NotImplementedError

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        return_features: bool | None = None,
    ) -> Any:
        wanted = self.return_features if return_features is None else return_features
        logits, features = self.run(x, mask, lengths, softmax=False, return_features=wanted)
        return (logits, features) if wanted else logits

    def run(
        self, x: Tensor, mask: Tensor | None, lengths: Lengths | None, *, softmax: bool, return_features: bool
    ) -> StageOutputs:
        """With `softmax`, `x` is the logits of the stage before."""
        conv_in, conv_out = self.projections()
        fused = describe(self.layer_parts() or [], (conv_in, conv_out), softmax, return_features)
        if fused is not None:
            return functional.stage(x, *fused, mask, lengths=lengths)

        checks.check_sequences("x", x, "B,D,T")
        frame_mask, lengths = checks.checked_padding(x, mask, lengths)
        x = probabilities(x, mask, lengths) if softmax else clear_padding(x, lengths)
        features = self.run_layers(clear_padding(conv_in(x), lengths), mask, lengths)
        return StageOutputs(apply_padding(conv_out(features), frame_mask, lengths), features)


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

    def projections(self) -> tuple[Any, Any]:
        return self.conv_1x1, self.conv_out

    def layer_parts(self) -> list[LayerParts] | None:
        layers: list[Any] = list(self.layers)
        if not are_untouched(layers, DilatedResidualLayer, DualDilatedLayer):
            return None
        return [layer.parts() for layer in layers]

    def run_layers(self, x: Tensor, mask: Tensor | None, lengths: Lengths | None) -> Tensor:
        for layer in self.layers:
            x = call_with_padding(layer, x, mask, lengths)
        return x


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

    def projections(self) -> tuple[Any, Any]:
        return self.conv_1x1_in, self.conv_out

    def layer_parts(self) -> list[LayerParts]:
        form, causal, dropout = self.dual_form, self.causal, self.dropout
        sides = zip(self.conv_dilated_1, self.conv_dilated_2, strict=True)
        convs = list(zip(sides, self.conv_fusion, strict=True))
        return [LayerParts(form, causal, dilated, mix, dropout) for dilated, mix in convs[: self.num_layers]]

    def run_layers(self, x: Tensor, mask: Tensor | None, lengths: Lengths | None) -> Tensor:
        for parts in self.layer_parts():
            x = run_layer(parts, x, mask, lengths)
        return x


STAGE_KINDS = (SingleStageModel, Refinement, Prediction_Generation)
