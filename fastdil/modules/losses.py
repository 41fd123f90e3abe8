"""The losses of MS-TCN. `logits` is (B,K,T), (S,B,K,T) or a list of stages; stages are summed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdil import checks
from fastdil.checks import Lengths
from fastdil.functional import segmentation_loss, truncated_mse_loss
from fastdil.modules.tracing import TraceableModule
from fastdil.spec import SMOOTHING_TERMS

torch.fx.wrap("segmentation_loss")
torch.fx.wrap("truncated_mse_loss")


class TruncatedMSELoss(TraceableModule):
    """The mean squared step of the log-softmax from frame to frame, clamped at `tau` squared."""

    def __init__(self, tau: float = 4.0, detach_previous: bool = True) -> None:
        super().__init__()
        self.tau, self.detach_previous = tau, detach_previous

    def forward(
        self, logits: Tensor | Sequence[Tensor], mask: Tensor | None = None, *, lengths: Lengths | None = None
    ) -> Tensor:
        return truncated_mse_loss(
            logits, mask, lengths=lengths, tau=self.tau, detach_previous=self.detach_previous
        )


class SegmentationLoss(TraceableModule):
    """Cross-entropy plus `smoothing` times the truncated MSE, or the KL term if that is selected."""

    weight: Tensor | None

    def __init__(
        self,
        smoothing: float = 0.15,
        tau: float = 4.0,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        *,
        smoothing_term: str = "truncated_mse",
    ) -> None:
        super().__init__()
        checks.check_choice("smoothing_term", smoothing_term, SMOOTHING_TERMS)
        self.smoothing, self.tau, self.ignore_index = smoothing, tau, ignore_index
        self.smoothing_term = smoothing_term
        self.register_buffer("weight", weight)

    def forward(
        self,
        logits: Tensor | Sequence[Tensor],
        target: Tensor,
        mask: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
    ) -> Tensor:
        return segmentation_loss(
            logits,
            target,
            mask,
            lengths=lengths,
            smoothing=self.smoothing,
            tau=self.tau,
            weight=self.weight,
            ignore_index=self.ignore_index,
            smoothing_term=self.smoothing_term,
        )
