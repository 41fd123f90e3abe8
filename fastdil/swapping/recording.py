"""Writes down what traced code does with tensors."""

import operator
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastdil.swapping import bytecode
from fastdil.swapping.guards import Guards
from fastdil.swapping.program import Node, shape_owner
from fastdil.swapping.sizes import KEEP_SHAPE, Sizes
from fastdil.swapping.standins import Symbol, Untraceable, is_constant

_FIELDS = ("shape", "device", "dtype", "T", "mT", "data", "values", "indices")
_KEEP_RANK = ("cat", "conv1d", "pad", "transpose", "_weight_norm", *KEEP_SHAPE)
_COPIES = ("copy", "deepcopy")
_RETURN_NOTHING = ("backward", "retain_grad", "record_stream")
_MOST_CALLS = 100_000


class Recorder:
    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self.inputs: dict[Node, str] = {}  # with each one's name in the guards
        self.calls: list[Node] = []
        self.owners: list[nn.Module] = []  # the modules whose `forward` is running
        self._ranks: dict[Node, int] = {}
        self._unguarded_ranks: list[str] = []
        self._sizes = Sizes(guards, self.inputs, self._ranks)
        self.may_be_none: set[Node] = set()

    def input(self, source: str, example: Any = None) -> Symbol:
        node = Node(len(self.inputs) + len(self.calls), "input", example=example)
        self.inputs[node] = source
        if isinstance(example, Tensor):
            self._ranks[node] = example.dim()
            self._unguarded_ranks.append(f"{source}.dim() == {example.dim()}")
        return Symbol(self, node)

    def record(self, name: str, function: Any, args: tuple[Any, ...], kwargs: Any = None) -> Symbol:
        if len(self.calls) >= _MOST_CALLS:
            raise Untraceable(f"makes over {_MOST_CALLS} calls")
        if name in ("cat", "concat", "concatenate"):
            name = "cat"
            if "axis" in kwargs and "dim" not in kwargs:
                kwargs = {"dim" if key == "axis" else key: value for key, value in kwargs.items()}
        index = len(self.inputs) + len(self.calls)
        call = Node(index, name, function, operand(args), operand(kwargs or {}), self.owners[-1])
        self.calls.append(call)
        self._infer_rank(call)
        if name == "conv1d" and isinstance(call.owner, nn.Conv1d):
            _assume_shapes(call.owner, call.args[1:3])
        copies_none = name in _COPIES and call.args[0] in self.may_be_none
        is_private = name.startswith("_") and name != "_weight_norm"
        if is_private or name in _RETURN_NOTHING or copies_none or self._may_index_a_tuple(call):
            self.may_be_none.add(call)
        return Symbol(self, call)

    def _may_index_a_tuple(self, call: Node) -> bool:
        """An item of a call's results may be None, as attention weights are unless asked for."""
        if call.name != "getitem" or type(call.args[1]) in (tuple, slice):
            return False
        whole = call.args[0].args[0] if call.args[0].name == "unpack" else call.args[0]
        return whole not in self._ranks and shape_owner(whole) is None

    def truth(self, test: Node) -> bool:
        self._guard_ranks()
        holds = self._sizes.truth(test)
        if holds is None:
            raise Untraceable("branches on a tensor, or on a size that the inputs' shapes do not show")
        return holds

    def length(self, node: Node) -> int:
        rank = self.rank(shape_owner(node))
        if rank is None:
            raise Untraceable("needs a tensor's value or size in Python")
        return rank

    def attribute(self, symbol: Symbol, name: str) -> Any:
        if name in ("dim", "ndim") and (rank := self.rank(symbol._swap_node)) is not None:
            return rank if name == "ndim" else lambda: rank
        if name in _FIELDS:
            return self.record("getattr", getattr, (symbol, name))
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise Untraceable(f"reads a tensor's .{name}")
        return lambda *args, **kwargs: self.record(name, None, (symbol, *args), kwargs)

    def unpack(self, symbol: Symbol) -> Iterator[Symbol]:
        count = bytecode.unpacked_count(sys._getframe(2))  # the caller of Symbol.__iter__
        if count is None:
            raise Untraceable("loops over a tensor")
        if self.rank(shape_owner(symbol._swap_node)) != count:
            symbol = self.record("unpack", _unpacked, (symbol, count))
        return iter([self.record("getitem", operator.getitem, (symbol, i)) for i in range(count)])

    def rank(self, node: Node | None) -> int | None:
        """The number of axes, if the node is surely a tensor and the inputs' numbers decide it."""
        self._guard_ranks()
        return None if node is None else self._ranks.get(node)

    def _guard_ranks(self) -> None:
        while self._unguarded_ranks:
            self.guards.require(self._unguarded_ranks.pop())

    def _infer_rank(self, call: Node) -> None:
        operands = call.inputs[-1:] if call.name == "cat" else call.args
        known = [self._ranks.get(one) if isinstance(one, Node) else None for one in operands]
        if "out" in call.kwargs or (call.name.endswith("_") and call.name not in ("relu_", "add_", "mul_")):
            self._ranks.clear()  # such as unsqueeze_
        elif not known or known[0] is None:
            return
        elif call.name in _KEEP_RANK or (call.name == "getitem" and _only_slices(call.args[1])):
            self._ranks[call] = known[0]
        elif call.name == "unsqueeze":
            self._ranks[call] = known[0] + 1
        elif call.name in ("add", "mul", "iadd", "imul") and len(known) == 2 and known[1] is not None:
            self._ranks[call] = max(known[0], known[1])


def operand(value: Any, foreign: Any = ()) -> Any:
    """The value with nodes for its symbols. `foreign` holds the ids of containers that it must not have."""
    kind = type(value)
    if kind is Symbol:
        return value._swap_node
    if is_constant(value):
        return value
    if kind is slice:
        return slice(*operand((value.start, value.stop, value.step)))
    if kind not in (tuple, list, dict) or id(value) in foreign:
        raise Untraceable("returns or passes on an object that is not a tensor")
    if kind is dict:
        return {key: operand(item, foreign) for key, item in value.items()}
    return kind(operand(item, foreign) for item in value)


def _assume_shapes(conv: nn.Conv1d, parameters: tuple[Any, ...]) -> None:
    """A computed weight and bias should have the shapes that their module states. Each call checks that."""
    shape = (conv.out_channels, conv.in_channels, *conv.kernel_size)
    for node, its_shape in zip(parameters, (shape, shape[:1]), strict=False):
        if isinstance(node, Node) and node.name != "input":
            node.example = next(conv.parameters(), torch.empty(0)).new_empty(()).expand(its_shape)


def _only_slices(key: Any) -> bool:
    return all(part is ... or type(part) is slice for part in (key if type(key) is tuple else (key,)))


def _unpacked(values: Any, count: int) -> tuple[Any, ...]:
    items = tuple(values)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items
