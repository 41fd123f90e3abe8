"""What `mask` (B,T) and `lengths` (B,) do to a padded batch."""

import torch
from torch import Tensor


def valid_frames(lengths: Tensor, frames: int) -> Tensor:
    """(B,T), True before each sequence's end."""
    return torch.arange(frames, device=lengths.device) < lengths[:, None]


def clear_padding(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Zeroes (...,B,C,T) past `lengths`. Multiplying by zero instead would keep a NaN."""
    return x if lengths is None else torch.where(valid_frames(lengths, x.shape[-1])[:, None], x, 0)


def apply_padding(x: Tensor, mask: Tensor | None, lengths: Tensor | None) -> Tensor:
    return clear_padding(x, lengths) if mask is None else x * mask[:, None].to(x.dtype)
