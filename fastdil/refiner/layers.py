"""The frame encoder, the segment encoder and a layer of the segment decoder."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdil.modules.fusion import FusedModule, call_with_padding
from fastdil.modules.layers import DilatedResidualLayer
from fastdil.modules.parts import StageParts
from fastdil.padding import clear_padding
from fastdil.refiner.attention import NeighbourAttention, SegmentAttention
from fastdil.refiner.segments import Segments, accumulator, segment_means

FRAME_LAYERS = 10
DECODER_LAYERS = 2


def sinusoids(values: Tensor, width: int, like: Tensor) -> Tensor:
    """(N,) to (N,width), with wavelengths from 2 pi to 10,000 times that."""
    steps = torch.arange(width // 2, device=like.device, dtype=accumulator(like))
    angles = values[:, None] * (steps * (-math.log(10_000) / len(steps))).exp()
    return torch.cat([angles.sin(), angles.cos()], 1).to(like.dtype)


def feed_forward(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class FrameEncoder(FusedModule):
    """(B,D,T) to the (B,C,T) outputs of residual layers 8 and 9, counted from 0."""

    def __init__(self, feature_dim: int, width: int, dropout: float) -> None:
        super().__init__()
        self.conv_1x1 = nn.Conv1d(feature_dim, width, 1)
        self.layers = nn.ModuleList(
            DilatedResidualLayer(2**index, width, width, dropout=dropout) for index in range(FRAME_LAYERS)
        )

    def parts(self) -> StageParts:
        return StageParts(list(self.layers)[:-1])

    def forward(self, x: Tensor, lengths: Tensor | None) -> list[Tensor]:
        _, y = self.runner()(self.conv_1x1(clear_padding(x, lengths)), mask=None, lengths=lengths)
        assert y is not None
        return [y, call_with_padding(self.layers[-1], y, None, lengths)]


class FrameHead(nn.Module):
    """Each frame's logits (B,K,T): a linear classifier of the features, plus the encoder's correction."""

    def __init__(self, feature_dim: int, width: int, num_classes: int) -> None:
        super().__init__()
        self.classifier = nn.Conv1d(feature_dim, num_classes, 1)
        self.correction = nn.Conv1d(width, num_classes, 1, bias=False)
        nn.init.zeros_(self.correction.weight)

    def forward(self, features: Tensor, encoded: Tensor, lengths: Tensor | None) -> Tensor:
        logits = self.classifier(clear_padding(features, lengths)) + self.correction(encoded)
        return clear_padding(logits, lengths)


class SegmentEncoder(nn.Module):
    """A segment's mean feature, plus an MLP of its one-hot class, plus its position: (N,W)."""

    def __init__(self, feature_dim: int, num_classes: int, width: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.features = nn.Linear(feature_dim, width)
        self.category = feed_forward(num_classes, width, width)

    def forward(self, features: Tensor, segments: Segments) -> Tensor:
        one_hot = F.one_hot(segments.labels, self.num_classes).to(features.dtype)
        x = self.features(segment_means(features, segments)) + self.category(one_hot)
        positions = segments.index, segments.ends - segments.starts
        return x + torch.cat([sinusoids(one, x.shape[1] // 2, x) for one in positions], 1)


class DecoderLayer(nn.Module):
    """Attention to frames, attention among segments, then a feed-forward block; each normalised first."""

    def __init__(
        self, width: int, frame_width: int, heads: int, dropout: float, to_frames: bool, to_segments: bool
    ) -> None:
        super().__init__()
        self.to_frames = NeighbourAttention(width, frame_width, heads) if to_frames else None
        self.to_segments = SegmentAttention(width, heads) if to_segments else None
        self.feed_forward = feed_forward(width, 4 * width, width)
        self.norms = nn.ModuleList(
            nn.LayerNorm(width) if used else nn.Identity() for used in (to_frames, to_segments, True)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, frames: Tensor, positions: Tensor, segments: Segments) -> Tensor:
        if self.to_frames is not None:
            x = x + self.dropout(self.to_frames(self.norms[0](x), frames, positions, segments))
        if self.to_segments is not None:
            x = x + self.dropout(self.to_segments(self.norms[1](x), segments))
        return x + self.dropout(self.feed_forward(self.norms[2](x)))
