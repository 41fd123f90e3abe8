"""Reads objects on behalf of traced code, with a guard for each value that it hands out."""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable
from enum import Enum
from functools import partial
from keyword import iskeyword
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from fastdil.swapping.guards import Guards
from fastdil.swapping.marker import runs_class_forward
from fastdil.swapping.recording import Recorder
from fastdil.swapping.standins import Sealed, StandIn, Untraceable, is_constant
from fastdil.torch_private import CHILD_TABLE_NAME, MEMBER_TABLE_NAMES

TENSOR_TYPES = (Tensor, nn.Parameter)  # a subclass may give any operation another meaning
COMPUTED_WEIGHTS = ("weight", "bias")  # hooks set these on many modules in one call
_LONGEST_CONTAINER = 1024
_MISSING = object()


class Reader:
    def __init__(self, tracer: Any, guards: Guards, recorder: Recorder) -> None:
        self.tracer, self.guards, self.recorder = tracer, guards, recorder
        self.unknown_since: str | None = None
        self.names_read: set[str] = set()
        self.stored: dict[str, tuple[StandIn, Any]] = {}  # by attribute name, since objects may alias
        self._values: dict[str, Any] = {}
        self.copies: dict[int, tuple[Any, list[Any]]] = {}  # by id, with their first contents

    def read(self, source: str, value: Any) -> Any:
        """What traced code gets for `value`, which the guards reach by the expression `source`."""
        self.check_still_known()
        if source not in self._values:
            self._values[source] = self._guarded(source, value)
        return self._values[source]

    def _guarded(self, source: str, value: Any) -> Any:
        guards, kind = self.guards, type(value)
        if value is None or kind is bool:
            guards.require(f"{source} is {value}")
            return value
        if issubclass(kind, FunctionType | BuiltinFunctionType | ModuleType | type | Enum):
            guards.require(f"{source} is {guards.name(value)}")
            return value if isinstance(value, Enum) else StandIn(self.tracer, value, guards.name(value))
        if kind is str or (kind is tuple and is_constant(value)):
            guards.require(f"{source} == {guards.expression(value)}", eager_only=_has_numpy(value))
            return value
        name = guards.variable(source)
        guards.require(f"type({name}) is {guards.name(kind)}")
        if is_constant(value):
            guards.require(f"{name} == {guards.expression(value)}", eager_only=_has_numpy(value))
            return value
        if kind in TENSOR_TYPES:
            return self.recorder.input(name, value)
        if kind is MethodType:
            function = self.read(f"{name}.__func__", value.__func__)
            return self._bound(function, self.read(f"{name}.__self__", value.__self__))
        if kind in (tuple, list, dict, OrderedDict) and len(value) <= _LONGEST_CONTAINER:
            return self._copy(name, value)
        return StandIn(self.tracer, value, name)

    def _copy(self, name: str, container: Any) -> Any:
        copy: Any
        if not isinstance(container, dict):
            self.guards.require(f"len({name}) == {len(container)}")
            copy = type(container)(self.read(f"{name}[{i}]", item) for i, item in enumerate(container))
        elif is_constant(tuple(container)):
            key = self.guards.expression
            self.guards.require(f"list({name}) == {key(list(container))}")
            copy = {k: self.read(f"{name}[{key(k)}]", item) for k, item in container.items()}
        else:
            return StandIn(self.tracer, container, name)
        if type(copy) is not tuple:
            self.copies[id(copy)] = (copy, _contents(copy))
        return copy

    def check_still_known(self) -> None:
        """Code that was called but not traced may have changed whatever is read after it."""
        if self.unknown_since is not None:
            raise Untraceable(self.unknown_since)

    def check_copies_unchanged(self) -> None:
        for copy, contents in self.copies.values():
            if list(map(id, _contents(copy))) != list(map(id, contents)):
                raise Untraceable(f"changes a {type(copy).__name__} that outlives the call")

    def _bound(self, function: Any, this: Any) -> StandIn:
        return StandIn(self.tracer, BoundMethod(function, this), "")

    def global_variable(self, namespace: dict[str, Any], name: str) -> Any:
        home = sys.modules.get(namespace.get("__name__", ""))
        if home is not None and vars(home) is namespace:
            return self.read(_path(self.guards.name(home), name), namespace[name])
        return self.read(f"{self.guards.name(namespace)}[{name!r}]", namespace[name])

    def cell(self, cell: CellType) -> Any:
        return self.read(f"{self.guards.name(_cell_reader(cell))}()", cell.cell_contents)

    def attribute(self, holder: StandIn, name: str) -> Any:
        self.check_still_known()
        if name in self.stored:
            if self.stored[name][0] is holder:
                return self.stored[name][1]
            if name not in COMPUTED_WEIGHTS or name in getattr(holder._swap_value, "__dict__", ()):
                raise Untraceable(f"both sets and reads .{name}")
        self.names_read.add(name)
        value, source = holder._swap_value, holder._swap_source
        path = _path(source, name)
        if isinstance(value, ModuleType):
            return self.read(path, getattr(value, name))
        kind = type(value)
        if isinstance(value, type):
            found = inspect.getattr_static(value, name)
            if hasattr(found, "__get__") and not isinstance(found, FunctionType | staticmethod | Enum):
                raise Untraceable(f"reads {value.__name__}.{name}")
            return self.read(path, getattr(value, name))
        if (
            isinstance(kind.__getattribute__, FunctionType)
            or isinstance(value, Tensor | BoundMethod | FunctionType)
            or not hasattr(value, "__dict__")
        ):
            raise Untraceable(f"uses .{name} of a {kind.__name__}")

        own, inherited = vars(value), _class_attribute(kind, name)
        if hasattr(inherited, "__set__"):
            return self.member(holder, kind, name)
        if name == "forward" and isinstance(value, nn.Module):
            patched = f"'forward' in {self.guards.own_dict(source)}"
            condition = f"not {patched} or {self.guards.name(runs_class_forward)}({source})"
            if self.guards.observe(condition, runs_class_forward(value)):
                return self.member(holder, kind, name)
        if name in own:
            return self.read(path, own[name])
        if hasattr(inherited, "__get__"):
            self.guards.require(f"{name!r} not in {self.guards.own_dict(source)}")
            return self.member(holder, kind, name)
        if inherited is not _MISSING:
            return self.read(path, inherited)
        return self._registered(holder, name)

    def _registered(self, holder: StandIn, name: str) -> Any:
        """What `nn.Module.__getattr__` would find, by a path that is many times faster."""
        value, source = holder._swap_value, holder._swap_source
        fallback = _class_attribute(type(value), "__getattr__")
        if fallback is nn.Module.__getattr__:
            for table in MEMBER_TABLE_NAMES:
                if name in vars(value)[table]:
                    return self.read(f"{source}.{table}[{name!r}]", vars(value)[table][name])
        elif fallback is not _MISSING:
            raise Untraceable(f"reads .{name} through {type(value).__name__}.__getattr__")
        self.guards.require(f"not hasattr({source}, {name!r})")
        raise AttributeError(name)

    def member(self, holder: StandIn, kind: type, name: str) -> Any:
        """A method or property of `kind`, bound to the holder."""
        found, source = _class_attribute(kind, name), f"{self.guards.name(kind)}.{name}"
        if isinstance(found, FunctionType):
            return self._bound(self.read(source, found), holder)
        if isinstance(found, staticmethod):
            return self.read(source, found.__func__)
        if type(found) is property:
            self.guards.require(f"{source} is {self.guards.name(found)}", eager_only=True)
            return StandIn(self.tracer, found.fget, self.guards.name(found.fget))(holder)
        raise Untraceable(f"uses {kind.__name__}.{name}")

    def special(self, holder: StandIn, name: str, *args: Any) -> Any:
        """Calls a method such as `__iter__`."""
        kind = type(holder._swap_value)
        method = _class_attribute(kind, name)
        if not any(method is vars(sequence).get(name) for sequence in (nn.ModuleList, nn.Sequential)):
            return self.member(holder, kind, name)(*args)
        children = self.attribute(holder, CHILD_TABLE_NAME)
        if name == "__getitem__" and isinstance(holder._swap_value, nn.ModuleList) and type(args[0]) is int:
            return children[str(range(len(children))[args[0]])]
        return getattr(list(children.values()), name)(*args)

    def parent(self, start: type, holder: StandIn) -> Any:
        """What `super(start, holder)` gives."""
        order = type(holder._swap_value).__mro__
        later = order[order.index(start) + 1 :]

        def look_up(_: Any, name: str) -> Any:
            return self.member(holder, next(kind for kind in later if name in vars(kind)), name)

        return type("Parent", (Sealed,), {"__getattribute__": look_up})()


class BoundMethod(partial[Any]):
    """A stand-in for a function, with a stand-in for `self`."""


def _path(source: str, name: str) -> str:
    """Not every name can follow a dot: pytest's assertions use the global `@pytest_ar`."""
    return (
        f"{source}.{name}" if name.isidentifier() and not iskeyword(name) else f"getattr({source}, {name!r})"
    )


def _cell_reader(cell: CellType) -> Callable[[], Any]:
    """`torch.compile` can trace a function that reads a cell, but not `cell.cell_contents`."""
    contents = None
    return FunctionType((lambda: contents).__code__, globals(), closure=(cell,))


def _has_numpy(constant: Any) -> bool:
    return any(map(_has_numpy, constant)) if type(constant) is tuple else isinstance(constant, np.generic)


def _class_attribute(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _MISSING)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
