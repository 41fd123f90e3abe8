"""Recognises convolutions in a program, and a whole known layer backwards from its residual sum."""

from numbers import Integral
from typing import Any, NamedTuple

import torch

from fastdil.spec import SeriesConv
from fastdil.swapping.program import Node, measured, nodes_in

COPIES = ("contiguous", "clone")
_CASTS = ("to", "cuda", "float", "type_as")
_WHOLE = slice(None)
_TIME_AXES = (2, -1)


class Mismatch(Exception):
    """Why some calls are not what the kernels compute."""


class ConvCall(NamedTuple):
    node: Node
    input: Node
    weight: Node
    bias: Node | None
    padding: tuple[int, int]
    dilation: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.example.shape)

    @property
    def span(self) -> int:
        return (self.shape[2] - 1) * self.dilation


class LayerKind(NamedTuple):
    """The fields of a `Stage` that all its layers share."""

    form: str
    kernel_size: int
    causal: bool
    replicate: bool


class MatchedLayer(NamedTuple):
    input: Node
    output: Node
    calls: list[Node]
    kind: LayerKind
    dilated: list[ConvCall]
    mix: ConvCall
    rate: Node | float
    keeps_layout: bool  # its output has the strides of its input
    lengths: dict[Node, Node]  # each size that it crops to, with the tensor whose length that is


class ConvStep(NamedTuple):
    """One convolution of a series, with the calls around it that its `spec` describes."""

    input: Node
    output: Node
    calls: list[Node]
    conv: ConvCall
    spec: SeriesConv  # its dropout rate may be a node
    growth: int  # how many more frames its output has than its input
    lengths: dict[Node, Node]
    margins: tuple[int, int] | None = None  # the frames cropped off each end, if its output is such a view
    shortcut: ConvCall | None = None
    keeps_layout: bool = False  # it ends a block whose output has the strides of its input

    @property
    def dilated(self) -> list[ConvCall]:
        return [self.conv] if self.conv.span else []

    @property
    def kind(self) -> Node | None:
        """A series keeps one length, so a step that changes it is like no other."""
        return self.output if self.growth else None


class _Crop(NamedTuple):
    start: int = 0
    stop: int | None = 0  # frames cut from the end; None cuts to the input's length


class _PaddedConv(NamedTuple):
    conv: ConvCall
    causal: bool
    replicate: bool


def residual_operands(node: Node) -> list[tuple[Node, Node]]:
    """Each way to read the node as `x + update` that leaves `x` as it was."""
    pair = node.arguments("input", "other") if node.name in ("add", "iadd", "add_") else None
    if pair is None or not all(isinstance(operand, Node) for operand in pair):
        return []
    first, second = pair
    spares_first = node.name == "add" or _copied_input(first, second, ("clone",)) is not None
    return [(first, second), (second, first)] if spares_first else [(second, first)]


def residual_source(total: Node, x: Node, update: Node) -> tuple[Node, bool]:
    """What `x` is or copies, and whether the sum has its strides. A sum takes those of its first operand."""
    is_first = total.arguments("input", "other") == [x, update]
    original = _copied_input(x, update)
    if original is None:
        return x, is_first
    layout = x.kwargs.get("memory_format", torch.preserve_format)
    return original, is_first and x.name == "clone" and layout == torch.preserve_format


def _copied_input(copy: Node, update: Node, names: tuple[str, ...] = COPIES) -> Node | None:
    """The tensor that was copied, if the copy was made for the sum and not for the update."""
    if copy.name in names and len(copy.args) == 1 and copy not in _ancestors(update, copy.args[0]):
        return copy.args[0]
    return None


