"""DiffAct's networks. Attention reads shifted slices, or with `gathers` an index, as the official does."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Layer(nn.Module):
    def __init__(self, width: int, cross: int, taps: int, dilation: int, rate: float, gathers: bool) -> None:
        super().__init__()
        self.taps, self.dilation, self.reach, self.gathers = taps, dilation, taps // 2 * dilation, gathers
        self.conv_block = nn.Sequential(nn.Conv1d(width, width, taps, padding=self.reach, dilation=dilation))
        self.att_linear_q = nn.Conv1d(width + cross, width, 1)
        self.att_linear_k = nn.Conv1d(width + cross, width, 1)
        self.att_linear_v = nn.Conv1d(width, width, 1)
        self.ffn_block = nn.Sequential(nn.Conv1d(width, width, 1), nn.ReLU(), nn.Conv1d(width, width, 1))
        self.dropout = nn.Dropout(rate)
        self.norm = nn.InstanceNorm1d(width)

    def attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (_, width, frames), starts = query.shape, range(0, 2 * self.reach + 1, self.dilation)
        key, value = (F.pad(x, (self.reach, self.reach)) for x in (key, value))
        taps = torch.arange(self.taps, device=query.device) * self.dilation
        places = taps[:, None] + torch.arange(frames, device=query.device)  # (k,T), in the padded frames
        inside = ((places >= self.reach) & (places < frames + self.reach)).to(query.dtype)
        if self.gathers:
            key, value = (
                x.index_select(2, places.T.flatten()).unflatten(2, (frames, -1)) for x in (key, value)
            )
            scores = torch.einsum("bct,bctk->btk", query, key) / math.sqrt(width) + (inside.T + 1e-6).log()
            return torch.einsum("btk,bctk->bct", scores.softmax(2) * inside.T, value)
        scores = torch.stack([(query * key[..., start : start + frames]).sum(1) for start in starts], 1)
        shares = (scores / math.sqrt(width) + (inside + 1e-6).log()).softmax(1) * inside
        terms = [
            shares[:, tap, None] * value[..., start : start + frames] for tap, start in enumerate(starts)
        ]
        return sum(terms[1:], terms[0])

    def forward(self, x: Tensor, cross: Tensor | None = None) -> Tensor:
        own = self.dropout(x)
        joined = own if cross is None else torch.cat([own, self.dropout(cross)], 1)
        attended = self.attention(
            self.att_linear_q(joined), self.att_linear_k(joined), self.att_linear_v(own)
        )
        return x + self.ffn_block(self.norm(self.conv_block(own) + attended))


class Layers(nn.Module):
    def __init__(
        self, depth: int, width: int, cross: int, taps: int, rate: float, time: int, gathers: bool
    ) -> None:
        super().__init__()
        if time:
            self.time_proj = nn.Linear(time, width)
        self.layers = nn.ModuleList(Layer(width, cross, taps, 2**i, rate, gathers) for i in range(depth))


class EncoderModel(nn.Module):
    def __init__(
        self,
        depth: int,
        width: int,
        inputs: int,
        classes: int,
        taps: int,
        rate: float,
        channel_rate: float,
        frame_rate: float,
        listed: Sequence[int],
        gathers: bool = False,
    ) -> None:
        super().__init__()
        self.listed = listed
        self.dropout_channel, self.dropout_temporal = nn.Dropout1d(channel_rate), nn.Dropout1d(frame_rate)
        self.conv_in = nn.Conv1d(inputs, width, 1)
        self.encoder = Layers(depth, width, 0, taps, rate, 0, gathers)
        self.conv_out = nn.Conv1d(width, classes, 1)

    def forward(self, x: Tensor, get_features: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        features = [x] if -1 in self.listed else []
        x = self.conv_in(self.dropout_temporal(self.dropout_channel(x).transpose(1, 2)).transpose(1, 2))
        for index, layer in enumerate(self.encoder.layers):
            x = layer(x)
            features += [x] if index in self.listed else []
        logits = self.conv_out(x)
        features += [logits.softmax(1)] if -2 in self.listed else []
        return (logits, torch.cat(features, 1)) if get_features else logits


class DecoderModel(nn.Module):
    def __init__(
        self,
        cross: int,
        classes: int,
        depth: int,
        width: int,
        time: int,
        taps: int,
        rate: float,
        gathers: bool = False,
    ) -> None:
        super().__init__()
        self.half_size = time // 2
        self.time_in = nn.ModuleList([nn.Linear(time, time), nn.Linear(time, time)])
        self.conv_in = nn.Conv1d(classes, width, 1)
        self.module = Layers(depth, width, cross, taps, rate, time, gathers)
        self.conv_out = nn.Conv1d(width, classes, 1)

    def forward(self, x: Tensor, t: Tensor, event: Tensor) -> Tensor:
        powers = torch.arange(self.half_size, device=t.device) * -(math.log(10000) / (self.half_size - 1))
        angles = t[:, None] * powers.exp()
        time = self.time_in[0](torch.cat([angles.sin(), angles.cos()], 1).to(event.dtype))
        hidden = (
            self.conv_in(event) + self.module.time_proj(F.silu(self.time_in[1](F.silu(time))))[:, :, None]
        )
        for layer in self.module.layers:
            hidden = layer(hidden, x)
        return self.conv_out(hidden)
