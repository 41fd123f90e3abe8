"""ASRF's voting: the boundaries cut a video into pieces, and each piece takes one class."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdil import checks
from fastdil.checks import Lengths
from fastdil.padding import clear_padding, valid_frames

_ONE = 2**24  # probabilities are summed in fixed point, so that the order of additions cannot matter


def vote(logits: Tensor, boundary_logits: Tensor, *, lengths: Lengths | None = None) -> Tensor:
    """(B,T) labels from class logits (B,K,T) and boundary logits (B,1,T). They are zero in padding."""
    checks.check_sequences("logits", logits, "B,K,T")
    check_boundary_logits(boundary_logits, logits)
    _, lengths = checks.checked_padding(logits, None, lengths)
    return vote_in_pieces(clear_padding(logits, lengths).softmax(1), boundary_logits, lengths)[0]


def check_boundary_logits(boundary_logits: Tensor, logits: Tensor) -> None:
    checks.check_tensor("boundary logits", boundary_logits, logits.device)
    shape = (logits.shape[-3], 1, logits.shape[-1])
    if boundary_logits.shape != shape:
        raise ValueError(f"boundary logits must have shape {shape}, got {tuple(boundary_logits.shape)}")


def vote_in_pieces(
    probabilities: Tensor, boundary_logits: Tensor, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The labels (B,T), and each class's share (B,K,T) of the frames in the piece.

    No shape depends on the data, so the host never waits and the graph can be exported.
    """
    probabilities = probabilities.detach()
    pieces = _cuts(boundary_logits[:, 0], lengths).cumsum(1)[:, None]
    classes = torch.arange(probabilities.shape[1], device=probabilities.device)[:, None]
    choices = clear_padding((probabilities.max(1, keepdim=True).indices == classes).long(), lengths)
    weights = clear_padding((probabilities.float() * _ONE).long(), lengths)

    # Along the last axis, entry p belongs to piece p.
    index = pieces.expand_as(choices)
    counts, sums = (torch.zeros_like(x).scatter_add(2, index, x) for x in (choices, weights))
    winners = torch.where(counts == counts.amax(1, keepdim=True), sums, -1).max(1, keepdim=True).indices
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    labels = clear_padding(winners.gather(2, pieces), lengths)[:, 0]
    return labels, clear_padding(shares.gather(2, index), lengths)


def _cuts(logits: Tensor, lengths: Tensor | None) -> Tensor:
    """(B,T), 1 at each inner peak of probability at least 0.5.

    It compares logits, because the sigmoid rounds neighbouring large ones to the same value.
    """
    if lengths is not None:
        logits = torch.where(valid_frames(lengths, logits.shape[1]), logits, torch.inf)
    padded = F.pad(logits, (1, 1), value=torch.inf)  # so the first and last frames are no peaks
    return ((logits >= 0) & (logits > padded[:, :-2]) & (logits > padded[:, 2:])).long()
