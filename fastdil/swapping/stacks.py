"""Joins layers, masks and projections into stacks, and rewrites a program to fuse them."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from fastdil.spec import Stage, parameter_table
from fastdil.swapping import execution
from fastdil.swapping.layers import (
    ConvCall,
    MatchedLayer,
    Mismatch,
    ancestors,
    as_pointwise,
    match_layer,
    residual_operands,
)
from fastdil.swapping.program import Node, as_function, nodes_in
from fastdil.torch_private import SOFTMAX_EXTRAS

_PRODUCTS = ("mul", "imul", "mul_")


class Stack(NamedTuple):
    input: Node
    output: Node
    calls: list[Node]
    layers: list[MatchedLayer]
    masks: list[Node]  # the factor of each product; all hold one value
    softmax: bool = False
    project_in: ConvCall | None = None
    project_out: ConvCall | None = None


class Fusion:
    """The stacks in a program, and for each convolution of a near miss, why it is in none."""

    def __init__(self, calls: Sequence[Node], result: Any, *, masks: bool = True) -> None:
        self.calls, self.result, self.fuse_masks = calls, result, masks
        self.users: dict[Node, set[Node]] = defaultdict(set)
        for call in (*calls, Node(-1, "return", args=(result,))):
            for used in call.inputs:
                self.users[used].add(call)
        self.misses: dict[Node, str] = {}
        self.stacks: list[Stack] = []
        self._indices = [call.index for call in calls]
        self._free = set(calls)  # those in no stack yet
        for stack in self._join(self._single_layers()):
            self.stacks.append(self._with_input(self._with_output(stack)))
            self._free.difference_update(self.stacks[-1].calls)

    def _single_layers(self) -> list[Stack]:
        found = []
        for total in self.calls:
            for x, update in residual_operands(total):
                try:
                    layer = match_layer(total, x, update)
                    stack = Stack(layer.input, total, layer.calls, [layer], [])
                    if not self._free.issuperset(layer.calls) or not self._is_sound(stack):
                        raise Mismatch("a value inside it is used elsewhere, or other work comes between")
                except Mismatch as mismatch:
                    for call in ancestors(update, x):
                        self.misses.setdefault(call, str(mismatch))
                    continue
                masked = self._with_mask(stack) if self.fuse_masks else None
                found.append(masked if masked and self._is_sound(masked) else stack)
                self._free.difference_update(found[-1].calls)
                break
        return found

    def _join(self, singles: Sequence[Stack]) -> Iterator[Stack]:
        chains: dict[Node, list[Stack]] = {}  # by their last output
        for single in singles:
            chain = chains.get(single.input, [])
            alike = len({(one.layers[0].kind, bool(one.masks)) for one in (*chain[-1:], single)}) == 1
            joins = chain and alike and self._is_sound(_joined([chain[-1], single]))
            chains[single.output] = chains.pop(single.input) if joins else []
            chains[single.output].append(single)
        for chain in chains.values():
            whole = _joined(chain)
            yield from [whole] if self._is_sound(whole) else chain

    def _only_user(self, node: Node) -> Node | None:
        users = self.users[node]
        return next(iter(users)) if len(users) == 1 and users <= self._free else None

    def _with_mask(self, stack: Stack) -> Stack | None:
        product = self._only_user(stack.output)
        mask = product and _other_factor(product, stack.output)
        if product is None or mask is None:
            return None
        return stack._replace(output=product, calls=[*stack.calls, product], masks=[*stack.masks, mask])

    def _with_output(self, stack: Stack) -> Stack:
        """Features that are used elsewhere stay an input of the projection, as autograd must see them."""
        conv = self._projection(self._only_user(stack.output))
        if conv is None or conv.input is not stack.output:
            return stack
        longer: Stack | None
        longer = stack._replace(output=conv.node, calls=[*stack.calls, conv.node], project_out=conv)
        longer = self._with_mask(longer) if stack.masks else longer
        return longer if longer and self._is_sound(longer) else stack

    def _with_input(self, stack: Stack) -> Stack:
        conv = self._projection(stack.input)
        if conv is None:
            return stack
        longer = stack._replace(input=conv.input, calls=[conv.node, *stack.calls], project_in=conv)
        return self._with_softmax(longer) if self._is_sound(longer) else stack

    def _with_softmax(self, stack: Stack) -> Stack:
        softmax, calls, masks = stack.input, [stack.input], []
        if stack.masks:
            softmax = next((one for one in stack.input.inputs if one.name == "softmax"), softmax)
            calls, masks = [softmax, stack.input], [_other_factor(stack.input, softmax)]
        found = softmax.arguments("input", "dim", **SOFTMAX_EXTRAS) if softmax.name == "softmax" else None
        if found is None or found[1] not in (1, -2) or len(softmax.args) > 2 or None in masks:
            return stack
        # The kernel keeps the logits for backward, where the softmax kept its result.
        logits = found[0]
        if logits.name not in ("conv1d", "mul") or not self._stays_unchanged(logits):
            return stack
        factors = [mask for mask in (*masks, *stack.masks) if mask is not None]
        longer = stack._replace(input=logits, calls=calls + stack.calls, masks=factors, softmax=True)
        return longer if self._free.issuperset(calls) and self._is_sound(longer) else stack

    def _projection(self, node: Node | None) -> ConvCall | None:
        if node is not None and node in self._free:
            with suppress(Mismatch):
                return as_pointwise(node)
        return None

    def _stays_unchanged(self, node: Node) -> bool:
        return all(
            user.is_pure and (user.name in ("softmax", "cat", "stack") or self._stays_unchanged(user))
            for user in self.users[node]
        )

    def _members(self, stack: Stack) -> list[Node]:
        """Its calls, and those between them that serve nothing else, such as slices of the mask."""
        members, first = set(stack.calls), min(call.index for call in stack.calls)
        kept = {stack.input, *stack.masks[:1], *_foreign_lengths(stack)}
        for call in reversed(self._between(first, stack.output.index)):
            if call.is_pure and call not in kept and self.users[call] <= members:
                members.add(call)
        return sorted(members, key=lambda call: call.index)

    def _between(self, first: int, last: int) -> Sequence[Node]:
        return self.calls[bisect_left(self._indices, first) : bisect_right(self._indices, last)]

    def _is_sound(self, stack: Stack) -> bool:
        """Whether one call, made where the last of its calls stands, can replace them all."""
        members, compared = set(self._members(stack)), list(stack.calls)
        if not all(_same_value(stack.masks[0], mask, compared) for mask in stack.masks):
            return False
        span = self._between(min(call.index for call in compared), stack.output.index)
        return (
            all(call is stack.output or self.users[call] <= members for call in members)
            and members.isdisjoint(stack.masks[:1])
            and all(call.is_pure or call in members for call in span)
        )

    def rewritten(self) -> list[Node]:
        replaced: dict[Node, list[Node]] = {}
        for stack in self.stacks:
            members = self._members(stack)
            replaced |= {member: [] for member in members}
            replaced[stack.output] = [_fused_call(stack, members)]
        return [new for call in self.calls for new in replaced.get(call, [call])]


def _fused_call(stack: Stack, members: list[Node]) -> Node:
    """The call that replaces a stack. If a factor turns out to be no mask, its fallback multiplies by it."""
    inside = set(members)
    inputs = list(dict.fromkeys(used for call in members for used in call.inputs if used not in inside))
    calls = Fusion(members, stack.output, masks=False).rewritten() if stack.masks else members
    fallback = as_function(inputs, calls, stack.output)

    first = stack.layers[0]
    by_role: dict[str, list[Any]] = {
        "input": [stack.project_in],
        "dilated": [conv for layer in stack.layers for conv in layer.dilated],
        "mix": [layer.mix for layer in stack.layers],
        "output": [stack.project_out],
    }
    spec = Stage(
        dilations=[conv.dilation for conv in by_role["dilated"]],
        dropout=[0.0] * len(stack.layers),
        softmax=stack.softmax,
        project_in=stack.project_in is not None,
        project_out=stack.project_out is not None,
        **first.kind._asdict(),
    )
    rows = parameter_table(spec, 1, 1, 1).convs  # their order does not depend on the sizes
    convs = [by_role[row.role].pop(0) for row in rows]
    bare_input = stack.project_in is None
    habits = execution.Habits(
        in_place=any(call.name in ("iadd", "add_", "imul", "mul_") for call in members),
        pads_a_copy=bare_input and all(conv.input is not stack.input for conv in first.dilated),
        keeps_layout=bare_input
        and stack.project_out is None
        and all(layer.keeps_layout for layer in stack.layers),
        mask_first=any(call.name == "mul" and call.inputs[0] in stack.masks for call in stack.calls),
        missing_biases=tuple(
            (row.weight, row.bias) for row, conv in zip(rows, convs, strict=True) if not conv.bias
        ),
    )
    args = (
        tuple(spec),
        [layer.rate for layer in stack.layers],
        stack.input,
        [tensor for conv in convs for tensor in (conv.weight, conv.bias)],
        stack.masks[0] if stack.masks else None,
        _foreign_lengths(stack),
        habits,
        fallback,
        tuple(inputs),
    )
    return Node(stack.output.index, "stack of layers", execution.run_stack, args)


def _foreign_lengths(stack: Stack) -> list[Node]:
    """The sizes that its layers crop to, except those of its own tensors, which all have one length."""
    own = {stack.input, *(end for layer in stack.layers for end in (layer.input, layer.output))}
    return [size for layer in stack.layers for size, tensor in layer.lengths.items() if tensor not in own]


def _joined(chain: Sequence[Stack]) -> Stack:
    return Stack(
        chain[0].input,
        chain[-1].output,
        [call for stack in chain for call in stack.calls],
        [layer for stack in chain for layer in stack.layers],
        [mask for stack in chain for mask in stack.masks],
    )


def _other_factor(product: Node, factor: Node) -> Node | None:
    pair = product.arguments("input", "other") if product.name in _PRODUCTS else None
    if pair is not None and product.name == "mul" and pair[1] is factor:
        pair.reverse()
    if pair is None or pair[0] is not factor or pair[1] is factor or not isinstance(pair[1], Node):
        return None
    return pair[1]


def _same_value(a: Any, b: Any, compared: list[Node]) -> bool:
    """Whether two expressions are alike. Their values are too, if nothing changes after `compared`."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Node):
        compared += (a, b)
        if not a.is_pure or a.name == "dropout":
            return False
        alike = (a.name, a.function, list(a.kwargs)) == (b.name, b.function, list(b.kwargs))
        return alike and _same_value((*a.args, *a.kwargs.values()), (*b.args, *b.kwargs.values()), compared)
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(_same_value(p, q, compared) for p, q in zip(a, b, strict=True))
    return not any(nodes_in(a)) and bool(a == b)
