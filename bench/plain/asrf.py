"""ASRF and its loss in plain PyTorch, with the official code's structure and `state_dict` keys.

A (B,1,T) mask gives each video of a ragged batch the result that it has alone, as fastdil's `lengths` does.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.plain.mstcn import masked


class Layer(nn.Module):
    def __init__(self, dilation: int, width: int) -> None:
        super().__init__()
        self.conv_dilated = nn.Conv1d(width, width, 3, padding=dilation, dilation=dilation)
        self.conv_in = nn.Conv1d(width, width, 1)
        self.dropout = nn.Dropout()

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return masked(x + self.dropout(self.conv_in(F.relu(self.conv_dilated(x)))), mask)


def dilated_layers(depth: int, width: int) -> nn.ModuleList:
    return nn.ModuleList(Layer(2**i, width) for i in range(depth))


class Stage(nn.Module):
    def __init__(self, channels: int, width: int, depth: int) -> None:
        super().__init__()
        self.conv_in = nn.Conv1d(channels, width, 1)
        self.layers = dilated_layers(depth, width)
        self.conv_out = nn.Conv1d(width, channels, 1)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = masked(self.conv_in(x), mask)
        for layer in self.layers:
            x = layer(x, mask)
        return masked(self.conv_out(x), mask)


class ActionSegmentRefinementFramework(nn.Module):
    def __init__(
        self, in_channel: int, n_features: int, n_classes: int, n_stages: int, n_layers: int
    ) -> None:
        super().__init__()
        self.conv_in = nn.Conv1d(in_channel, n_features, 1)
        self.shared_layers = dilated_layers(n_layers, n_features)
        self.conv_cls = nn.Conv1d(n_features, n_classes, 1)
        self.conv_bound = nn.Conv1d(n_features, 1, 1)
        self.asb = nn.ModuleList(Stage(n_classes, n_features, n_layers) for _ in range(n_stages - 1))
        self.brb = nn.ModuleList(Stage(1, n_features, n_layers) for _ in range(n_stages - 1))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Any, Any]:
        """Class and boundary logits: lists with every stage in training mode, or else the last stage's."""
        x = masked(self.conv_in(x), mask)
        for layer in self.shared_layers:
            x = layer(x, mask)
        classes, boundaries = [masked(self.conv_cls(x), mask)], [masked(self.conv_bound(x), mask)]
        for stage in self.asb:
            classes.append(stage(F.softmax(classes[-1], 1), mask))
        for stage in self.brb:
            boundaries.append(stage(torch.sigmoid(boundaries[-1]), mask))
        return (classes, boundaries) if self.training else (classes[-1], boundaries[-1])


class ASRFLoss(nn.Module):
    """Weighted cross-entropy, smoothing between frames whose features are alike, and the boundaries' loss."""

    weight: Tensor
    pos_weight: Tensor

    def __init__(self, weight: Tensor, pos_weight: float, tau: float = 4.0) -> None:
        super().__init__()
        self.tau = tau
        self.register_buffer("weight", weight)
        self.register_buffer("pos_weight", torch.tensor(pos_weight, dtype=weight.dtype))

    def forward(
        self,
        logits: tuple[Sequence[Tensor], Sequence[Tensor]],
        target: Tensor,
        features: Tensor,
        mask: Tensor | None = None,
    ) -> Tensor:
        def mean(values: Tensor, first_frame: int = 0) -> Tensor:
            valid = None if mask is None else mask[..., first_frame:]
            return masked(values, valid).mean() / (1 if valid is None else valid.mean())

        x = features.detach()
        # Several times faster than `norm` along this axis.
        likeness = torch.exp(-(x[..., 1:] - x[..., :-1]).square().sum(1, keepdim=True).sqrt() / 2)
        begins = F.pad(target[:, 1:] != target[:, :-1], (1, 0), value=True)[:, None].to(x.dtype)
        class_terms, boundary_terms = [], []
        for stage in logits[0]:
            log_p = F.log_softmax(stage, 1)
            steps = (log_p[..., 1:] - log_p[..., :-1]).square().clamp(max=self.tau**2)
            class_terms.append(F.nll_loss(log_p, target, self.weight) + mean(likeness * steps, 1))
        for stage in logits[1]:
            each = F.binary_cross_entropy_with_logits(
                stage, begins, pos_weight=self.pos_weight, reduction="none"
            )
            boundary_terms.append(mean(each))
        return torch.stack(class_terms).mean() + 0.1 * torch.stack(boundary_terms).mean()
