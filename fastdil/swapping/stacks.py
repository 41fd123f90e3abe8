"""Joins whole known layers, their masks and their projections into stacks."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from fastdil.spec import Stage, parameter_table
from fastdil.swapping import execution
from fastdil.swapping.graph import Graph, Stack
from fastdil.swapping.layers import ConvCall, MatchedLayer, Matcher, Mismatch, as_pointwise, residual_operands
from fastdil.swapping.program import Node
from fastdil.torch_private import SOFTMAX_EXTRAS

_PRODUCTS = ("mul", "imul", "mul_")
Known = Stack[MatchedLayer]


class StackFinder:
    def __init__(self, graph: Graph, fuse_masks: bool) -> None:
        self.graph, self.fuse_masks = graph, fuse_masks

    def find(self) -> list[Known]:
        stacks = []
        for stack in self.graph.join(self._single_layers()):
            stacks.append(self._with_input(self._with_output(stack)))
            self.graph.free.difference_update(stacks[-1].calls)
        return stacks

    def _single_layers(self) -> list[Known]:
        found = []
        for total in self.graph.calls:
            for x, update in residual_operands(total):
                try:
                    layer = Matcher(total, x).layer(update)
                except Mismatch:
                    continue
                stack = Stack(layer.input, total, layer.calls, [layer])
                if not self.graph.free.issuperset(layer.calls) or not self.graph.is_sound(stack):
                    continue
                masked = self._with_mask(stack) if self.fuse_masks else None
                found.append(masked if masked and self.graph.is_sound(masked) else stack)
                self.graph.free.difference_update(found[-1].calls)
                break
        return found

    def _with_mask(self, stack: Known) -> Known | None:
        product = self.graph.only_user(stack.output)
        mask = product and _other_factor(product, stack.output)
        if product is None or mask is None:
            return None
        return replace(stack, output=product, calls=[*stack.calls, product], masks=[*stack.masks, mask])

    def _with_output(self, stack: Known) -> Known:
        """Features that are used elsewhere stay an input of the projection, as autograd must see them."""
        conv = self._projection(self.graph.only_user(stack.output))
        if conv is None or conv.input is not stack.output:
            return stack
        longer: Known | None
        longer = replace(stack, output=conv.node, calls=[*stack.calls, conv.node], project_out=conv)
        longer = self._with_mask(longer) if stack.masks else longer
        return longer if longer and self.graph.is_sound(longer) else stack

    def _with_input(self, stack: Known) -> Known:
        conv = self._projection(stack.input)
        if conv is None:
            return stack
        longer = replace(stack, input=conv.input, calls=[conv.node, *stack.calls], project_in=conv)
        return self._with_softmax(longer) if self.graph.is_sound(longer) else stack

    def _with_softmax(self, stack: Known) -> Known:
        softmax, calls, masks = stack.input, [stack.input], []
        if stack.masks:
            softmax = next((one for one in stack.input.inputs if one.name == "softmax"), softmax)
            calls, masks = [softmax, stack.input], [_other_factor(stack.input, softmax)]
        found = softmax.arguments("input", "dim", **SOFTMAX_EXTRAS) if softmax.name == "softmax" else None
        if found is None or found[1] not in (1, -2) or len(softmax.args) > 2 or None in masks:
            return stack
        # The kernel keeps the logits for backward, where the softmax kept its result.
        logits = found[0]
        if logits.name not in ("conv1d", "mul") or not self.graph.stays_unchanged(logits):
            return stack
        factors = [mask for mask in (*masks, *stack.masks) if mask is not None]
        longer = replace(stack, input=logits, calls=calls + stack.calls, masks=factors, softmax=True)
        return longer if self.graph.free.issuperset(calls) and self.graph.is_sound(longer) else stack

    def _projection(self, node: Node | None) -> ConvCall | None:
        if node is not None and node in self.graph.free:
            with suppress(Mismatch):
                return as_pointwise(node)
        return None


def stack_arguments(stack: Known, members: list[Node]) -> tuple[list[Node | None], tuple[Any, ...]]:
    """The parameters of `execution.run_stack`, and its other arguments."""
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
    parameters = [tensor for conv in convs for tensor in (conv.weight, conv.bias)]
    rates = [layer.rate for layer in stack.layers]
    return parameters, (tuple(spec), rates, stack.masks[0] if stack.masks else None, habits)


def _other_factor(product: Node, factor: Node) -> Node | None:
    pair = product.arguments("input", "other") if product.name in _PRODUCTS else None
    if pair is not None and product.name == "mul" and pair[1] is factor:
        pair.reverse()
    if pair is None or pair[0] is not factor or pair[1] is factor or not isinstance(pair[1], Node):
        return None
    return pair[1]
