"""Standardises features by the training videos' statistics."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fastdil.workflow.data.features import FeatureFile, check_finite
from fastdil.workflow.reporting import with_progress

_BLOCK = 2**20  # values that are held as float64 at a time


class Standardizer(nn.Module):
    """Gives each feature of (B,D,T) mean 0 and deviation 1. One that never varied in training becomes 0."""

    mean: Tensor
    scale: Tensor

    def __init__(self, files: Sequence[FeatureFile], step: int) -> None:
        super().__init__()
        mean, deviation = _moments(files, step)
        varies = deviation > np.maximum(2**-24 * np.abs(mean), 1e-30)  # by more than float32 rounds
        scale = np.divide(1, deviation, out=np.zeros_like(mean), where=varies)
        for name, values in (("mean", mean), ("scale", scale)):
            self.register_buffer(name, torch.from_numpy(values).float()[:, None])

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).mul_(self.scale)

    @torch.no_grad()
    def fold_into(self, projection: nn.Conv1d) -> None:
        """Makes a 1x1 convolution of standardised features take raw ones."""
        assert projection.bias is not None
        projection.weight *= self.scale
        projection.bias -= self._response_to_mean(projection)

    @torch.no_grad()
    def unfold_from(self, projection: nn.Conv1d) -> None:
        assert projection.bias is not None
        projection.bias += self._response_to_mean(projection)
        projection.weight.copy_(torch.where(self.scale > 0, projection.weight / self.scale, 0))

    def _response_to_mean(self, projection: nn.Conv1d) -> Tensor:
        # On the CPU, because the terms cancel and not every device has float64.
        return (projection.weight.cpu().double() * self.mean.cpu()).sum((1, 2)).to(projection.weight)


def _moments(files: Sequence[FeatureFile], step: int) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean and deviation. Sums run from the first frame's values, so that little cancels."""
    origin, count, sums = None, 0, np.zeros(1)
    for file in with_progress(files, "standardising"):
        features = file.read(step)
        check_finite(file.path, features, step)
        if origin is None:
            origin = features[:, :1].astype(np.float64)
        for block in np.array_split(features, -(-features.size // _BLOCK), axis=1):
            shifted = np.subtract(block, origin, order="C")
            sums = sums + np.stack([shifted.sum(1), np.square(shifted).sum(1)])
        count += features.shape[1]
    assert origin is not None
    mean, square = sums / count
    return origin[:, 0] + mean, np.sqrt(np.maximum(square - mean**2, 0))
