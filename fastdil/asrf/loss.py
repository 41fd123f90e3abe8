"""ASRF's loss, and the weights that it takes from the training labels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdil import checks, functional
from fastdil.asrf.voting import check_boundary_logits
from fastdil.checks import Lengths
from fastdil.padding import clear_padding, valid_frames

NO_LABEL = -100
BOUNDARY_WEIGHT = 0.1
_CACHED_VALUES = 2**17  # differences of this many features fit a CPU core's second-level cache


class ASRFLoss(nn.Module):
    """Weighted cross-entropy, smoothing between similar frames, and the boundaries' cross-entropy.

    Each term is a mean over its branch's stages. A target of -100 is no label.
    """

    takes_features = True  # tells `TrainStep` to pass the model's input
    takes_mask = False  # and to ask for `lengths` instead
    class_weight: Tensor | None

    def __init__(
        self,
        class_weight: Tensor | None = None,
        pos_weight: Tensor | float | None = None,
        *,
        smoothing: float = 1.0,
        tau: float = 4.0,
        boundary_weight: float = BOUNDARY_WEIGHT,
    ) -> None:
        super().__init__()
        self.register_buffer("class_weight", class_weight)
        self.boundaries = BoundaryLoss(pos_weight)
        self.smoothing, self.tau, self.boundary_weight = smoothing, tau, boundary_weight

    def forward(
        self,
        outputs: tuple[Sequence[Tensor] | Tensor, Sequence[Tensor] | Tensor],
        target: Tensor,
        features: Tensor,
        *,
        lengths: Lengths | None = None,
    ) -> Tensor:
        """`outputs` is what the model returned, in either mode, for `features` (B,D,T)."""
        logits, boundary_logits = map(functional.stacked_stages, outputs)
        checks.check_sequences("features", features, "B,D,T")
        target = checks.checked_target(features, target)
        _, lengths = checks.checked_padding(features, None, lengths)
        weights = similarities(features)
        if lengths is not None:
            # The loss takes either a mask or lengths. Scaling the mask leaves the padding out of the mean.
            valid = valid_frames(lengths, target.shape[1])
            weights = torch.where(valid, weights, 0) * (
                valid[:, 1:].numel() / valid[:, 1:].sum().clamp(min=1)
            )
            logits, target = clear_padding(logits, lengths), torch.where(valid, target, NO_LABEL)
        classes = functional.segmentation_loss(
            logits,
            target,
            weights,
            smoothing=self.smoothing,
            tau=self.tau,
            weight=self.class_weight,
            detach_previous=False,
        )
        return classes / len(logits) + self.boundary_weight * self.boundaries(boundary_logits, target)


class BoundaryLoss(nn.Module):
    """The binary cross-entropy of boundary logits, as a mean over the stages and the labelled frames."""

    def __init__(self, pos_weight: Tensor | float | None = None) -> None:
        super().__init__()
        self.pos_weight = 1.0 if pos_weight is None else float(pos_weight)

    def forward(
        self, logits: Sequence[Tensor] | Tensor, target: Tensor, *, lengths: Lengths | None = None
    ) -> Tensor:
        """`logits` is (B,1,T) or a list of stages, and `target` holds the class labels (B,T)."""
        logits = functional.stacked_stages(logits)
        target = checks.checked_target(logits, target)
        check_boundary_logits(logits[0], target[:, None])
        _, lengths = checks.checked_padding(logits, None, lengths)
        boundary, known = boundaries_of(target)
        if lengths is not None:
            known = known & valid_frames(lengths, target.shape[1])
        logits = torch.where(known, logits[:, :, 0], 0).to(torch.promote_types(logits.dtype, torch.float32))
        losses = torch.where(boundary, self.pos_weight * F.softplus(-logits), F.softplus(logits))
        return (losses * known).sum() / (len(logits) * known.sum().clamp(min=1))


def boundaries_of(target: Tensor) -> tuple[Tensor, Tensor]:
    """For labels (...,T): which frames start a segment, and at which that is known despite -100."""
    previous = F.pad(target[..., :-1], (1, 0), value=-1)
    return target != previous, (target != NO_LABEL) & (previous != NO_LABEL)


def loss_weights(labels: Sequence[Tensor], num_classes: int) -> tuple[Tensor, float]:
    """`class_weight` and `pos_weight` for the training videos' labels, each (T,).

    A class with no frames has no part in the median, and a weight of 1.
    """
    counts, boundaries = torch.zeros(num_classes, dtype=torch.int64), 0
    for video in labels:
        video = torch.as_tensor(video).cpu().long()
        checks.check_label_values(video[None], num_classes, NO_LABEL, None)
        counts += video[video != NO_LABEL].bincount(minlength=num_classes)
        boundaries += int(torch.logical_and(*boundaries_of(video)).sum())
    if not counts.any():
        raise ValueError("labels must hold at least one labelled frame")
    median = counts[counts > 0].median()
    return torch.where(counts > 0, median / counts, 1), int(counts.sum()) / max(boundaries, 1)


@torch.no_grad()
def similarities(features: Tensor) -> Tensor:
    """(B,T): exp(-distance / 2) between each frame of (B,D,T) and the one before, and 0 at the first."""
    parts: Sequence[Tensor] = [features]
    if features.is_cpu and not torch.compiler.is_compiling():
        parts = features.split(max(_CACHED_VALUES // max(features[:, 0].numel(), 1), 1), 1)
    dtype = torch.promote_types(features.dtype, torch.float32)
    squares = features.new_zeros(len(features), features.shape[2] - 1, dtype=dtype)
    for part in parts:
        squares += part.to(dtype).diff().square_().sum(1)
    return F.pad((squares.sqrt() / -2).exp(), (1, 0))
