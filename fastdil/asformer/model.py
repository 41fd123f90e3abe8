"""ASFormer's encoder, its decoders and the whole model."""

import math
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from fastdil import checks
from fastdil.asformer.layers import AttModule, checked_context, read_attention_stage
from fastdil.checks import Lengths
from fastdil.modules.fusion import FusedModule, FusedRunner, call_with_padding, probabilities
from fastdil.modules.models import MultiStageModule
from fastdil.modules.parts import Reading, StageParts, are_untouched
from fastdil.modules.settings import merged, settings_of
from fastdil.modules.stages import doubling_dilations
from fastdil.padding import apply_padding

torch.fx.wrap("apply_padding")


class AttentionOptions(TypedDict, total=False):
    """The keyword options that reach each layer."""

    dropout: float
    window_form: str


class _AttentionStage(FusedModule):
    """An input projection, layers with windows of 1, 2, 4 and so on, and an output projection."""

    stage: str

    def __init__(
        self,
        num_layers: int,
        r1: int,
        r2: int,
        num_f_maps: int,
        input_dim: int,
        num_classes: int,
        att_type: str,
        alpha: float,
        **options: Unpack[AttentionOptions],
    ) -> None:
        super().__init__()
        self.conv_1x1 = nn.Conv1d(input_dim, num_f_maps, 1)
        self.layers = nn.ModuleList(
            AttModule(dilation, num_f_maps, num_f_maps, r1, r2, att_type, self.stage, alpha, **options)
            for dilation in doubling_dilations(num_layers, None)
        )
        self.conv_out = nn.Conv1d(num_f_maps, num_classes, 1)

    def parts(self) -> StageParts:
        return StageParts(list(self.layers), self.conv_1x1, self.conv_out)

    def read(self) -> Reading | None:
        parts = self.parts()
        return read_attention_stage(parts, self.stage) if are_untouched(parts.layers, AttModule) else None

    def call_layer(
        self, layer: Any, x: Tensor, mask: Tensor | None, lengths: Tensor | None, context: Tensor | None
    ) -> Tensor:
        return call_with_padding(layer, x, mask, lengths, context)

    def settings(self) -> dict[str, Any]:
        return merged(map(settings_of, self.layers), "att_type", "window_form", "alpha")


class Encoder(_AttentionStage):
    """(B,D,T) to `(logits, features)`. Training drops whole input channels at `channel_masking_rate`."""

    stage = "encoder"

    def __init__(
        self,
        num_layers: int,
        r1: int,
        r2: int,
        num_f_maps: int,
        input_dim: int,
        num_classes: int,
        channel_masking_rate: float,
        att_type: str,
        alpha: float,
        **options: Unpack[AttentionOptions],
    ) -> None:
        super().__init__(num_layers, r1, r2, num_f_maps, input_dim, num_classes, att_type, alpha, **options)
        self.dropout = nn.Dropout2d(channel_masking_rate)
        self.channel_masking_rate = channel_masking_rate

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, lengths: Lengths | None = None
    ) -> tuple[Tensor, Tensor]:
        checks.check_sequences("x", x, "B,D,T")
        runner, dropout = self.runner(return_features=True), self.dropout
        is_plain = are_untouched([dropout], nn.Dropout2d)
        if self.channel_masking_rate > 0 and (not is_plain or dropout.training):
            if is_plain and isinstance(runner, FusedRunner) and not checks.is_traced(x) and x.shape[0] == 1:
                # Dropping columns of the weight instead of channels of x avoids a copy of x, which is large.
                weight, *rest = runner.parameters
                scales = dropout(weight.new_ones(1, weight.shape[1], 1, 1))
                runner = FusedRunner(runner.spec, [weight * scales[..., 0], *rest])
            else:
                x = dropout(x.unsqueeze(2)).squeeze(2)
        outputs: Any = runner(x, mask=mask, lengths=lengths)
        return outputs.logits, outputs.features


class Decoder(_AttentionStage):
    """Takes the last stage's probabilities `x` and features `fencoder`. Returns `(logits, features)`."""

    stage = "decoder"

    def forward(
        self, x: Tensor, fencoder: Tensor, mask: Tensor | None = None, *, lengths: Lengths | None = None
    ) -> tuple[Tensor, Tensor]:
        context = checked_context("fencoder", fencoder)
        outputs: Any = self.runner(return_features=True)(x, mask=mask, lengths=lengths, context=context)
        return outputs.logits, outputs.features


class MyTransformer(MultiStageModule):
    """ASFormer: an encoder, then decoders whose attention counts for less and less."""

    def __init__(
        self,
        num_decoders: int,
        num_layers: int,
        r1: int,
        r2: int,
        num_f_maps: int,
        input_dim: int,
        num_classes: int,
        channel_masking_rate: float,
        *,
        return_features: bool = False,
        **options: Unpack[AttentionOptions],
    ) -> None:
        super().__init__(False, return_features)
        checks.check_count("num_decoders", num_decoders, least=0)
        sizes = num_layers, r1, r2, num_f_maps
        self.encoder = Encoder(
            *sizes, input_dim, num_classes, channel_masking_rate, "sliding_att", 1, **options
        )
        self.decoders = nn.ModuleList(
            Decoder(*sizes, num_classes, num_classes, "sliding_att", math.exp(-3 * index), **options)
            for index in range(num_decoders)
        )

    def all_stages(self) -> list[Any]:
        return [self.encoder, *self.decoders]

    def run_stages(
        self, x: Tensor, mask: Tensor | None, lengths: Tensor | None, return_features: bool
    ) -> tuple[list[Tensor], Any]:
        encoder, *decoders = self.all_stages()
        frame_mask, _ = checks.checked_padding(x, mask, None)
        x, features = call_with_padding(encoder, x, mask, lengths)
        outputs = [x]
        for index, decoder in enumerate(decoders, 1):
            context = apply_padding(features, frame_mask, None)
            if are_untouched([decoder], Decoder):
                runner = decoder.runner(
                    softmax=True, return_features=return_features or index < len(decoders)
                )
                x, features = runner(x, mask=mask, lengths=lengths, context=context)
            else:
                x, features = call_with_padding(
                    decoder, probabilities(x, mask, lengths), mask, lengths, context
                )
            outputs.append(x)
        return outputs, features
