"""ASFormer with the official `state_dict` keys and results, written for speed in plain PyTorch.

All windows of a layer go through one `scaled_dot_product_attention`. Activations are (B,T,C), the layout
that it takes, in which the convolutions are faster too. A (B,1,T) mask gives each video of a ragged batch
the result that it has alone, as fastdil's `lengths` does.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EXCLUDED_WEIGHT = 1e-6  # what an excluded key keeps of its share in the official softmax's denominator
NEVER = -1e9  # a bias that removes a key; minus infinity would give NaN where a query has none


def masked(x: Tensor, valid: Tensor | None) -> Tensor:
    return x if valid is None else x * valid


class Pointwise(nn.Conv1d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.squeeze(2), self.bias)


class Dilated(nn.Conv1d):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__(width, width, 3, padding=dilation, dilation=dilation)

    def forward(self, x: Tensor) -> Tensor:
        image, reach = x.unsqueeze(1).permute(0, 3, 1, 2), self.dilation[0]  # only 2-D has channels last
        out = F.conv2d(image, self.weight.unsqueeze(2), self.bias, padding=(0, reach), dilation=(1, reach))
        return out.permute(0, 2, 3, 1).squeeze(1)


def instance_norm(x: Tensor, valid: Tensor | None) -> Tensor:
    def mean(y: Tensor) -> Tensor:
        return y.mean(1, keepdim=True) if valid is None else y.sum(1, True) / valid.sum(1, True)

    centred = masked(x - mean(masked(x, valid)), valid)
    return centred * torch.rsqrt(mean(centred * centred) + 1e-5)


def blocks(x: Tensor, size: int, margin: int = 0) -> Tensor:
    """(B,T,C) as (B,blocks,size,C), with zeros to fill the last block and `margin` more at each end."""
    frames = x.shape[1]
    filler = (frames + size - 1) // size * size - frames
    return F.pad(x, (0, 0, margin, filler + margin)).view(x.shape[0], -1, size, x.shape[2])


def windows(x: Tensor, size: int) -> Tensor:
    """(B,blocks,2 size,C): each block with half a block on either side. `unfold` has a slower backward."""
    shifted = blocks(x, size, size // 2)
    return torch.cat([shifted[:, :-1], shifted[:, 1:]], 2)


def window_attention(q: Tensor, k: Tensor, v: Tensor, size: int, form: str, valid: Tensor | None) -> Tensor:
    seen = windows(torch.ones_like(q[:1, :, :1]) if valid is None else valid, size)
    position = torch.arange(2 * size, device=q.device)
    if form == "official":
        seen = seen * (position < 2 * size - 1)[:, None]
        bias = (seen + EXCLUDED_WEIGHT).log().transpose(2, 3)
        keys, values = windows(masked(k, valid), size), windows(v, size) * seen
    else:
        ahead = position - position[:size, None]
        bias = (1 - seen.transpose(2, 3) * ((ahead >= 0) & (ahead < size))) * NEVER
        keys, values = windows(k, size), windows(v, size)
    out = F.scaled_dot_product_attention(blocks(q, size), keys, values, bias)
    return out.flatten(1, 2)[:, : q.shape[1]]


class Attention(nn.Module):
    def __init__(self, width: int, r1: int, r2: int, window: int, form: str) -> None:
        super().__init__()
        self.window, self.form = window, form
        self.query_conv = Pointwise(width, width // r1)
        self.key_conv = Pointwise(width, width // r1)
        self.value_conv = Pointwise(width, width // r2)
        self.conv_out = Pointwise(width // r2, width)

    def forward(self, x: Tensor, source: Tensor, valid: Tensor | None) -> Tensor:
        out = self.value_conv(source)
        if self.window > 1:
            out = window_attention(self.query_conv(x), self.key_conv(x), out, self.window, self.form, valid)
        return self.conv_out(F.relu(out))


class FeedForward(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.layer = nn.Sequential(Dilated(width, dilation), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)


class AttModule(nn.Module):
    def __init__(self, dilation: int, width: int, r1: int, r2: int, alpha: float, form: str) -> None:
        super().__init__()
        self.alpha = alpha
        self.feed_forward = FeedForward(width, dilation)
        self.att_layer = Attention(width, r1, r2, dilation, form)
        self.conv_1x1 = Pointwise(width, width)
        self.dropout = nn.Dropout()

    def forward(self, x: Tensor, features: Tensor | None, valid: Tensor | None) -> Tensor:
        hidden = self.feed_forward(x)
        normed = instance_norm(hidden, valid)
        attended = self.att_layer(normed, normed if features is None else features, valid)
        return masked(x + self.dropout(self.conv_1x1(hidden.add(attended, alpha=self.alpha))), valid)


class Stage(nn.Module):
    """The encoder or, given the `features` of the stage before, a decoder."""

    def __init__(
        self, depth: int, r1: int, r2: int, width: int, inputs: int, classes: int, alpha: float, form: str
    ) -> None:
        super().__init__()
        self.conv_1x1 = Pointwise(inputs, width)
        self.layers = nn.ModuleList(AttModule(2**i, width, r1, r2, alpha, form) for i in range(depth))
        self.conv_out = Pointwise(width, classes)

    def forward(self, x: Tensor, features: Tensor | None, valid: Tensor | None) -> tuple[Tensor, Tensor]:
        x = masked(self.conv_1x1(x), valid)
        for layer in self.layers:
            x = layer(x, features, valid)
        return masked(self.conv_out(x), valid), x


class MyTransformer(nn.Module):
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
        window_form: str = "official",
    ) -> None:
        super().__init__()
        sizes = num_layers, r1, r2, num_f_maps
        self.dropout = nn.Dropout1d(channel_masking_rate)
        self.encoder = Stage(*sizes, input_dim, num_classes, 1.0, window_form)
        self.decoders = nn.ModuleList(
            Stage(*sizes, num_classes, num_classes, math.exp(-3 * s), window_form)
            for s in range(num_decoders)
        )

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        valid = None if mask is None else mask.transpose(1, 2)
        logits, features = self.encoder(self.dropout(x).transpose(1, 2), None, valid)
        outputs = [logits.transpose(1, 2)]
        for decoder in self.decoders:
            logits, features = decoder(F.softmax(logits, 2), features, valid)
            outputs.append(logits.transpose(1, 2))
        return torch.stack(outputs)
