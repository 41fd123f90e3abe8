"""Tells whether a model has changed, in much less time than it takes to read one."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import is_dataclass
from itertools import chain
from operator import attrgetter, is_
from types import SimpleNamespace
from typing import Any
from weakref import ref

import torch.nn.functional as F
from torch import Tensor, nn

from fastdil import torch_private
from fastdil.modules.parts import FUNCTIONS

_requires_grad = attrgetter("requires_grad")


class Snapshot:
    """Records the objects that make up a tree of modules, but not the values in its tensors.

    It refers to the root weakly, so that the root can own its snapshot and still be freed at once.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root, self._root_kind = ref(root), type(root)
        _, *self._below = modules = list(root.modules())
        self._kinds = list(map(type, self._below))
        kinds = {*map(type, modules)}
        methods: list[tuple[Any, str]] = [(F, FUNCTIONS[kind]) for kind in kinds if kind in FUNCTIONS]
        methods += [(kind, name) for kind in kinds for name in torch_private.call_methods(kind)]
        self._owners, self._names = zip(*methods, strict=True)
        self._methods = list(map(getattr, self._owners, self._names))

        tables: list[Any] = [*torch_private.global_hook_tables()]
        for module in modules:
            tables += *torch_private.hook_tables(module), *torch_private.member_tables(module)
        self._empty = [table for table in tables if not table]
        self._dicts: list[Any] = [*map(vars, modules), *filter(None, tables)]
        self._versions = torch_private.dict_versions(self._dicts)
        self._entries = _Contents([table.values() for table in self._dicts])
        plain = [value for module in modules for value in torch_private.plain_attributes(module)]
        self._nested = _Contents(_containers(plain, set()))

        self._tensors = [
            one for one in (*self._entries.items, *self._nested.items) if isinstance(one, Tensor)
        ]
        self._dense = [tensor for tensor in self._tensors if _has_address(tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._dense))
        self._trainable = list(map(_requires_grad, self._tensors))

    def __reduce__(self) -> Any:
        """A copy belongs to another model, so it must never be current. This one's root is freed at once."""
        return Snapshot, (nn.Module(),)

    def is_current(self) -> bool:
        """Both checks below, and that the same tensors require a gradient."""
        return (
            self.has_same_objects()
            and self.has_same_addresses()
            and list(map(_requires_grad, self._tensors)) == self._trainable
        )

    def has_same_objects(self) -> bool:
        """Submodules, classes, methods, hooks, tensors, and plain attributes such as `training` and `p`."""
        versions = torch_private.dict_versions(self._dicts)
        if versions is None or versions != self._versions:
            if not self._entries.are_same():
                return False
            self._versions = versions
        return (
            not any(self._empty)
            and type(self._root()) is self._root_kind
            and list(map(type, self._below)) == self._kinds
            and list(map(getattr, self._owners, self._names)) == self._methods
            and self._nested.are_same()
        )

    def has_same_addresses(self) -> bool:
        return list(map(Tensor.data_ptr, self._dense)) == self._addresses


class _Contents:
    """The items of some collections. Numbers and strings are compared by value, the rest by identity."""

    def __init__(self, collections: list[Any]) -> None:
        self._collections, self._sizes = collections, list(map(len, collections))
        self.items = list(chain.from_iterable(collections))

    def are_same(self) -> bool:
        now = list(chain.from_iterable(self._collections))
        return list(map(len, self._collections)) == self._sizes and (
            all(map(is_, now, self.items)) or all(map(_is_same, now, self.items))
        )


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


def _containers(values: Iterable[Any], seen: set[int]) -> list[Any]:
    """The collections among `values`, to any depth. A config object counts as its dict."""
    found: list[Any] = []
    for value in values:
        if isinstance(value, Namespace | SimpleNamespace) or is_dataclass(type(value)):
            value = getattr(value, "__dict__", None)
        if isinstance(value, dict | list | set | tuple) and not _is_constant(value) and id(value) not in seen:
            seen.add(id(value))
            own: list[Any] = [value.keys(), value.values()] if isinstance(value, dict) else [value]
            found += own + _containers(own[-1], seen)
    return found


def _is_constant(value: Any) -> bool:
    """A tuple of integers cannot change. Each convolution has six, so skipping them saves much time."""
    return type(value) is tuple and all(type(item) is int for item in value)


def _has_address(tensor: Tensor) -> bool:
    """False for a sparse tensor, and for one that a hook kept from a call under `torch.func`."""
    return type(tensor) in (Tensor, nn.Parameter) and torch_private.has_ordinary_memory(tensor)
