"""Writes down what traced code does with tensors."""

import operator
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from fastdil.swapping import bytecode
from fastdil.swapping.guards import Guards
from fastdil.swapping.program import Node
from fastdil.swapping.standins import Symbol, Untraceable, is_constant

_FIELDS = ("shape", "device", "dtype", "T", "mT", "data", "values", "indices")
_KEEP_RANK = ("cat", "conv1d", "relu", "dropout", "softmax", "pad", "contiguous", "clone", "transpose")
_MOST_CALLS = 100_000


class Recorder:
    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self.inputs: dict[Node, str] = {}  # with each one's name in the guards
        self.calls: list[Node] = []
        self.owners: list[nn.Module] = []  # the modules whose `forward` is running
        self._ranks: dict[Node, int] = {}
        self._unguarded_ranks: list[str] = []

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
        index = len(self.inputs) + len(self.calls)
        call = Node(index, name, function, operand(args), operand(kwargs or {}), self.owners[-1])
        self.calls.append(call)
        self._infer_rank(call)
        return Symbol(self, call)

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
        whole = symbol._swap_node
        is_shape = whole.name == "size" or (whole.name == "getattr" and whole.args[1] == "shape")
        if not (is_shape and self.rank(whole.args[0]) == count):
            symbol = self.record("unpack", _unpacked, (symbol, count))
        return iter([self.record("getitem", operator.getitem, (symbol, i)) for i in range(count)])

    def rank(self, node: Node) -> int | None:
        """The number of axes, if the node is surely a tensor and the inputs' numbers decide it."""
        while self._unguarded_ranks:
            self.guards.require(self._unguarded_ranks.pop())
        return self._ranks.get(node)

    def _infer_rank(self, call: Node) -> None:
        operands = call.inputs[-1:] if call.name == "cat" else call.args
        known = [self._ranks.get(one) if isinstance(one, Node) else None for one in operands]
        if call.name.endswith("_") and call.name not in ("relu_", "add_", "mul_"):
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


def _only_slices(key: Any) -> bool:
    return all(part is ... or type(part) is slice for part in (key if type(key) is tuple else (key,)))


def _unpacked(values: Any, count: int) -> tuple[Any, ...]:
    items = tuple(values)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items
