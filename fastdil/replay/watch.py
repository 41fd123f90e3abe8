"""Watches the Python values that a graph has taken as constants."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import partial
from numbers import Number
from operator import is_
from random import Random
from types import CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fastdil import torch_private
from fastdil.modules.snapshot import Snapshot
from fastdil.replay.capture import Uncapturable

_MAX_VISITS = 10_000  # to compare more would take as long as an ordinary step
_CONSTANTS = (type(None), Number, str, bytes, Enum, slice, range, torch.dtype, torch.device, type(...))
_LIBRARIES = frozenset(("torch", "fastdil", "numpy", *sys.stdlib_module_names))
_NOT_REPLAYED = ("torch.nn.parallel.", "torch.distributed.", "torch._dynamo.", "torch.jit.")
_MISSING = object()


class Watch:
    """Modules, and all that their code could read: attributes, globals and closures, found by name.

    The code of torch, NumPy, fastdil and Python's library is trusted to depend on its arguments alone.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self.roots = roots
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.has_own_code = False  # any code besides those libraries'
        self.obstacle: str | None = None  # why no graph can stand in for these objects
        self._snapshots: list[Snapshot] = []
        self._named: list[tuple[Mapping[str, Any], str, Any]] = []
        self._sizes: list[tuple[Mapping[str, Any], int]] = []  # since a new attribute may hide its class's
        self._containers: list[tuple[Any, list[Any]]] = []
        self._seen: dict[int, Any] = {}
        self._visits = 0
        self._names = {"forward", "__call__"}
        self._spaces: list[tuple[Mapping[str, Any], set[str]]] = []  # each with the names looked up so far
        self._loose: list[Tensor] = []  # the tensors that no snapshot has
        try:
            self._visit_all(roots)
        except Uncapturable as error:
            self.obstacle = str(error)
        self._places = _places(self._loose)
        self._storages = [tensor.detach() for tensor in self.tensors]  # so that no address is used again

    def is_current(self, roots: Sequence[Any]) -> bool:
        return (
            are_same(roots, self.roots)
            and all(snapshot.is_current() for snapshot in self._snapshots)
            and all(_is_same(space.get(name, _MISSING), value) for space, name, value in self._named)
            and all(len(space) == size for space, size in self._sizes)
            and all(_has_items(container, items) for container, items in self._containers)
            and _places(self._loose) == self._places
        )

    def _visit_all(self, roots: Sequence[Any]) -> None:
        for root in roots:
            self._visit(root)
        # Newly found code brings new names, which may lead to more code.
        while pending := [(space, done) for space, done in self._spaces if done != self._names]:
            for space, done in pending:
                names = self._names - done
                done |= names
                self._look_up(space, names)

    def _look_up(self, space: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in names:
            if name in space and name not in ("__dict__", "__init__"):
                self._named.append((space, name, space[name]))
                self._visit(space[name])

    def _visit(self, value: Any) -> None:
        self._visits += 1
        if self._visits > _MAX_VISITS:
            raise Uncapturable("its code can read too many Python values to watch them for changes")
        if isinstance(value, _CONSTANTS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        inner: Iterable[Any] = ()
        if isinstance(value, Tensor):
            self._add_tensor(value)
            self._loose.append(value)
        elif isinstance(value, nn.Module):
            self._add_tree(value)
        elif isinstance(value, dict | list | set | CellType):
            inner = _items(value)
            self._containers.append((value, inner))
        elif isinstance(value, tuple | frozenset):
            inner = value
        elif isinstance(value, FunctionType):
            inner = self._add_function(value)
        elif isinstance(value, ModuleType):
            if _package(value.__name__) not in ("torch", "fastdil"):
                self._spaces.append((vars(value), set()))
        elif isinstance(value, type):
            self._spaces += [(vars(kind), set()) for kind in value.__mro__ if _is_own(kind.__module__)]
        else:
            inner = self._add_object(value)
        for one in inner:
            self._visit(one)

    def _add_tensor(self, tensor: Tensor) -> None:
        if type(tensor) not in (Tensor, nn.Parameter) or not torch_private.has_ordinary_memory(tensor):
            raise Uncapturable(f"it uses a tensor of class {type(tensor).__name__} with no plain memory")
        self.tensors.append(tensor)

    def _add_tree(self, root: nn.Module) -> None:
        self._snapshots.append(Snapshot(root))
        for module in root.modules():
            self._seen[id(module)] = module
            self.modules.append(module)
            kind = type(module)
            if kind.__module__.startswith(_NOT_REPLAYED) or kind is nn.SyncBatchNorm:
                raise Uncapturable(f"a {kind.__name__} is not replayed")
            if any(torch_private.hook_tables(module)) or torch_private.has_global_hooks():
                raise Uncapturable(f"a hook on a {kind.__name__} must run at every call")
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if id(tensor) not in self._seen:
                    self._seen[id(tensor)] = tensor
                    self._add_tensor(tensor)
        for module in root.modules():
            self._visit(type(module))
            for value in torch_private.plain_attributes(module):
                if isinstance(value, Tensor) or callable(value):
                    self._visit(value)
            if _is_own(type(module).__module__):
                self._spaces.append((vars(module), set()))

    def _add_function(self, function: FunctionType) -> Iterable[Any]:
        if not _is_own(function.__globals__.get("__name__", "")):
            return [getattr(function, "__wrapped__", None)]
        self.has_own_code = True
        names = set(_names_in(function.__code__))
        self._names |= names
        self._look_up(function.__globals__, names)
        return [function.__defaults__, function.__kwdefaults__, function.__closure__]

    def _add_object(self, value: Any) -> Iterable[Any]:
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property | classmethod | staticmethod):
            return [value.fget if isinstance(value, property) else value.__func__]
        if callable(value) and hasattr(value, "__self__"):
            return [getattr(value, "__func__", None), value.__self__]
        if isinstance(value, Random | MemberDescriptorType) or not (
            hasattr(value, "__dict__") or callable(value)
        ):
            raise Uncapturable(f"its code reads a {type(value).__name__}, which may change unseen")
        space = getattr(value, "__dict__", {})
        self._spaces.append((space, set()))
        self._sizes.append((space, len(space)))
        return [type(value)]


def are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _is_same(value: Any, known: Any) -> bool:
    return value is known or (type(value) is type(known) and isinstance(known, _CONSTANTS) and value == known)


def _items(container: Any) -> list[Any]:
    if isinstance(container, CellType):
        try:
            return [container.cell_contents]
        except ValueError:  # a variable that has no value yet
            return []
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _has_items(container: Any, known: list[Any]) -> bool:
    items = _items(container)
    return len(items) == len(known) and all(map(_is_same, items, known))


def _places(tensors: Sequence[Tensor]) -> list[tuple[int, bool]]:
    return [(tensor.data_ptr(), tensor.requires_grad) for tensor in tensors]


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _is_own(module_name: str) -> bool:
    return _package(module_name) not in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    """Its strings count too, for the sake of `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant
