"""DiffAct's layer, and the stacks of it. On the CPU a stack runs as one program."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdil import backends, checks, functional
from fastdil.checks import Lengths
from fastdil.modules.fusion import as_layer_result, call_with_padding
from fastdil.modules.layers import dilated_conv
from fastdil.modules.norm import is_plain_norm, normalised
from fastdil.modules.parts import are_untouched, dropout_rates
from fastdil.modules.snapshot import Snapshot
from fastdil.modules.tracing import TraceableModule
from fastdil.padding import clear_padding
from fastdil.program import Builder, Shapes, cached_program, shapes_of
from fastdil.spec import Kept

Layers = tuple[tuple[int, int, float], ...]  # the kernel size, dilation and dropout rate of each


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
        attended = functional.window_attention(
            *heads,
            1,
            lengths=lengths,
            window_form="block",
            reach=self.kernel_size // 2,
            dilation=self.dilation,
        )
        hidden = normalised(self.norm, self.conv_block(own) + attended, lengths)
        return clear_padding(x + self.ffn_block(hidden), lengths)


@cached_program
def _program(layers: Layers, widths: tuple[int, ...], shapes: Shapes, features: tuple[int, ...]) -> str:
    """Its inputs, of these widths, are x and perhaps x_cross. Its outputs are those of the listed layers."""
    program, width = Builder(shapes), widths[0]
    x, *cross = [program.step("read", width=one, tensor=place) for place, one in enumerate(widths)]
    for index, (taps, dilation, rate) in enumerate(layers):
        conv, *pair = (
            program.take_weight(width, width, taps),
            *(program.take_weight(sum(widths), width, 1) for _ in "qk"),
        )
        to_value, first, second = (program.take_weight(width, width, 1) for _ in range(3))
        own = program.drop(x, rate)
        heads = [program.convolve(own, weight) for weight in pair]
        for dropped in [
            program.drop(one, rate) for one in cross
        ]:  # the rest of the same weights, so no joining
            rest: Any = {"first_input": width, "bias": -1}
            heads = [program.convolve(dropped, w, head, **rest) for w, head in zip(pair, heads, strict=True)]
        value, window = program.convolve(own, to_value), {"taps": taps, "dilation": dilation}
        scores = program.step("dots", *heads, width=taps, **window)
        shares = program.step("softmax", scores, factor=width**-0.5, **window)
        attended = program.step("blend", shares, value, width=width, **window)
        hidden = program.convolve(own, conv, attended, dilation=dilation, padding=taps // 2 * dilation)
        hidden = program.step("normalise", hidden, program.step("statistics", hidden))
        x = program.convolve(program.activate(program.convolve(hidden, first), "relu"), second, x)
        if index in features:
            program.step("write", x, tensor=features.index(index))
    return program.finish()


class _Reading(NamedTuple):
    layers: Layers
    parameters: list[Tensor | None]


def _read(layers: Sequence[Any]) -> _Reading | None:
    """None if the layers must be called instead."""
    if not layers or not are_untouched(layers, MixedConvAttentionLayer):
        return None
    rates, described, parameters = dropout_rates([layer.dropout for layer in layers]), [], []
    for layer in layers:
        blocks, reach = [layer.conv_block, layer.ffn_block], layer.kernel_size // 2 * layer.dilation
        if (
            rates is None
            or not are_untouched(blocks, nn.Sequential)
            or [len(one) for one in blocks] != [1, 3]
        ):
            return None
        (dilated,), (first, relu, second) = blocks
        convs = [dilated, layer.att_linear_q, layer.att_linear_k, layer.att_linear_v, first, second]
        if not (
            are_untouched([relu], nn.ReLU)
            and is_plain_norm(layer.norm)
            and are_plain_convs(convs[:1], layer.kernel_size, layer.dilation, reach)
            and are_plain_convs(convs[1:])
        ):
            return None
        described.append((layer.kernel_size, layer.dilation, rates[len(described)]))
        parameters += [tensor for conv in convs for tensor in (conv.weight, conv.bias)]
    return _Reading(tuple(described), parameters)


def are_plain_convs(convs: Sequence[Any], taps: int = 1, dilation: int = 1, padding: int = 0) -> bool:
    expected = (taps,), (dilation,), (padding,), (1,), 1, "zeros"
    return are_untouched(convs, nn.Conv1d) and all(
        (conv.kernel_size, conv.dilation, conv.padding, conv.stride, conv.groups, conv.padding_mode)
        == expected
        for conv in convs
    )


class _Memo(NamedTuple):
    holds: Callable[[], bool]  # whether the module is still as it was read
    reading: _Reading | None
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
            tensors = memo.reading.parameters if memo.reading else [0]
            # Other tensors last for one call: those of a replica, or of `torch.func.functional_call`.
            if not torch.compiler.is_compiling() and all(
                t is None or type(t) is nn.Parameter for t in tensors
            ):
                self._memo = memo._replace(holds=Snapshot(self).has_same_objects)
        return memo

    def _run(
        self,
        x: Tensor,
        cross: Sequence[Tensor],
        time_emb: Tensor | None,
        listed: Collection[int],
        lengths: Any,
    ) -> tuple[Tensor, list[Tensor]]:
        """The result, and those of the listed layers."""
        checks.check_sequences("x", x, "B,C,T")
        low, depth = functional.autocast_dtype(x), len(self.layers)
        for name, one, width in zip(("x", "x_cross"), (x, *cross), self.widths, strict=False):
            checks.check_beside(name, one, x, width, low is not None)
        _, lengths = checks.checked_padding(x, None, lengths)
        if time_emb is not None:
            x = x + self.time_proj(F.silu(time_emb))[:, :, None]
        shown = [index for index in range(depth) if index in listed]
        _, reading, kept = self._current()
        if reading is None or backends.select(x, owner=reading.parameters[0]) != "cpu":
            outputs = []
            for index, layer in enumerate(self.layers):
                x = call_with_padding(layer, x, None, lengths, *cross)
                outputs += [x] * (index in shown)
            return x, outputs
        layers, parameters = reading
        program = _program(layers, self.widths, shapes_of(parameters), tuple(sorted({*shown, depth - 1})))
        dtype, is_random = torch.promote_types(x.dtype, low or x.dtype), any(rate for _, _, rate in layers)
        outputs = functional.run_program(program, [x, *cross], parameters, lengths, dtype, is_random, kept)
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
            return self._run(x, (), time_emb, (), lengths)[0]
        x, features = self._run(x, (), time_emb, feature_layer_indices, lengths)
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
