"""Standardises features by the training videos' statistics.

A saved model has these merged into its first projection, so that it takes raw features. Where a mean is far
larger than its deviation, the projection's terms then cancel, and rounding leaves little of the signal.
So the projection also remembers the mean, which fastdil subtracts before it runs a `centred` copy.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdil.torch_private import metadata_of
from fastdil.workflow.data.features import FeatureFile, check_finite
from fastdil.workflow.reporting import with_progress

_BLOCK = 2**20  # values that are held as float64 at a time
# Names a projection's attribute, and its entry in the metadata of saved weights. The value is the features'
# (D,1) mean and the (C,) part of the merged bias that rounding lost.
_CENTRE = "centre"


class Standardizer(nn.Module):
    """Gives each feature of (B,D,T) mean 0 and its deviation in `wanted`. One that never varied becomes 0."""

    mean: Tensor
    scale: Tensor

    def __init__(self, files: Sequence[FeatureFile], step: int, wanted: np.ndarray | float = 1) -> None:
        super().__init__()
        mean, deviation = _moments(files, step)
        varies = deviation > np.maximum(2**-24 * np.abs(mean), 1e-30)  # by more than float32 rounds
        scale = np.divide(wanted, deviation, out=np.zeros_like(mean), where=varies)
        for name, values in (("mean", mean), ("scale", scale)):
            self.register_buffer(name, torch.from_numpy(values).float()[:, None])

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).mul_(self.scale)

    @torch.no_grad()
    def merge_into(self, projection: nn.Conv1d) -> None:
        """Makes a 1x1 convolution of standardised features take raw ones."""
        assert projection.bias is not None
        projection.weight *= self.scale
        bias = projection.bias.clone()
        projection.bias -= _response(projection.weight, self.mean).to(bias)
        setattr(projection, _CENTRE, _centre(projection.weight, projection.bias, bias, self.mean))

    @torch.no_grad()
    def separate_from(self, projection: nn.Conv1d) -> None:
        _absorb(projection, self.mean)
        projection.weight.copy_(torch.where(self.scale > 0, projection.weight / self.scale, 0))


def has_centre(projection: nn.Conv1d) -> bool:
    return hasattr(projection, _CENTRE)


def centred(model: nn.Module, projection: nn.Conv1d, mean: Tensor | None = None) -> tuple[nn.Module, Tensor]:
    """A copy of `model` that takes `x - mean`, and that (D,1) mean: by default its projection's own."""
    mean, lost = getattr(projection, _CENTRE) if mean is None else (mean, 0.0)
    model, projection = copy.deepcopy((model, projection))
    mean = mean.to(projection.weight)
    _absorb(projection, mean, lost)
    return model, mean


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The `state_dict`, with any centre in its metadata, so that its keys stay the official ones."""
    weights = model.state_dict()
    for name, module in model.named_modules():
        if hasattr(module, _CENTRE):
            metadata_of(weights, name)[_CENTRE] = getattr(module, _CENTRE)
    return weights


def restore_centre(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """For a model that has just loaded `weights`."""
    for name, module in model.named_modules():
        if centre := metadata_of(weights, name).get(_CENTRE):
            setattr(module, _CENTRE, centre)


def kept_weights(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """A backbone's checkpoint's `model`. Release 0.2 saved no centre, but what resuming needs gives it."""
    weights, task = checkpoint["model"], checkpoint.get("task", {})
    if "standardizer.mean" in task and "training_model" in checkpoint:
        name = next(key for key, value in weights.items() if value.ndim == 3).removesuffix(".weight")
        (weight, bias), (last_weight, last_bias) = (
            (one[f"{name}.weight"], one[f"{name}.bias"]) for one in (weights, checkpoint["training_model"])
        )
        mean, lost = _centre(weight, bias, last_bias, task["standardizer.mean"])
        is_last_epoch = torch.equal(last_weight * task["standardizer.scale"], weight)
        metadata_of(weights, name).setdefault(_CENTRE, (mean, lost * is_last_epoch))
    return weights


def _centre(weight: Tensor, merged_bias: Tensor, bias: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    return mean.cpu(), bias.cpu() - (merged_bias.cpu() + _response(weight, mean))


@torch.no_grad()
def _absorb(projection: nn.Conv1d, mean: Tensor, lost: Tensor | float = 0.0) -> None:
    assert projection.bias is not None
    projection.bias.copy_(projection.bias.cpu() + _response(projection.weight, mean) + lost)


def _response(weight: Tensor, mean: Tensor) -> Tensor:
    """In float64, because the terms cancel, and so on the CPU, because not every device has float64."""
    return (weight.cpu().double() * mean.cpu()).sum((1, 2))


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
