"""Copies a function, giving it stand-ins for its globals, closure and defaults."""

import builtins
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from fastdil.swapping import bytecode
from fastdil.swapping.lookups import BoundMethod, Reader
from fastdil.swapping.standins import Sealed, StandIn, Symbol, Untraceable, is_constant

_PURE_BUILTINS = (
    {"range", "len", "enumerate", "zip", "reversed", "iter", "next", "map", "filter", "sorted", "slice"}
    | {"list", "tuple", "dict", "int", "float", "bool", "str"}
    | {"min", "max", "sum", "abs", "any", "all", "round", "pow", "divmod"}
)


def sandboxed(reader: Reader, callee: StandIn, args: tuple[Any, ...]) -> FunctionType:
    """A copy for one call, with these positional arguments."""
    function, source, guards = callee._swap_value, callee._swap_source, reader.guards
    code = function.__code__
    guards.require(f"{source}.__code__ is {guards.name(code)}", eager_only=True)
    if function.__globals__.get("__name__", "").startswith("fastdil."):
        raise Untraceable("calls fastdil itself")
    if (effect := bytecode.hidden_effect(code)) is not None:
        raise Untraceable(effect)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))

    def parent(start: StandIn | None = None, holder: Any = None) -> Any:
        if start is None:
            return reader.parent(cells["__class__"].cell_contents, args[0])
        return reader.parent(start._swap_value, holder)

    names = _Globals(partial(_global, reader, function.__globals__, parent))
    copy = FunctionType(code, names, closure=tuple(CellType(reader.cell(cell)) for cell in cells.values()))
    for kind in ("__defaults__", "__kwdefaults__"):
        if getattr(function, kind):
            setattr(copy, kind, reader.read(f"{source}.{kind}", getattr(function, kind)))
    return copy


class _Globals(dict[str, Any]):
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        self.look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self.look_up(name)


def _global(reader: Reader, namespace: dict[str, Any], parent: Callable[..., Any], name: str) -> Any:
    if name in namespace:
        return reader.global_variable(namespace, name)
    if name in _PURE_BUILTINS:
        return getattr(builtins, name)
    own = {"super": parent, "isinstance": _isinstance, "getattr": _getattr, "hasattr": _hasattr}
    own["setattr"] = setattr  # only a stand-in has attributes that can be set, and it notices
    if name not in own:
        raise Untraceable(f"uses {name}")
    return own[name]


def _isinstance(value: Any, kinds: Any) -> bool:
    if type(kinds) is tuple:
        return any(_isinstance(value, kind) for kind in kinds)
    kind = kinds._swap_value if type(kinds) is StandIn else kinds
    if type(value) is Symbol and kind is not nn.Parameter:
        if value._swap_recorder.rank(value._swap_node) is not None:
            return issubclass(Tensor, kind)
    elif type(value) is StandIn and not isinstance(value._swap_value, BoundMethod):
        return isinstance(value._swap_value, kind)
    elif is_constant(value) or type(value) in (tuple, list, dict):
        return isinstance(value, kind)
    raise Untraceable("branches on a type")


def _getattr(holder: Any, name: str, *default: Any) -> Any:
    if name.startswith("__") or not (isinstance(holder, Sealed) or is_constant(holder)):
        raise Untraceable(f"looks up .{name}")
    if default and type(holder) is Symbol and holder._swap_recorder.rank(holder._swap_node) is None:
        raise Untraceable("branches on a type")
    return getattr(holder, name, *default)


def _hasattr(holder: Any, name: str) -> bool:
    if type(holder) is Symbol:
        raise Untraceable("branches on a type")
    return _getattr(holder, name, _hasattr) is not _hasattr
