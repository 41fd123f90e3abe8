"""Proves that a program leaves a frozen model's weights alone, and computes the derived ones once."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdil.swapping.graph import Graph
from fastdil.swapping.program import Node, as_function
from fastdil.swapping.tracing import Tracer

_FORMULAS = ("_weight_norm", "mul", "to", "getattr")  # what weight norm and pruning are made of


def changes_no_weight(tracer: Tracer, graph: Graph, arguments: Sequence[Any]) -> bool:
    """Any tensor that is no argument may share a weight's memory. A hook's weight is stored, but renewed."""
    inputs = [node for node in tracer.recorder.inputs if isinstance(node.example, Tensor)]
    held = [node for node in inputs if not any(node.example is argument for argument in arguments)]
    computed = [call for call in graph.calls if call.is_weight]
    return (
        tracer.reader.unknown_since is None
        and all(map(graph.stays_unchanged, held))
        and all(user.name == "setattr" or graph.only_reads(user) for w in computed for user in graph.users[w])
    )


def fold_constants(tracer: Tracer, graph: Graph, frozen: Sequence[Tensor]) -> Collection[Node]:
    """The nodes whose values never change. Each such call is made now, and later only returns its result."""
    owned = set(map(id, frozen))
    values = {node: node.example for node in tracer.recorder.inputs if id(node.example) in owned}
    for node, value in values.items():
        tracer.guards.require(f"{tracer.recorder.inputs[node]} is {tracer.guards.name(value)}")
    for call in graph.calls:
        is_formula = call.name in _FORMULAS and (call.is_weight or graph.stays_unchanged(call))
        if is_formula and call.is_pure and values.keys() >= set(call.inputs):
            inputs = list(dict.fromkeys(call.inputs))
            with torch.inference_mode(False):  # a later call may need the input's gradient
                value = values[call] = as_function(inputs, [call], call)(*map(values.get, inputs))
            call.function, call.args, call.kwargs = (lambda value=value: value), (), {}
    return values.keys()
