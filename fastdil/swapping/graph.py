"""Decides which calls of a program one fused call may replace."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from fastdil.swapping.layers import ConvCall, ConvStep, MatchedLayer
from fastdil.swapping.program import Node, nodes_in

Layer = TypeVar("Layer", MatchedLayer, ConvStep)
# These only read their arguments, and return no view of them.
_READERS = ("conv1d", "linear", "_weight_norm", "softmax", "cat", "stack", "add", "sub", "mul", "size")


@dataclass
class Stack(Generic[Layer]):
    """Calls that become one: whole known layers with what surrounds them, or the steps of a series."""

    input: Node
    output: Node
    calls: list[Node]
    layers: list[Layer]
    masks: list[Node] = field(default_factory=list)  # the factor of each product; all hold one value
    softmax: bool = False
    project_in: ConvCall | None = None
    project_out: ConvCall | None = None

    @property
    def kind(self) -> tuple[Any, bool]:
        return self.layers[0].kind, bool(self.masks)

    def foreign_lengths(self) -> list[Node]:
        """The sizes that its layers crop to, except those of its own tensors, which all have one length."""
        own = {self.input, *(end for layer in self.layers for end in (layer.input, layer.output))}
        return [size for layer in self.layers for size, tensor in layer.lengths.items() if tensor not in own]


class Graph:
    def __init__(self, calls: Sequence[Node], result: Any) -> None:
        self.calls = calls
        self.free = set(calls)  # those in no stack yet
        self.users: dict[Node, set[Node]] = defaultdict(set)
        for call in (*calls, Node(-1, "return", args=(result,))):
            for used in call.inputs:
                self.users[used].add(call)
        self._indices = [call.index for call in calls]

    def only_user(self, node: Node) -> Node | None:
        users = self.users[node]
        return next(iter(users)) if len(users) == 1 and users <= self.free else None

    def stays_unchanged(self, node: Node) -> bool:
        """Whether the program neither writes to the tensor nor hands it to code that might."""
        return all(map(self.only_reads, self.users[node]))

    def only_reads(self, call: Node) -> bool:
        return call.is_pure and (call.name in _READERS or self.stays_unchanged(call))

    def members(self, stack: Stack[Layer]) -> list[Node]:
        """Its calls, and those between them that serve nothing else, such as slices of the mask."""
        members, first = set(stack.calls), min(call.index for call in stack.calls)
        kept = {stack.input, *stack.masks[:1], *stack.foreign_lengths()}
        for call in reversed(self._between(first, stack.output.index)):
            if call.is_pure and not call.is_weight and call not in kept and self.users[call] <= members:
                members.add(call)
        return sorted(members, key=lambda call: call.index)

    def _between(self, first: int, last: int) -> Sequence[Node]:
        return self.calls[bisect_left(self._indices, first) : bisect_right(self._indices, last)]

    def is_sound(self, stack: Stack[Layer]) -> bool:
        """Whether one call, made where the last of its calls stands, can replace them all."""
        members, compared = set(self.members(stack)), list(stack.calls)
        if not all(_same_value(stack.masks[0], mask, compared) for mask in stack.masks):
            return False
        span = self._between(min(call.index for call in compared), stack.output.index)
        return (
            all(call is stack.output or self.users[call] <= members for call in members)
            and members.isdisjoint(stack.masks[:1])
            and all(call.is_pure or call.name == "setattr" or call in members for call in span)
        )

    def join(self, singles: Sequence[Stack[Layer]]) -> Iterator[Stack[Layer]]:
        """Makes one stack of those of one kind that follow each other."""
        chains: dict[Node, list[Stack[Layer]]] = {}  # by their last output
        for single in singles:
            chain = chains.get(single.input, [])
            joins = chain and chain[-1].kind == single.kind and self.is_sound(_joined([chain[-1], single]))
            chains[single.output] = chains.pop(single.input) if joins else []
            chains[single.output].append(single)
        for chain in chains.values():
            whole = _joined(chain)
            yield from [whole] if self.is_sound(whole) else chain


def _joined(chain: Sequence[Stack[Layer]]) -> Stack[Layer]:
    return Stack(
        chain[0].input,
        chain[-1].output,
        [call for stack in chain for call in stack.calls],
        [layer for stack in chain for layer in stack.layers],
        [mask for stack in chain for mask in stack.masks],
    )


def _same_value(a: Any, b: Any, compared: list[Node]) -> bool:
    """Whether two expressions are alike. Their values are too, if nothing changes after `compared`."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Node):
        compared += (a, b)
        if not a.is_pure or a.name.startswith("dropout"):
            return False
        alike = (a.name, a.function, list(a.kwargs)) == (b.name, b.function, list(b.kwargs))
        return alike and _same_value((*a.args, *a.kwargs.values()), (*b.args, *b.kwargs.values()), compared)
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(_same_value(p, q, compared) for p, q in zip(a, b, strict=True))
    return not any(nodes_in(a)) and bool(a == b)
