"""Straight-line tensor programs, and their translation to Python functions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

# Without `out` or `inplace`, these change no tensor.
_PURE = frozenset(
    {"conv1d", "softmax", "pad", "cat", "stack", "zeros", "new_zeros", "clone", "copy", "deepcopy"}
    | {"add", "sub", "mul", "floordiv", "invert", "eq", "ne", "lt", "le", "gt", "ge"}
    | {"narrow", "unsqueeze", "view", "reshape", "expand", "repeat", "transpose", "permute", "contiguous"}
    | {"to", "cuda", "float", "type_as", "detach", "size", "getattr", "getitem"}
    | {"gelu", "linear", "_weight_norm"}
)
# These are pure too, unless their argument `inplace`, which has this position, is set.
_IN_PLACE_FLAGS = {"relu": 1, "leaky_relu": 2, "dropout": 3, "dropout1d": 3, "dropout2d": 3}


@dataclass(eq=False, repr=False)
class Node:
    """An input of a program, or one call. A call without `function` is of a method of `args[0]`."""

    index: int  # its place in the order of execution
    name: str
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    owner: Any = None  # the module whose `forward` made the call
    example: Any = None  # an input's value while it was traced, or a tensor of a computed weight's shape

    @property
    def inputs(self) -> list["Node"]:
        return list(nodes_in((self.args, self.kwargs)))

    @property
    def is_weight(self) -> bool:
        """Whether its shape was known while tracing, as a convolution's weight needs."""
        return isinstance(self.example, Tensor)

    @property
    def is_pure(self) -> bool:
        if self.name in _IN_PLACE_FLAGS:
            return not any(self.args[_IN_PLACE_FLAGS[self.name] :]) and not self.kwargs.get("inplace")
        return self.name in _PURE and "out" not in self.kwargs

    def arguments(self, *required: str, **defaults: Any) -> list[Any] | None:
        """The arguments in the order of this signature, or None if they do not fit it."""
        names = [*required, *defaults]
        given = {**defaults, **dict(zip(names, self.args, strict=False)), **self.kwargs}
        if len(self.args) > len(names) or given.keys() != set(names):
            return None
        return [given[name] for name in names]


def nodes_in(value: Any) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, slice):
        yield from nodes_in((value.start, value.stop, value.step))
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from nodes_in(item)


def shape_owner(value: Any) -> Node | None:
    """The `x` of `x.shape` or `x.size()`."""
    if not isinstance(value, Node) or value.kwargs:
        return None
    return value.args[0] if (value.name, value.args[1:]) in (("getattr", ("shape",)), ("size", ())) else None


def measured(value: Any) -> tuple[Node, int] | None:
    """The `x` and `axis` of `x.shape[axis]` or `x.size(axis)`."""
    tensor = axis = None
    if isinstance(value, Node) and value.name == "size":
        tensor, axis = value.arguments("input", "dim") or (None, None)
    elif isinstance(value, Node) and value.name == "getitem":
        tensor, axis = shape_owner(value.args[0]), value.args[1]
    return (tensor, axis) if tensor is not None and type(axis) is int else None


class Code:
    """The body of a Python function, and the objects that it names."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[int, str] = {}
        self._objects: dict[str, Any] = {}

    def name(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self._objects[name] = value
        return name

    def expression(self, value: Any) -> str:
        """Numbers become literals, which `torch.compile` never makes symbolic."""
        kind = type(value)
        if kind is Node:
            return f"n{value.index}"
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return repr(value)
        if kind in (tuple, list):
            items = "".join(f"{self.expression(item)}, " for item in value)
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is dict:
            return f"{{{', '.join(f'{self.expression(k)}: {self.expression(v)}' for k, v in value.items())}}}"
        if kind is slice:
            return f"slice{self.expression((value.start, value.stop, value.step))}"
        return self.name(value)

    def build(self, name: str, parameters: Sequence[str]) -> Callable[..., Any]:
        source = "\n    ".join([f"def {name}({', '.join(parameters)}):", *self.lines])
        namespace = dict(self._objects)
        exec(compile(source, "<fastdil.swap>", "exec"), namespace)
        return namespace.pop(name)


def as_function(inputs: Sequence[Node], calls: Sequence[Node], result: Any) -> Callable[..., Any]:
    code = Code()
    last_user = {used.index: call for call in calls for used in call.inputs}
    kept = {node.index for node in (*inputs, *nodes_in(result))}
    for call in calls:
        items = [code.expression(arg) for arg in call.args]
        callee = f"{items.pop(0)}.{call.name}" if call.function is None else code.name(call.function)
        items += [f"{key}={code.expression(value)}" for key, value in call.kwargs.items()]
        code.lines.append(f"n{call.index} = {callee}({', '.join(items)})")
        spent = {used.index for used in call.inputs if last_user[used.index] is call} - kept
        code.lines += [f"del n{index}" for index in sorted(spent)]
    code.lines.append(f"return {code.expression(result)}")
    return code.build("forward", [code.expression(node) for node in inputs])