def as_conv(node: Node) -> ConvCall:
    found = node.arguments("input", "weight", bias=None, stride=1, padding=0, dilation=1, groups=1)
    if node.name != "conv1d" or found is None:
        raise Mismatch(f"it has {node.name} where a convolution belongs")
    x, weight, bias, stride, padding, dilation, groups = found
    is_held = all(isinstance(tensor, Node) and tensor.is_weight for tensor in (weight, bias or weight))
    if not (is_held and isinstance(x, Node) and weight.example.dim() == 3):
        raise Mismatch("a convolution's weight or bias is computed in forward")
    if _integer(groups) != 1:
        raise Mismatch("a convolution is grouped")
    if _integer(stride) != 1:
        raise Mismatch("a convolution has a stride")
    span = (weight.example.shape[2] - 1) * _integer(dilation)
    if padding == "same":
        sides = (span // 2, span - span // 2)
    else:
        sides = (0, 0) if padding == "valid" else (_integer(padding), _integer(padding))
    return ConvCall(node, x, weight, bias, sides, _integer(dilation))


def as_pointwise(node: Node) -> ConvCall:
    conv = as_conv(node)
    if conv.shape[2] != 1 or conv.padding != (0, 0):
        raise Mismatch("it has a wider convolution where a 1x1 one belongs")
    return conv


class Matcher:
    def __init__(self, total: Node, x: Node) -> None:
        self.total, self.x, self.calls = total, x, [total]
        self.lengths: dict[Node, Node] = {}

    def layer(self, update: Node) -> MatchedLayer:
        original, keeps_layout = residual_source(self.total, self.x, update)
        if original is not self.x:
            self.calls.append(self.x)
            self.x = original
        node, crop = self._skip(update, _Crop())
        rate: Any = 0.0
        if node.name in ("dropout", "dropout_"):
            rate = dropout_rate(node)
            node, crop = self._before(node, crop)
        relu_last = _is_relu(node)
        if relu_last:
            node, crop = self._before(node, crop)
        mix = as_pointwise(node)
        node, crop = self._before(node, crop)
        relu_between = _is_relu(node)
        if relu_between:
            node, crop = self._before(node, crop)

        branches = [(node, crop)]
        if (pair := _concatenated(node, (1, -2))) is not None:
            self.calls.append(node)
            branches = [self._skip(branch, crop) for branch in pair]
            if not relu_between and all(_is_relu(branch) for branch, _ in branches):
                relu_between, branches = True, [self._before(*branch) for branch in branches]
        convs = [self._padded_conv(*branch) for branch in branches]
        if relu_last == relu_between or (relu_last and len(convs) == 1):
            raise Mismatch("it does not have exactly one ReLU in the usual place")

        first, dilated = convs[0], [padded.conv for padded in convs]
        width, _, size = first.conv.shape
        if any(padded[1:] != first[1:] or padded.conv.shape[2] != size for padded in convs):
            raise Mismatch("its two dilated convolutions differ in kernel size or padding")
        if any(conv.shape[:2] != (width, width) for conv in dilated) or mix.shape[0] != width:
            raise Mismatch("its width changes inside")
        form = "residual" if len(convs) == 1 else "official" if relu_last else "paper"
        kind = LayerKind(form, size, first.causal, first.replicate)
        return MatchedLayer(
            self.x, self.total, self.calls, kind, dilated, mix, rate, keeps_layout, self.lengths
        )

    def _before(self, node: Node, crop: _Crop) -> tuple[Node, _Crop]:
        self.calls.append(node)
        return self._skip(node.args[0] if node.args else node.kwargs["input"], crop)

    def _skip(self, node: Node, crop: _Crop) -> tuple[Node, _Crop]:
        """Steps over copies and one crop in time, which commute with all that follows a convolution."""
        while node is not self.x:
            if crop == _Crop() and (found := self.crop(node)) is not None:
                crop = found
            elif node.name not in COPIES:
                break
            self.calls.append(node)
            node = node.args[0]
        return node, crop

    def crop(self, node: Node) -> _Crop | None:
        if node.name == "narrow" and (found := node.arguments("input", "dim", "start", "length")):
            fits = found[1] in _TIME_AXES and found[2] == 0 and self._is_length(found[3])
            return _Crop(0, None) if fits else None
        window = _time_slice(node)
        if window is None:
            return None
        start, stop = window.start or 0, window.stop
        if start == 0 and self._is_length(stop):
            return _Crop(0, None)
        if isinstance(start, Integral | int) and int(start) >= 0:
            if stop is None:
                return _Crop(int(start), 0)
            if isinstance(stop, Integral | int) and stop < 0:
                return _Crop(int(start), -int(stop))
        return None

    def _is_length(self, node: Any) -> bool:
        """Whether it is the length of the input or of an earlier tensor, which each call must compare."""
        found = measured(node)
        if found is None or found[1] not in _TIME_AXES or found[0].index > self.x.index:
            return False
        self.lengths[node] = found[0]
        return True

    def _padded_conv(self, node: Node, crop: _Crop) -> _PaddedConv:
        if node.name != "conv1d":
            raise Mismatch(f"it has {node.name} between its convolutions")
        conv = as_conv(node)
        self.calls.append(node)
        left, right, replicate = self.padding(conv.input)
        if replicate and conv.padding != (0, 0):
            raise Mismatch("it pads in two different ways")
        span, left, right = conv.span, left + conv.padding[0] - crop.start, right + conv.padding[1]
        right = min(right, span - left) if crop.stop is None else right - crop.stop
        if (left, right) == (span, 0) or (left == right and 2 * left == span and conv.shape[2] % 2):
            return _PaddedConv(conv, left != right, replicate)
        raise Mismatch("its padding is neither centred nor causal")

    def padding(self, node: Node) -> tuple[int, int, bool]:
        """The frames that were put before and after the input, and whether they repeat its ends."""
        if node is self.x:
            return 0, 0, False
        self.calls.append(node)
        found = node.arguments("input", "pad", mode="constant", value=None) if node.name == "pad" else None
        if found is not None and found[0] is self.x:
            _, amounts, mode, value = found
            if mode not in ("constant", "replicate") or value not in (None, 0):
                raise Mismatch("it pads with neither zeros nor the end frames")
            if isinstance(amounts, tuple | list) and len(amounts) >= 2 and not any(amounts[2:]):
                left, right = _integer(amounts[0]), _integer(amounts[1])
                if min(left, right) >= 0:
                    return left, right, mode == "replicate"
        pair = _concatenated(node, _TIME_AXES)
        if pair is not None and pair[1] is self.x:
            return self._prefix(pair[0])
        raise Mismatch(f"it has {node.name} before its dilated convolution")

    def _prefix(self, node: Node) -> tuple[int, int, bool]:
        """Padding that was concatenated in front: zeros, or the first frame repeated."""
        casts = []
        while node.name in _CASTS and node.function is None:
            casts.append(node)
            node = node.args[0]
        sizes = node.args if node.name == "zeros" else node.args[1:]
        sizes = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
        if len(sizes) == 3 and node.is_pure:
            self.calls += (*casts, node)
            if node.name in ("zeros", "new_zeros"):
                return _integer(sizes[2]), 0, False
            frame = node.args[0]
            is_first = _time_slice(frame) in (slice(1), slice(0, 1)) and frame.args[0] is self.x
            if node.name in ("repeat", "expand") and is_first and not casts and _integer(sizes[2]) >= 0:
                self.calls.append(frame)
                return _integer(sizes[2]), 0, True
        raise Mismatch("it pads with neither zeros nor the end frames")


def _ancestors(node: Node, start: Node) -> set[Node]:
    """The calls after `start` that the node needs, itself included."""
    found, pending = set(), [node]
    while pending:
        node = pending.pop()
        if node.index > start.index and node not in found:
            found.add(node)
            pending += node.inputs
    return found


def _is_relu(node: Node) -> bool:
    return node.name in ("relu", "relu_") and node.arguments("input", inplace=False) is not None


def _integer(value: Any) -> int:
    if isinstance(value, tuple | list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, Integral | int):
        raise Mismatch("its padding or dilation is computed from a tensor")
    return int(value)


def dropout_rate(node: Node) -> Node | float:
    found = node.arguments("input", p=0.5, training=True, inplace=False)
    if (
        found is None
        or isinstance(found[2], Node)
        or (isinstance(found[1], Node) and found[1].name != "input")
    ):
        raise Mismatch("its dropout rate is computed from a tensor")
    return found[1] if found[2] else 0.0


def _concatenated(node: Node, axes: tuple[int, int]) -> list[Node] | None:
    found = node.arguments("tensors", dim=0) if node.name == "cat" else None
    if found is None or found[1] not in axes or not isinstance(found[0], tuple | list) or len(found[0]) != 2:
        return None
    return list(nodes_in(found[0]))


def _time_slice(node: Node) -> slice | None:
    """The `s` of `x[:, :, s]` or `x[..., s]`, if it takes every frame in its range."""
    key = node.args[1] if node.name == "getitem" else None
    if type(key) is not tuple or key[:-1] not in ((_WHOLE, _WHOLE), (...,)) or type(key[-1]) is not slice:
        return None
    return key[-1] if key[-1].step in (None, 1) else None
