"""The decoder's two attentions: segments to nearby frames, and segments to each other."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastdil.refiner.segments import Segments, accumulator, sum_rows, take_rows, tiled

QUERY_BLOCK = 512  # segments whose attention weights exist at one time, when training on a GPU


class NeighbourAttention(nn.Module):
    """Multi-head attention of each segment to the frames of itself and its two neighbours.

    A frame has three readers, so the work is linear in T. No frame is ever projected: the key
    weights are applied to the queries, and the value weights to the averages.
    """

    def __init__(self, width: int, frame_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(frame_width, width, bias=False)  # the softmax would cancel a bias
        self.value = nn.Linear(frame_width, width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, frames: Tensor, positions: Tensor, segments: Segments) -> Tensor:
        """x is (N,W) and frames (B,C,T). Keys also see `positions`, (T,C)."""
        by_head = (self.heads, -1)
        queries = self.query(x).unflatten(1, by_head)
        queries = torch.einsum("nhd,hdc->nhc", queries, self.key.weight.unflatten(0, by_head))
        queries = queries * (x.shape[1] // self.heads) ** -0.5
        values = tiled(frames, segments.tiles)
        keys = values + take_rows(positions, segments.tiles.frames % segments.frames)
        averages = attend(queries, keys, values, segments).to(queries.dtype)
        heads = torch.einsum("nhc,hdc->nhd", averages, self.value.weight.unflatten(0, by_head))
        return self.out(heads.flatten(1) + self.value.bias)


def attend(queries: Tensor, keys: Tensor, values: Tensor, segments: Segments) -> Tensor:
    """Softmax averages (N,H,C), for queries (N,H,C) and tiled keys and values (J,P,C)."""
    count, heads, _ = queries.shape
    tiles, readers = segments.tiles, segments.tiles.readers.flatten()
    # Row N stands for the missing neighbours, and is dropped at the end.
    queries = take_rows(F.pad(queries, (0, 0, 0, 0, 0, 1)), tiles.readers).flatten(1, 2)
    scores = (queries @ keys.transpose(1, 2)).to(accumulator(keys))  # (J,3H,P)

    # An empty slot repeats a frame, so it changes no maximum.
    peaks = scores.detach().amax(2).view(-1, heads)
    index = readers[:, None].expand_as(peaks)
    highest = peaks.new_full((count + 1, heads), -torch.inf).scatter_reduce_(0, index, peaks, "amax")
    weights = (scores - highest[readers].view(-1, 3 * heads, 1)).exp() * tiles.filled[:, None]

    parts = (weights.to(values.dtype) @ values).to(weights.dtype)
    sums = sum_rows(parts.view(len(readers), heads, -1), readers, count + 1)
    totals = sum_rows(weights.sum(2).view(-1, heads, 1), readers, count + 1)
    return sums[:count] / totals[:count]


class SegmentAttention(nn.Module):
    """Multi-head attention among all the segments of a video."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key_value = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, segments: Segments) -> Tensor:
        packed = self.query_key_value(x).unflatten(1, (3, self.heads, -1))
        batch, places = len(segments.runs), (segments.video, segments.index)
        if batch == 1:
            padded, mask = packed[None], None
        else:
            most = max(len(runs.starts) for runs in segments.runs)
            padded = packed.new_zeros(batch, most, *packed.shape[1:]).index_put(places, packed)
            present = torch.ones_like(segments.video, dtype=torch.bool)
            mask = present.new_zeros(batch, most).index_put(places, present)[:, None, None]
        query, key, value = padded.permute(2, 0, 3, 1, 4)
        heads = attend_to_all(query, key, value, mask).transpose(1, 2)
        return self.out((heads[0] if batch == 1 else heads[places]).flatten(1))


def attend_to_all(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Attention on (B,H,N,C) in linear memory, with a deterministic gradient.

    On a GPU, torch's fused backward pass adds in no fixed order. There the queries go in blocks instead,
    and the backward pass computes each block's weights again.
    """
    if query.is_cpu or not query.requires_grad:
        return F.scaled_dot_product_attention(query, key, value, mask)

    def plain(rows: Tensor) -> Tensor:
        scores = (rows * rows.shape[3] ** -0.5) @ key.mT
        return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(3) @ value

    if query.shape[2] <= QUERY_BLOCK:
        return plain(query)
    blocks = query.split(QUERY_BLOCK, 2)
    return torch.cat(
        [checkpoint(plain, rows, use_reentrant=False, preserve_rng_state=False) for rows in blocks], 2
    )
