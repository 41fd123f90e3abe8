"""ASFormer's layer, and how a stack of them is read as one op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdil import checks
from fastdil.checks import Lengths
from fastdil.functional import window_attention
from fastdil.modules.fusion import FusedModule, as_layer_result, call_with_padding
from fastdil.modules.layers import dilated_conv
from fastdil.modules.norm import is_plain_norm, normalised
from fastdil.modules.parts import Reading, StageParts, are_untouched, dropout_rates, read_convolutions
from fastdil.padding import apply_padding, clear_padding
from fastdil.spec import AttentionStage, StageOutputs

torch.fx.wrap("apply_padding")
torch.fx.wrap("clear_padding")
torch.fx.wrap("normalised")
torch.fx.wrap("window_attention")

_SLIDING_FORMS = ("official", "paper")
_FORM_OF_TYPE = {"sliding_att": None, "block_att": "block", "normal_att": "whole"}


class ConvFeedForward(nn.Module):
    def __init__(self, dilation: int, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.layer = nn.Sequential(dilated_conv(in_channels, out_channels, dilation, 3, False), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)


class AttLayer(nn.Module):
    """`conv_out(relu(attention))`, with the values taken from `x` in the encoder and `f` in a decoder."""

    def __init__(
        self, window: int, inputs: int, outputs: int, r1: int, r2: int, att_type: str, stage: str, form: str
    ) -> None:
        super().__init__()
        checks.check_choice("att_type", att_type, tuple(_FORM_OF_TYPE))
        checks.check_choice("stage", stage, ("encoder", "decoder"))
        checks.check_choice("window_form", form, _SLIDING_FORMS)
        for name, ratio, width in (("r1", r1, inputs), ("r2", r2, outputs)):
            checks.check_count(name, ratio)
            if ratio > width:
                raise ValueError(f"{name} must be at most the width {width}, got {ratio}")
        self.bl, self.att_type, self.stage, self.window_form = window, att_type, stage, form
        self.query_conv = nn.Conv1d(inputs, inputs // r1, 1)
        self.key_conv = nn.Conv1d(inputs, inputs // r1, 1)
        self.value_conv = nn.Conv1d(outputs, outputs // r2, 1)
        self.conv_out = nn.Conv1d(outputs // r2, outputs, 1)

    def form(self) -> str:
        return _FORM_OF_TYPE[self.att_type] or self.window_form

    def forward(
        self, x: Tensor, f: Tensor | None, mask: Tensor | None = None, *, lengths: Lengths | None = None
    ) -> Tensor:
        mask, lengths = checks.checked_padding(x, mask, lengths)
        query, key = self.query_conv(x), self.key_conv(x)
        value = self.value_conv(
            clear_padding(checked_context("f", f), lengths) if self.stage == "decoder" else x
        )
        attended = window_attention(
            query, key, value, self.bl, mask, lengths=lengths, window_form=self.form()
        )
        return apply_padding(self.conv_out(attended.relu()), mask, lengths)


class AttModule(FusedModule):
    """With `h = feed_forward(x)`: `x + dropout(conv_1x1(h + alpha * att_layer(instance_norm(h), f)))`.

    The attention's window is `dilation` frames long. In the encoder, `f` is not read and may be None.
    """

    def __init__(
        self,
        dilation: int,
        in_channels: int,
        out_channels: int,
        r1: int,
        r2: int,
        att_type: str,
        stage: str,
        alpha: float,
        *,
        dropout: float = 0.5,
        window_form: str = "official",
    ) -> None:
        super().__init__()
        self.alpha = alpha
        self.feed_forward = ConvFeedForward(dilation, in_channels, out_channels)
        self.instance_norm = nn.InstanceNorm1d(in_channels)
        self.att_layer = AttLayer(dilation, in_channels, out_channels, r1, r2, att_type, stage, window_form)
        self.conv_1x1 = nn.Conv1d(out_channels, out_channels, 1)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, x: Tensor, f: Tensor | None, mask: Tensor | None = None, *, lengths: Lengths | None = None
    ) -> Tensor:
        stage = getattr(self.att_layer, "stage", None)
        context = None if stage == "encoder" else checked_context("f", f) if stage == "decoder" else f
        return as_layer_result(x, self.runner()(x, mask=mask, lengths=lengths, context=context).features)

    def read(self) -> Reading | None:
        return read_attention_stage(StageParts([self]), getattr(self.att_layer, "stage", None))

    def call_parts(
        self, x: Tensor, mask: Tensor | None, lengths: Lengths | None, softmax: bool, context: Any = None
    ) -> StageOutputs:
        checks.check_sequences("x", x, "B,C,T")
        frame_mask, lengths = checks.checked_padding(x, mask, lengths)
        x = clear_padding(x, lengths)
        hidden = clear_padding(self.feed_forward(x), lengths)
        attended = call_with_padding(
            self.att_layer, normalised(self.instance_norm, hidden, lengths), mask, lengths, context
        )
        update = self.conv_1x1(hidden + self.alpha * attended)
        return StageOutputs(None, apply_padding(x + self.dropout(update), frame_mask, lengths))

    def settings(self) -> dict[str, Any]:
        attention = self.att_layer
        settings = {
            "dilation": int(attention.bl),
            "att_type": str(attention.att_type),
            "stage": str(attention.stage),
        }
        if attention.att_type == "sliding_att":
            settings["window_form"] = str(attention.window_form)
        if not isinstance(self.alpha, Tensor):
            settings["alpha"] = float(f"{self.alpha:.12g}")  # the last digits of exp vary with the platform
        return settings


def checked_context(name: str, features: Any) -> Any:
    checks.check_sequences(name, features, "B,C,T")
    return features


def read_attention_stage(parts: StageParts, stage: str | None) -> Reading | None:
    """The op that equals `AttModule`s of this `stage` between the projections, if there is one."""
    layers, conv_in, conv_out = parts
    if not layers or not _have_plain_parts(layers):
        return None
    first, rates = layers[0], dropout_rates([layer.dropout for layer in layers])
    form, windows, convs = first.att_layer.form(), [], []
    for layer in layers:
        attention, dilated = layer.att_layer, layer.feed_forward.layer[0]
        if isinstance(layer.alpha, Tensor) or layer.alpha != first.alpha:
            return None
        if (attention.stage, attention.form()) != (stage, form) or dilated.dilation != (attention.bl,):
            return None
        windows.append(attention.bl)
        convs += [dilated, attention.query_conv, attention.key_conv, attention.value_conv]
        convs += [attention.conv_out, layer.conv_1x1]
    if rates is None or not are_untouched(convs, nn.Conv1d):
        return None
    widths = first.att_layer.key_conv.out_channels, first.att_layer.value_conv.out_channels
    spec = AttentionStage(form, tuple(windows), rates, *widths, float(first.alpha))
    return read_convolutions(spec, convs, conv_in, conv_out, causal=False)


def _have_plain_parts(layers: Sequence[Any]) -> bool:
    if not (
        are_untouched([layer.att_layer for layer in layers], AttLayer)
        and are_untouched([layer.feed_forward for layer in layers], ConvFeedForward)
        and all(is_plain_norm(layer.instance_norm) for layer in layers)
    ):
        return False
    pairs = [layer.feed_forward.layer for layer in layers]
    return (
        are_untouched(pairs, nn.Sequential)
        and all(len(pair) == 2 for pair in pairs)
        and are_untouched([pair[0] for pair in pairs], nn.Conv1d)
        and are_untouched([pair[1] for pair in pairs], nn.ReLU)
    )
