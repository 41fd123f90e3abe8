"""Calls an instance norm so that each sequence of a padded batch gets the result that it has alone."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdil import reference
from fastdil.modules.parts import are_untouched
from fastdil.spec import NORM_EPSILON


def normalised(norm: nn.Module, x: Tensor, lengths: Tensor | None) -> Tensor:
    if is_plain_norm(norm):
        return reference.instance_norm(x, lengths)  # torch's own would refuse a single frame
    if lengths is None:
        return norm(x)
    alone = [norm(x[None, index, :, :length]) for index, length in enumerate(lengths.tolist())]
    return torch.cat([F.pad(one, (0, x.shape[2] - one.shape[2])) for one in alone])


def is_plain_norm(norm: Any) -> bool:
    return (
        are_untouched([norm], nn.InstanceNorm1d)
        and norm.weight is None
        and norm.bias is None
        and not norm.track_running_stats
        and norm.eps == NORM_EPSILON
    )
