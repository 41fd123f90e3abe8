"""DiffAct's encoder and decoder. The diffusion process around them is the user's."""

import math
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdil import checks, operators
from fastdil.checks import Lengths
from fastdil.diffact.layers import MixedConvAttModule, MixedConvAttModuleV2, are_plain_convs
from fastdil.modules.fusion import call_with_padding, probabilities
from fastdil.modules.parts import are_untouched
from fastdil.modules.tracing import TraceableModule
from fastdil.padding import clear_padding

_LEAST_GATHERED = 2**18  # elements of a video, below which the extra operations cost more than they save


class EncoderModel(TraceableModule):
    """Its features join the input (index -1), the listed layers' outputs and the probabilities (index -2)."""

    def __init__(
        self,
        num_layers: int,
        num_f_maps: int,
        input_dim: int,
        num_classes: int,
        kernel_size: int,
        normal_dropout_rate: float,
        channel_dropout_rate: float,
        temporal_dropout_rate: float,
        feature_layer_indices: Collection[int] | None = None,
    ) -> None:
        super().__init__()
        self.num_classes, self.feature_layer_indices = num_classes, feature_layer_indices
        self.dropout_channel = nn.Dropout2d(channel_dropout_rate)
        self.dropout_temporal = nn.Dropout2d(temporal_dropout_rate)
        self.conv_in = nn.Conv1d(input_dim, num_f_maps, 1)
        self.encoder = MixedConvAttModule(num_layers, num_f_maps, kernel_size, normal_dropout_rate)
        self.conv_out = nn.Conv1d(num_f_maps, num_classes, 1)

    def forward(self, x: Tensor, get_features: bool = False, *, lengths: Lengths | None = None) -> Any:
        checks.check_sequences("x", x, "B,D,T")
        _, lengths = checks.checked_padding(x, None, lengths)
        listed: Any = self.feature_layer_indices if get_features else ()
        if get_features and (listed is None or len(listed) == 0):
            raise ValueError("get_features=True needs a model built with feature_layer_indices")
        x = clear_padding(x, lengths)
        options = {} if lengths is None else {"lengths": lengths}
        hidden = self.encoder(
            self._project(x), feature_layer_indices=listed if get_features else None, **options
        )
        logits = clear_padding(_pointwise(self.conv_out, hidden[0] if get_features else hidden), lengths)
        if not get_features:
            return logits
        features = [x] * (-1 in listed) + [hidden[1]] * (hidden[1] is not None)
        return logits, torch.cat(
            features + ([probabilities(logits, None, lengths)] if -2 in listed else []), 1
        )

    def _project(self, x: Tensor) -> Tensor:
        """`conv_in`, after dropping whole channels and then whole frames."""
        conv, dropouts = self.conv_in, [self.dropout_channel, self.dropout_temporal]
        is_plain = are_untouched(dropouts, nn.Dropout2d) and are_plain_convs([conv])
        if not is_plain or conv.bias is None or x.shape[2] < conv.out_channels:
            x = self.dropout_channel(x[..., None]).transpose(1, 2)
            return conv(self.dropout_temporal(x)[..., 0].transpose(1, 2))
        # The input is larger than the weight and the result, so its factors go on those instead.
        channels = self.dropout_channel(x.new_ones(x.shape[0], x.shape[1], 1, 1))[:, None, :, 0, 0]
        frames = self.dropout_temporal(x.new_ones(x.shape[0], x.shape[2], 1, 1))[:, None, :, 0, 0]
        weights = conv.weight[:, :, 0] * channels
        kept = math.prod([1 - dropout.p for dropout in dropouts if dropout.training])
        # Gathering pays for a large input that is mostly dropped. A NaN must show even where it is dropped.
        may_gather = x.is_cpu and operators.are_plain([x]) and not checks.is_traced(x)
        if may_gather and kept <= 0.5 and x[:1].numel() >= _LEAST_GATHERED and x.sum().isfinite():
            product = torch.stack(list(map(_product_of_kept, weights, x, channels, frames)))
        else:
            product = weights @ x
        return torch.addcmul(conv.bias[:, None], product, frames).to(product.dtype)


def _pointwise(conv: nn.Conv1d, x: Tensor) -> Tensor:
    """`conv(x)`. On the CPU, torch takes far longer to set up a small convolution than a matrix product."""
    if checks.is_traced(x) or not (x.is_cpu and are_plain_convs([conv])) or conv.bias is None:
        return conv(x)
    return torch.baddbmm(conv.bias[:, None], conv.weight[None, :, :, 0].expand(x.shape[0], -1, -1), x)


def _product_of_kept(weight: Tensor, x: Tensor, channels: Tensor, frames: Tensor) -> Tensor:
    """`weight @ x` for one video, over only the channels and frames whose factor is not zero."""
    rows, columns = channels.nonzero()[:, 1], frames.nonzero()[:, 1]
    product = weight.index_select(1, rows) @ x.index_select(0, rows).gather(1, columns.expand(len(rows), -1))
    return product.new_zeros(len(weight), x.shape[1]).index_copy(1, columns, product)


class DecoderModel(TraceableModule):
    """Takes the encoder's features `x`, the diffusion steps `t` (B,) and noisy labels `event` (B,K,T)."""

    def __init__(
        self,
        input_dim: int,
        num_classes: int,
        num_layers: int,
        num_f_maps: int,
        time_emb_dim: int,
        kernel_size: int,
        dropout_rate: float,
    ) -> None:
        super().__init__()
        checks.check_count("time_emb_dim", time_emb_dim, least=4)
        self.time_emb_dim = time_emb_dim
        self.time_in = nn.ModuleList([nn.Linear(time_emb_dim, time_emb_dim) for _ in range(2)])
        self.conv_in = nn.Conv1d(num_classes, num_f_maps, 1)
        self.module = MixedConvAttModuleV2(
            num_layers, num_f_maps, input_dim, kernel_size, dropout_rate, time_emb_dim
        )
        self.conv_out = nn.Conv1d(num_f_maps, num_classes, 1)

    def forward(self, x: Tensor, t: Tensor, event: Tensor, *, lengths: Lengths | None = None) -> Tensor:
        checks.check_sequences("event", event, "B,K,T")
        checks.check_tensor("t", t, event.device)
        if not checks.is_traced(t) and t.shape not in ((1,), event.shape[:1]):
            raise ValueError(f"t must have shape ({event.shape[0]},), got {tuple(t.shape)}")
        _, lengths = checks.checked_padding(event, None, lengths)
        time = self.time_in[1](F.silu(self.time_in[0](_embedding(t, self.time_emb_dim).to(event.dtype))))
        hidden = _pointwise(self.conv_in, clear_padding(event, lengths))
        hidden = call_with_padding(self.module, hidden, None, lengths, x, time)
        return clear_padding(_pointwise(self.conv_out, hidden), lengths)


def _embedding(t: Tensor, size: int) -> Tensor:
    """(B,size) sines and cosines. Trained weights expect their rounding, which is that of float32."""
    half = size // 2
    rates = (torch.arange(half, dtype=torch.float32, device=t.device) * -(math.log(10000) / (half - 1))).exp()
    angles = t.float()[:, None] * rates
    return F.pad(torch.cat([angles.sin(), angles.cos()], 1), (0, size % 2))
