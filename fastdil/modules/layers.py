"""The dilated residual layer and the dual dilated layer."""

from torch import nn

from fastdil import checks
from fastdil.modules.fusion import LayerModule
from fastdil.modules.parts import LayerParts
from fastdil.spec import DUAL_FORMS, anchor


def dilated_conv(inputs: int, outputs: int, dilation: int, kernel_size: int, causal: bool) -> nn.Conv1d:
    """Conv1d cannot pad one side only, so a causal one pads both, and its caller drops the last frames."""
    checks.check_count("dilation", dilation)
    checks.check_kernel_size(kernel_size, causal)
    padding = anchor(kernel_size, causal) * dilation
    return nn.Conv1d(inputs, outputs, kernel_size, padding=padding, dilation=dilation)


class DilatedResidualLayer(LayerModule):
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

    def layer_parts(self) -> LayerParts:
        return LayerParts("residual", self.causal, (self.conv_dilated,), self.conv_1x1, self.dropout)


class DualDilatedLayer(LayerModule):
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

    def layer_parts(self) -> LayerParts:
        dilated = self.conv_dilated_1, self.conv_dilated_2
        return LayerParts(self.dual_form, self.causal, dilated, self.conv_fusion, self.dropout)
