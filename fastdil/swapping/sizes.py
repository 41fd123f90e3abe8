"""Decides comparisons of sizes, such as `x.shape[1] == 64`, from those of the inputs and with a guard."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from fastdil.swapping.guards import Guards
from fastdil.swapping.program import Node, measured

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ELEMENTWISE = ("relu", "relu_", "leaky_relu", "gelu", "dropout", "dropout1d")
KEEP_SHAPE = (*_ELEMENTWISE, "softmax", "contiguous", "clone", "copy", "deepcopy")
_BROADCAST = ("add", "mul", "iadd", "imul")


class _Size(NamedTuple):
    source: str  # its expression in the guards
    value: int | None  # None for a placeholder's, since no real input has been seen


class Sizes:
    def __init__(self, guards: Guards, inputs: dict[Node, str], ranks: dict[Node, int]) -> None:
        self.guards, self.inputs, self.ranks = guards, inputs, ranks
        self._found: dict[tuple[Node, int], _Size | None] = {}

    def truth(self, test: Node) -> bool | None:
        """None unless the test compares sizes that the inputs' shapes decide."""
        if test.name not in _COMPARISONS or test.function is not getattr(operator, test.name):
            return None
        left, right = map(self._operand, test.args)
        return None if left is None or right is None else self._observe(left, test.name, right)

    def _observe(self, left: _Size, comparison: str, right: _Size) -> bool:
        """A placeholder's size is guessed to be large and as expected. The guard rejects a wrong guess."""
        a, b = (math.inf if size.value is None else size.value for size in (left, right))
        if comparison in ("eq", "ne") and max(a, b) == math.inf and min(a, b) > 1:
            a = b
        condition = f"{left.source} {_COMPARISONS[comparison]} {right.source}"
        return self.guards.observe(condition, getattr(operator, comparison)(a, b))

    def _operand(self, value: Any) -> _Size | None:
        if isinstance(value, int | np.integer):
            return _Size(str(int(value)), int(value))
        found = measured(value)
        if found is None or found[0] not in self.ranks:
            return None
        tensor, axis = found
        return self._size(tensor, axis if axis < 0 else axis - self.ranks[tensor])

    def _size(self, node: Any, axis: int) -> _Size | None:
        """`axis` counts from the end, as broadcasting does."""
        if not isinstance(node, Node) or not -self.ranks.get(node, 0) <= axis < 0:
            return None
        if (node, axis) not in self._found:
            self._found[node, axis] = self._infer(node, axis)
        return self._found[node, axis]

    def _infer(self, node: Node, axis: int) -> _Size | None:
        if node in self.inputs:
            is_placeholder = node.example.is_meta and not any(node.example.shape)
            value = None if is_placeholder else node.example.shape[axis]
            return _Size(f"{self.inputs[node]}.shape[{axis}]", value)
        if node.name in (*KEEP_SHAPE, "_weight_norm") or (node.name == "conv1d" and axis == -3):
            return self._size(node.args[0], axis)
        if node.name == "conv1d" and axis == -2 and len(node.args) > 1:
            return self._size(node.args[1], -3)
        if node.name in _BROADCAST:
            size, all_known = None, True
            for operand in node.args:
                size = self._size(operand, axis)
                if size is not None and self._observe(size, "ne", _Size("1", 1)):
                    return size
                all_known &= size is not None
            return size if all_known else None
        return None
