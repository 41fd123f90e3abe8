"""The refiner as one module."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastdil import checks
from fastdil.checks import Lengths
from fastdil.intervals import runs_of
from fastdil.refiner import matching, voting
from fastdil.refiner.layers import DECODER_LAYERS, DecoderLayer, FrameEncoder, SegmentEncoder, sinusoids
from fastdil.refiner.segments import Segments, pack
from fastdil.spec import KERNEL_DTYPES

MAX_SEGMENTS = 20_000  # in one video; attention among segments takes quadratic time


class Proposals(NamedTuple):
    """What the refiner makes of each of a batch's N segments."""

    segments: Segments
    logits: Tensor  # (N,K)
    offsets: Tensor  # (N,2) centre shift over length, and log of the length ratio


class TemporalSegmentTransformer(nn.Module):
    """Corrects the classes and boundaries of the segments that a frozen backbone predicts.

    `features` is (B,feature_dim,T). `logits` is (B,K,T), or (S,B,K,T) of which the last stage counts.
    With `lengths`, every video gets the result that it has alone.
    """

    def __init__(
        self,
        feature_dim: int,
        num_classes: int,
        *,
        width: int = 256,
        frame_width: int = 64,
        heads: int = 4,
        dropout: float = 0.1,
        frame_dropout: float = 0.5,
        max_segments: int = MAX_SEGMENTS,
    ) -> None:
        super().__init__()
        sizes = {"feature_dim": feature_dim, "num_classes": num_classes, "max_segments": max_segments}
        for name, value in (sizes | {"width": width, "frame_width": frame_width, "heads": heads}).items():
            checks.check_count(name, value)
        if width % heads or width % 4 or frame_width % 2:
            raise ValueError(
                "width must be a multiple of 4 and of heads, and frame_width even, "
                f"got width={width}, heads={heads} and frame_width={frame_width}"
            )
        self.feature_dim, self.num_classes, self.max_segments = feature_dim, num_classes, max_segments
        self.frame_encoder = FrameEncoder(feature_dim, frame_width, frame_dropout)
        self.segment_encoder = SegmentEncoder(feature_dim, num_classes, width)
        self.decoder = nn.ModuleList(
            DecoderLayer(width, frame_width, heads, dropout) for _ in range(DECODER_LAYERS)
        )
        self.norm = nn.LayerNorm(width)
        self.class_head = nn.Linear(width, num_classes)
        self.offset_head = nn.Linear(width, 2)
        # Training starts from the backbone's own boundaries.
        nn.init.zeros_(self.offset_head.weight)
        nn.init.zeros_(self.offset_head.bias)

    def forward(
        self, features: Tensor, logits: Tensor | Segments, *, lengths: Lengths | None = None
    ) -> Proposals:
        """Segments that are already packed may stand in for `logits` and `lengths`."""
        checks.check_sequences("features", features, "B,D,T")
        if features.shape[1] != self.feature_dim or len(features) == 0:
            raise ValueError(
                f"features must have shape (B,{self.feature_dim},T), got {tuple(features.shape)}"
            )
        weight = self.norm.weight
        if features.device != weight.device:
            raise ValueError(
                f"features must be on the parameters' device {weight.device}, got {features.device}"
            )
        castable = torch.is_autocast_enabled(weight.device.type) and weight.dtype in KERNEL_DTYPES
        if features.dtype not in (KERNEL_DTYPES if castable else (weight.dtype,)):
            raise TypeError(f"features must have the parameters' dtype {weight.dtype}, got {features.dtype}")
        segments = logits if isinstance(logits, Segments) else self._find_segments(features, logits, lengths)
        padded = any(runs.ends[-1] < segments.frames for runs in segments.runs)
        encoded = self.frame_encoder(features, segments.lengths if padded else None)
        times = torch.arange(segments.frames, device=features.device)
        positions = sinusoids(times, encoded[0].shape[1], encoded[0])
        x = self.segment_encoder(features, segments)
        for layer, frames in zip(self.decoder, encoded, strict=True):
            x = layer(x, frames, positions, segments)
        x = self.norm(x)
        return Proposals(segments, self.class_head(x), self.offset_head(x))

    def predict(self, features: Tensor, logits: Tensor, *, lengths: Lengths | None = None) -> Tensor:
        """(B,T) refined labels, zero in padding. Dropout is off, whatever the module's mode."""
        return self.vote(features, logits, lengths=lengths).labels

    @torch.no_grad()
    def vote(self, features: Tensor, logits: Tensor, *, lengths: Lengths | None = None) -> voting.Votes:
        """The labels of `predict`, each with its share of the votes."""
        training = [module for module in self.modules() if module.training]
        try:
            for module in training:
                module.training = False
            segments, class_logits, offsets = self(features, logits, lengths=lengths)
        finally:
            for module in training:
                module.training = True
        if not (class_logits.isfinite().all() & offsets.isfinite().all()):
            raise ValueError("the refined segments are non-finite; check features for NaN or infinity")
        return voting.vote(segments, class_logits.softmax(1), *voting.refined_bounds(segments, offsets))

    def loss(self, proposals: Proposals, target: Tensor) -> Tensor:
        """Cross-entropy plus smooth L1 against the true labels (B,T), where -100 is no label."""
        segments = proposals.segments
        checks.check_tensor("target", target)
        shape = (len(segments.runs), self.num_classes, segments.frames)
        target = checks.checked_target(target.new_empty(()).expand(shape), target).cpu()
        checks.check_label_values(target, self.num_classes, matching.IGNORED, segments.lengths.cpu())
        truth = [runs_of(row[: one.ends[-1]]) for row, one in zip(target.numpy(), segments.runs, strict=True)]
        return matching.segment_loss(proposals.logits, proposals.offsets, matching.match(segments, truth))

    def _find_segments(self, features: Tensor, logits: Tensor, lengths: Lengths | None) -> Segments:
        checks.check_sequences("logits", logits, "B,K,T", "S,B,K,T")
        batch, _, frames = features.shape
        if logits.shape[-3:] != (batch, self.num_classes, frames):
            raise ValueError(
                f"logits must have shape ({batch},{self.num_classes},{frames}), got {tuple(logits.shape)}"
            )
        highest, labels = (logits[-1] if logits.dim() == 4 else logits).detach().max(1)
        labels = labels.masked_fill(highest.isnan(), -1).cpu()
        _, lengths = checks.checked_padding(labels[:, None], None, lengths)
        counts = [frames] * batch if lengths is None else lengths.tolist()
        runs = [runs_of(row[:count]) for row, count in zip(labels.numpy(), counts, strict=True)]
        if min(one.labels.min() for one in runs) < 0:
            raise ValueError("logits must hold no NaN")
        if (most := max(len(one.starts) for one in runs)) > self.max_segments:
            raise ValueError(
                f"the logits give {most} segments in one video, more than max_segments={self.max_segments}; "
                "attention among segments takes quadratic time, so split the video"
            )
        return pack(runs, frames, features.device)
