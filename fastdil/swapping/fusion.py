"""Finds the stacks of a program, and rewrites it to fuse them."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from fastdil.swapping import execution
from fastdil.swapping.graph import Graph, Stack
from fastdil.swapping.program import Node, as_function
from fastdil.swapping.series import SeriesFinder, series_arguments
from fastdil.swapping.stacks import StackFinder, stack_arguments


class Fusion:
    """Whole known layers come first, since their kernels are the fastest. Series take what they leave."""

    def __init__(self, calls: Sequence[Node], result: Any, *, masks: bool = True) -> None:
        self.graph = Graph(calls, result)
        self.known = StackFinder(self.graph, masks).find()
        finder = SeriesFinder(self.graph)
        self.series, self.misses = finder.find(), finder.misses
        self.stacks: list[Stack[Any]] = [*self.known, *self.series]

    def rewritten(self, constants: Collection[Node] = ()) -> list[Node]:
        """A stack whose parameters are all `constants` packs them only once."""
        replaced: dict[Node, list[Node]] = {}
        kinds: list[tuple[Any, Callable[..., Any], Callable[..., Any]]] = [
            (self.known, stack_arguments, execution.run_stack),
            (self.series, series_arguments, execution.run_series),
        ]
        for stacks, arguments, run in kinds:
            for stack in stacks:
                members = self.graph.members(stack)
                parameters, others = arguments(stack, members)
                is_constant = all(tensor is None or tensor in constants for tensor in parameters)
                function = partial(run, packed={}) if is_constant else run
                args = (stack.input, parameters, stack.foreign_lengths(), *_fallback(stack, members), *others)
                replaced |= {member: [] for member in members}
                replaced[stack.output] = [Node(stack.output.index, "stack", function, args)]
        return [new for call in self.graph.calls for new in replaced.get(call, [call])]


def _fallback(stack: Stack[Any], members: list[Node]) -> tuple[Callable[..., Any], tuple[Node, ...]]:
    """The replaced calls and their inputs. If a factor is no mask, the layers are still fused around it."""
    inside = set(members)
    inputs = tuple(dict.fromkeys(used for call in members for used in call.inputs if used not in inside))
    calls = Fusion(members, stack.output, masks=False).rewritten() if stack.masks else members
    return as_function(inputs, calls, stack.output), inputs
