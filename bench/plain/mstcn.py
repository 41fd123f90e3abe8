"""MS-TCN and MS-TCN++ in plain PyTorch, with the official code's structure and `state_dict` keys.

A mask is (B,any,T), and may be left out to spare the peer its products. With `mask_projection`, a stage
masks its input projection too, which gives the results of fastdil's `lengths`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def dilated_conv(inputs: int, outputs: int, dilation: int, kernel_size: int, causal: bool) -> nn.Conv1d:
    """A causal one has no padding of its own: see `convolve`."""
    padding = 0 if causal else kernel_size // 2 * dilation
    return nn.Conv1d(inputs, outputs, kernel_size, padding=padding, dilation=dilation)


def convolve(conv: Any, x: Tensor, causal: bool) -> Tensor:
    return conv(F.pad(x, ((conv.kernel_size[0] - 1) * conv.dilation[0], 0)) if causal else x)


def masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask[:, 0:1, :]


class DilatedResidualLayer(nn.Module):
    def __init__(
        self,
        dilation: int,
        in_channels: int,
        out_channels: int,
        *,
        dropout: float = 0.5,
        kernel_size: int = 3,
        causal: bool = False,
    ) -> None:
        super().__init__()
        self.causal = causal
        self.conv_dilated = dilated_conv(in_channels, out_channels, dilation, kernel_size, causal)
        self.conv_1x1 = nn.Conv1d(out_channels, out_channels, 1)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        hidden = F.relu(convolve(self.conv_dilated, x, self.causal))
        return masked(x + self.dropout(self.conv_1x1(hidden)), mask)


class DualDilatedLayer(nn.Module):
    """One turn of the loop in `Prediction_Generation`. The official code has no such class."""

    def __init__(
        self,
        dilation_1: int,
        dilation_2: int,
        channels: int,
        *,
        dropout: float = 0.5,
        kernel_size: int = 3,
        causal: bool = False,
        dual_form: str = "official",
    ) -> None:
        super().__init__()
        self.causal, self.dual_form = causal, dual_form
        self.conv_dilated_1 = dilated_conv(channels, channels, dilation_1, kernel_size, causal)
        self.conv_dilated_2 = dilated_conv(channels, channels, dilation_2, kernel_size, causal)
        self.conv_fusion = nn.Conv1d(2 * channels, channels, 1)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        convs = (self.conv_dilated_1, self.conv_dilated_2)
        both = torch.cat([convolve(conv, x, self.causal) for conv in convs], 1)
        return masked(x + self.dropout(fuse(self.conv_fusion, both, self.dual_form)), mask)


def fuse(conv_fusion: nn.Module, both: Tensor, dual_form: str) -> Tensor:
    return F.relu(conv_fusion(both)) if dual_form == "official" else conv_fusion(F.relu(both))


class SingleStageModel(nn.Module):
    def __init__(
        self,
        num_layers: int,
        num_f_maps: int,
        dim: int,
        num_classes: int,
        *,
        mask_projection: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.mask_projection = mask_projection
        self.conv_1x1 = nn.Conv1d(dim, num_f_maps, 1)
        self.layers = nn.ModuleList(
            DilatedResidualLayer(2**i, num_f_maps, num_f_maps, **options) for i in range(num_layers)
        )
        self.conv_out = nn.Conv1d(num_f_maps, num_classes, 1)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        features = masked(self.conv_1x1(x), mask if self.mask_projection else None)
        for layer in self.layers:
            features = layer(features, mask)
        return masked(self.conv_out(features), mask)


class Refinement(SingleStageModel):
    """A later stage of MS-TCN++."""


class Prediction_Generation(nn.Module):
    """The first stage of MS-TCN++, whose dual layers are an inline loop as in the official code."""

    def __init__(
        self,
        num_layers: int,
        num_f_maps: int,
        dim: int,
        num_classes: int,
        *,
        dropout: float = 0.5,
        kernel_size: int = 3,
        causal: bool = False,
        dual_form: str = "official",
        mask_projection: bool = False,
    ) -> None:
        super().__init__()
        self.num_layers, self.causal, self.dual_form = num_layers, causal, dual_form
        self.mask_projection = mask_projection
        rising = [2**i for i in range(num_layers)]
        self.conv_1x1_in = nn.Conv1d(dim, num_f_maps, 1)
        self.conv_dilated_1 = nn.ModuleList(
            dilated_conv(num_f_maps, num_f_maps, d, kernel_size, causal) for d in reversed(rising)
        )
        self.conv_dilated_2 = nn.ModuleList(
            dilated_conv(num_f_maps, num_f_maps, d, kernel_size, causal) for d in rising
        )
        self.conv_fusion = nn.ModuleList(nn.Conv1d(2 * num_f_maps, num_f_maps, 1) for _ in rising)
        self.dropout = nn.Dropout(dropout)
        self.conv_out = nn.Conv1d(num_f_maps, num_classes, 1)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        features = masked(self.conv_1x1_in(x), mask if self.mask_projection else None)
        for i in range(self.num_layers):
            wide = convolve(self.conv_dilated_1[i], features, self.causal)
            narrow = convolve(self.conv_dilated_2[i], features, self.causal)
            update = fuse(self.conv_fusion[i], torch.cat([wide, narrow], 1), self.dual_form)
            features = masked(features + self.dropout(update), mask)
        return masked(self.conv_out(features), mask)


def refine(logits: Tensor, stages: nn.ModuleList, mask: Tensor | None) -> Tensor:
    """The first stage's logits, then each later stage's: (S,B,K,T)."""
    outputs = [logits]
    for stage in stages:
        outputs.append(stage(masked(F.softmax(outputs[-1], dim=1), mask), mask))
    return torch.stack(outputs)


class MultiStageModel(nn.Module):
    """MS-TCN."""

    def __init__(
        self, num_stages: int, num_layers: int, num_f_maps: int, dim: int, num_classes: int, **options: Any
    ) -> None:
        super().__init__()
        self.stage1 = SingleStageModel(num_layers, num_f_maps, dim, num_classes, **options)
        self.stages = nn.ModuleList(
            SingleStageModel(num_layers, num_f_maps, num_classes, num_classes, **options)
            for _ in range(num_stages - 1)
        )

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return refine(self.stage1(x, mask), self.stages, mask)


class MS_TCN2(nn.Module):
    """MS-TCN++."""

    def __init__(
        self,
        num_layers_PG: int,
        num_layers_R: int,
        num_R: int,
        num_f_maps: int,
        dim: int,
        num_classes: int,
        *,
        dual_form: str = "official",
        **options: Any,
    ) -> None:
        super().__init__()
        self.PG = Prediction_Generation(
            num_layers_PG, num_f_maps, dim, num_classes, dual_form=dual_form, **options
        )
        self.Rs = nn.ModuleList(
            Refinement(num_layers_R, num_f_maps, num_classes, num_classes, **options) for _ in range(num_R)
        )

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return refine(self.PG(x, mask), self.Rs, mask)


class SegmentationLoss(nn.Module):
    """The official training loss of (S,B,K,T) logits: cross-entropy plus the truncated MSE, by stage.

    With `valid_pairs`, the MSE's mean leaves out masked pairs of frames, as fastdil's does with `lengths`.
    """

    def __init__(self, smoothing: float = 0.15, tau: float = 4.0, valid_pairs: bool = False) -> None:
        super().__init__()
        self.smoothing, self.tau, self.valid_pairs = smoothing, tau, valid_pairs

    def forward(self, logits: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        share = mask[:, 0, 1:].mean() if mask is not None and self.valid_pairs else 1
        terms, smoothing = [], self.smoothing / share
        for stage in logits:
            entropy = F.cross_entropy(stage.transpose(1, 2).flatten(0, 1), target.flatten())
            later, earlier = F.log_softmax(stage[:, :, 1:], 1), F.log_softmax(stage.detach()[:, :, :-1], 1)
            steps = F.mse_loss(later, earlier, reduction="none").clamp(max=self.tau**2)
            steps = masked(steps, None if mask is None else mask[:, :, 1:])
            terms.append(entropy + smoothing * steps.mean())
        return torch.stack(terms).sum()
