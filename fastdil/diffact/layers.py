"""DiffAct's layer, and the stacks of it."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdil import backends, checks, functional
from fastdil.checks import Lengths
from fastdil.diffact.fusion import Reading, run
from fastdil.modules.fusion import as_layer_result, call_with_padding
from fastdil.modules.layers import dilated_conv
from fastdil.modules.norm import is_plain_norm, normalised
from fastdil.modules.parts import are_untouched, dropout_rates
from fastdil.modules.snapshot import Snapshot
from fastdil.modules.tracing import TraceableModule
from fastdil.padding import clear_padding
from fastdil.spec import Kept


class MixedConvAttentionLayer(nn.Module):
    """With `u = dropout(x)`: `x + ffn_block(norm(conv_block(u) + attention over the convolution's taps))`."""

    def __init__(self, width: int, cross_width: int, kernel_size: int, dilation: int, rate: float) -> None:
        super().__init__()
        self.kernel_size, self.dilation = kernel_size, dilation
        self.conv_block = nn.Sequential(dilated_conv(width, width, dilation, kernel_size, False))
        self.att_linear_q = nn.Conv1d(width + cross_width, width, 1)
        self.att_linear_k = nn.Conv1d(width + cross_width, width, 1)
        self.att_linear_v = nn.Conv1d(width, width, 1)
        self.ffn_block = nn.Sequential(nn.Conv1d(width, width, 1), nn.ReLU(), nn.Conv1d(width, width, 1))
        self.dropout = nn.Dropout(rate)
        self.norm = nn.InstanceNorm1d(width)

    def forward(self, x: Tensor, x_cross: Tensor | None = None, *, lengths: Lengths | None = None) -> Tensor:
        _, lengths = checks.checked_padding(x, None, lengths)
        x = clear_padding(x, lengths)
        own = joined = self.dropout(x)
        if x_cross is not None:
            joined = torch.cat([own, self.dropout(clear_padding(x_cross, lengths))], 1)
        heads = self.att_linear_q(joined), self.att_linear_k(joined), self.att_linear_v(own)
        window: Any = {"window_form": "block", "reach": self.kernel_size // 2, "dilation": self.dilation}
        attended = functional.window_attention(*heads, 1, lengths=lengths, **window)
        hidden = normalised(self.norm, self.conv_block(own) + attended, lengths)
        return clear_padding(x + self.ffn_block(hidden), lengths)


def _read(layers: Sequence[Any]) -> Reading | None:
    """None if the layers must be called instead."""
    if not layers or not are_untouched(layers, MixedConvAttentionLayer):
        return None
    rates, described, parameters = dropout_rates([layer.dropout for layer in layers]), [], []
    for index, layer in enumerate(layers):
        blocks, taps, dilation = [layer.conv_block, layer.ffn_block], layer.kernel_size, layer.dilation
        if not (rates and are_untouched(blocks, nn.Sequential) and list(map(len, blocks)) == [1, 3]):
            return None
        (dilated,), (first, relu, second) = blocks
        pointwise = [layer.att_linear_q, layer.att_linear_k, layer.att_linear_v, first, second]
        are_plain = are_plain_convs([dilated], taps, dilation) and are_plain_convs(pointwise)
        if not (are_plain and are_untouched([relu], nn.ReLU) and is_plain_norm(layer.norm)):
            return None
        described.append((taps, dilation, rates[index]))
        parameters += [tensor for conv in (dilated, *pointwise) for tensor in (conv.weight, conv.bias)]
    return Reading(tuple(described), parameters)


def are_plain_convs(convs: Sequence[Any], taps: int = 1, dilation: int = 1) -> bool:
    plain = (taps,), (dilation,), (taps // 2 * dilation,), (1,), 1, "zeros"
    return are_untouched(convs, nn.Conv1d) and all(
        (conv.kernel_size, conv.dilation, conv.padding, conv.stride, conv.groups, conv.padding_mode) == plain
        for conv in convs
    )


class _Memo(NamedTuple):
    holds: Callable[[], bool]  # whether the module is still as it was read
    reading: Reading | None
    kept: Kept | None = None


class _Stack(TraceableModule):
    # A slot, unlike an attribute, stays out of pickles, copies and DataParallel's replicas.
    __slots__ = ("_memo",)

    def __init__(
        self, depth: int, width: int, cross_width: int, taps: int, rate: float, time: int | None
    ) -> None:
        super().__init__()
        checks.check_kernel_size(taps, causal=False)
        self.widths = (width, cross_width) if cross_width else (width,)
        if time is not None:
            self.time_proj = nn.Linear(time, width)
        self.layers = nn.ModuleList(
            [MixedConvAttentionLayer(width, cross_width, taps, 2**index, rate) for index in range(depth)]
        )

    def keep_weights(self) -> None:
        """For inference: its weights are packed once, and kept. Nobody may change it afterwards."""
        self._memo = _Memo(lambda: True, _read(list(self.layers)), {})

    def _current(self) -> _Memo:
        """Reading takes long beside a short video, so it is kept until the module changes."""
        memo = None if torch.compiler.is_compiling() else getattr(self, "_memo", None)
        if memo is None or not memo.holds():
            memo = _Memo(bool, _read(list(self.layers)))
            # Other tensors last for one call: those of a replica, or of `torch.func.functional_call`.
            lasts = memo.reading and {*map(type, memo.reading.parameters)} <= {nn.Parameter, type(None)}
            if not torch.compiler.is_compiling() and lasts:
                self._memo = memo._replace(holds=Snapshot(self).has_same_objects)
        return memo

    def _run(
        self, x: Tensor, cross: list[Tensor], time_emb: Tensor | None, listed: Collection[int], lengths: Any
    ) -> tuple[Tensor, list[Tensor]]:
        """The result, and those of the listed layers."""
        checks.check_sequences("x", x, "B,C,T")
        if time_emb is not None:  # before the other checks, since it may broadcast the batch
            x = x + self.time_proj(F.silu(time_emb))[:, :, None]
        low, depth = functional.autocast_dtype(x), len(self.layers)
        for name, one, width in zip(("x", "x_cross"), (x, *cross), self.widths, strict=False):
            checks.check_beside(name, one, x, width, low is not None)
        _, lengths = checks.checked_padding(x, None, lengths)
        shown = [index for index in range(depth) if index in listed]
        _, reading, kept = self._current()
        if reading is None or backends.select(x, owner=reading.parameters[0]) != "cpu":
            outputs = []
            for index, layer in enumerate(self.layers):
                x = call_with_padding(layer, x, None, lengths, *cross)
                outputs += [x] * (index in shown)
            return x, outputs
        outputs = run(reading, [x, *cross], lengths, tuple(sorted({*shown, depth - 1})), kept)
        return as_layer_result(x, outputs[-1]), outputs[: len(shown)]


class MixedConvAttModule(_Stack):
    """The encoder's layers. With `feature_layer_indices` it also returns those layers' outputs, joined."""

    def __init__(
        self,
        num_layers: int,
        num_f_maps: int,
        kernel_size: int,
        dropout_rate: float,
        time_emb_dim: int | None = None,
    ) -> None:
        super().__init__(num_layers, num_f_maps, 0, kernel_size, dropout_rate, time_emb_dim)

    def forward(
        self,
        x: Tensor,
        time_emb: Tensor | None = None,
        feature_layer_indices: Collection[int] | None = None,
        *,
        lengths: Lengths | None = None,
    ) -> Any:
        if feature_layer_indices is None:
            return self._run(x, [], time_emb, (), lengths)[0]
        x, features = self._run(x, [], time_emb, feature_layer_indices, lengths)
        return x, torch.cat(features, 1) if features else None


class MixedConvAttModuleV2(_Stack):
    """The decoder's layers, whose queries and keys also see `x_cross`."""

    def __init__(
        self,
        num_layers: int,
        num_f_maps: int,
        input_dim_cross: int,
        kernel_size: int,
        dropout_rate: float,
        time_emb_dim: int | None = None,
    ) -> None:
        super().__init__(num_layers, num_f_maps, input_dim_cross, kernel_size, dropout_rate, time_emb_dim)

    def forward(
        self, x: Tensor, x_cross: Tensor, time_emb: Tensor | None = None, *, lengths: Lengths | None = None
    ) -> Tensor:
        return self._run(x, [x_cross], time_emb, (), lengths)[0]
