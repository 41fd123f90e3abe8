"""The dilated networks of time-series and genomics libraries, in the ways that those write them."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm


class Crop(nn.Module):
    def __init__(self, frames: int) -> None:
        super().__init__()
        self.frames = frames

    def forward(self, x: Tensor) -> Tensor:
        return x[:, :, : -self.frames].contiguous()


def causal(inputs: int, width: int, size: int, dilation: int) -> tuple[nn.Conv1d, Crop]:
    span = dilation * (size - 1)
    return nn.Conv1d(inputs, width, size, padding=span, dilation=dilation), Crop(span)


def centred(inputs: int, width: int, size: int, dilation: int) -> nn.Conv1d:
    return nn.Conv1d(inputs, width, size, padding=dilation * (size - 1) // 2, dilation=dilation)


def shortcut(inputs: int, width: int) -> nn.Module:
    return nn.Identity() if inputs == width else nn.Conv1d(inputs, width, 1)


class SeriesBlock(nn.Module):
    """The block of Bai, Kolter and Koltun's TCN. With `norm`, a batch norm replaces its weight norm."""

    def __init__(
        self, inputs: int, width: int, size: int, dilation: int, dropout: float = 0.0, norm: bool = False
    ) -> None:
        super().__init__()
        self.body, self.shortcut = nn.Sequential(), shortcut(inputs, width)
        for channels in (inputs, width):
            conv, crop = causal(channels, width, size, dilation)
            first = [conv, crop, nn.BatchNorm1d(width)] if norm else [weight_norm(conv), crop]
            self.body.extend([*first, nn.ReLU(), nn.Dropout(dropout)])

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


class GeluBlock(nn.Module):
    """TS2Vec's block."""

    def __init__(self, inputs: int, width: int, size: int, dilation: int) -> None:
        super().__init__()
        self.first, self.second = (
            centred(inputs, width, size, dilation),
            centred(width, width, size, dilation),
        )
        self.shortcut = shortcut(inputs, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(F.gelu(self.first(F.gelu(x)))) + self.shortcut(x)


class SingleConvBlock(nn.Module):
    """BPNet's layer. One that changes the width has no residual."""

    def __init__(self, inputs: int, width: int, size: int, dilation: int) -> None:
        super().__init__()
        self.conv, self.has_residual = centred(inputs, width, size, dilation), inputs == width

    def forward(self, x: Tensor) -> Tensor:
        update = F.relu(self.conv(x))
        return x + update if self.has_residual else update


def forecasting_layer(inputs: int, width: int, size: int, dilation: int) -> nn.Module:
    """The layer of neuralforecast's TCN."""
    return nn.Sequential(*causal(inputs, width, size, dilation), nn.ReLU())


def network(block: Callable[..., nn.Module], depth: int, inputs: int, width: int, size: int) -> nn.Module:
    """Blocks whose dilations double from 1."""
    return nn.Sequential(*(block(width if i else inputs, width, size, 2**i) for i in range(depth)))
