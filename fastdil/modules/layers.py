"""The dilated residual layer and the dual dilated layer."""

import torch
from torch import Tensor, nn

from fastdil import checks, functional
from fastdil.checks import Lengths
from fastdil.modules.fusion import LayerParts, describe, submodule
from fastdil.padding import apply_padding, clear_padding
from fastdil.spec import DUAL_FORMS, anchor


def dilated_conv(inputs: int, outputs: int, dilation: int, kernel_size: int, causal: bool) -> nn.Conv1d:
    """A causal one pads both sides in full, and its caller drops the surplus frames."""
    checks.check_count("dilation", dilation)
    checks.check_kernel_size(kernel_size, causal)
    padding = anchor(kernel_size, causal) * dilation
    return nn.Conv1d(inputs, outputs, kernel_size, padding=padding, dilation=dilation)


def run_layer(parts: LayerParts, x: Tensor, mask: Tensor | None, lengths: Lengths | None) -> Tensor:
    """Runs one layer fused, or by calling its submodules if a user has changed one."""
    fused = describe([parts])
    if fused is not None:
        features = functional.stage(x, *fused, mask, lengths=lengths).features
        assert features is not None
        return functional.in_layout_of(x, features)

    checks.check_sequences("x", x, "B,C,T")
    mask, lengths = checks.checked_padding(x, mask, lengths)
    if lengths is not None and any(
        getattr(conv, "padding_mode", "zeros") != "zeros" for conv in parts.dilated
    ):
        raise ValueError('lengths needs convolutions with padding_mode="zeros": pass each sequence alone')
    x = clear_padding(x, lengths)
    sides = [conv(x)[..., : x.shape[2]] if parts.causal else conv(x) for conv in parts.dilated]
    hidden = clear_padding(torch.cat(sides, 1) if len(sides) > 1 else sides[0], lengths)
    update = parts.mix(hidden).relu() if parts.form == "official" else parts.mix(hidden.relu())
    return apply_padding(x + parts.dropout(update), mask, lengths)


class Layer(nn.Module):
    """What both layers share: (B,C,T) in, (B,C,T) out."""

    def parts(self) -> LayerParts:
        raise NotImplementedError

    def forward(self, x: Tensor, mask: Tensor | None = None, *, lengths: Lengths | None = None) -> Tensor:
        return run_layer(self.parts(), x, mask, lengths)


class DilatedResidualLayer(Layer):
    """`x + dropout(conv_1x1(relu(conv_dilated(x))))`."""

    def __init__(
        self,
        dilation: int,
        in_channels: int,
        out_channels: int,
        *,
        dropout: float = 0.5,
        kernel_size: int = 3,
        causal: bool = False,
    ) -> None:
        super().__init__()
        self.causal = causal
        self.conv_dilated = dilated_conv(in_channels, out_channels, dilation, kernel_size, causal)
        self.conv_1x1 = nn.Conv1d(out_channels, out_channels, 1)
        self.dropout = nn.Dropout(dropout)

    def parts(self) -> LayerParts:
        kind = DilatedResidualLayer
        dilated, mix = submodule(self, kind, "conv_dilated"), submodule(self, kind, "conv_1x1")
        return LayerParts("residual", self.causal, (dilated,), mix, submodule(self, kind, "dropout"))


class DualDilatedLayer(Layer):
    """Two dilated convolutions side by side. With `z` their concatenated outputs:

    - `dual_form="official"`: `x + dropout(relu(conv_fusion(z)))`, as in the official code;
    - `dual_form="paper"`: `x + dropout(conv_fusion(relu(z)))`, as in the paper's equations.
    """

    def __init__(
        self,
        dilation_1: int,
        dilation_2: int,
        channels: int,
        *,
        dropout: float = 0.5,
        kernel_size: int = 3,
        causal: bool = False,
        dual_form: str = "official",
    ) -> None:
        super().__init__()
        checks.check_choice("dual_form", dual_form, DUAL_FORMS)
        self.causal, self.dual_form = causal, dual_form
        self.conv_dilated_1 = dilated_conv(channels, channels, dilation_1, kernel_size, causal)
        self.conv_dilated_2 = dilated_conv(channels, channels, dilation_2, kernel_size, causal)
        self.conv_fusion = nn.Conv1d(2 * channels, channels, 1)
        self.dropout = nn.Dropout(dropout)

    def parts(self) -> LayerParts:
        kind = DualDilatedLayer
        dilated = submodule(self, kind, "conv_dilated_1"), submodule(self, kind, "conv_dilated_2")
        mix, dropout = submodule(self, kind, "conv_fusion"), submodule(self, kind, "dropout")
        return LayerParts(self.dual_form, self.causal, dilated, mix, dropout)
