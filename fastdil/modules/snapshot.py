"""Tells whether a model has changed, in much less time than it takes to read one."""

from argparse import Namespace
from collections.abc import Iterable
from copy import copy
from dataclasses import is_dataclass
from operator import attrgetter, getitem, is_
from types import SimpleNamespace
from typing import Any
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdil import torch_private
from fastdil.modules.reading import FUNCTIONS

_requires_grad = attrgetter("requires_grad")


class Snapshot:
    """Any tree of modules, as it is now. The values that its tensors hold are no part of it.

    The checks compare whole lists and dicts, which Python does in C. A snapshot keeps alive all
    but the root, so that the root may own it.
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

        hooks = [table for module in modules for table in torch_private.hook_tables(module)]
        hooks += torch_private.GLOBAL_HOOK_TABLES
        members = [table for module in modules for table in torch_private.member_tables(module)]
        self._no_hooks = [table for table in hooks if not table]
        self._no_members = [table for table in members if not table]
        self._parts: list[Any] = [table for table in hooks + members if table]
        self._known_parts = [dict(table) for table in self._parts]

        self._own: list[Any] = list(map(vars, modules))
        self._sizes = list(map(len, self._own))
        values = [value for module in modules for value in torch_private.plain_attributes(module)]
        self._attributes = self._own + _containers(values, set())
        self._known_attributes = list(map(copy, self._attributes))

        # Tensors are compared by identity, since their == compares values.
        places = [
            (holder, key, value)
            for holder in members + self._attributes
            for key, value in (holder.items() if isinstance(holder, dict) else enumerate(holder))
            if isinstance(value, Tensor) and not isinstance(holder, set)
        ]
        self._holders, self._keys, self._tensors = ([place[i] for place in places] for i in range(3))
        self._dense = [tensor for tensor in self._tensors if _has_address(tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._dense))
        self._trainable = list(map(_requires_grad, self._tensors))

    def __reduce__(self) -> Any:
        """A copy would speak of another model, so it is never current: its root is gone at once."""
        return Snapshot, (nn.Module(),)

    def is_current(self) -> bool:
        """All three checks below, and that the same tensors require a gradient."""
        return (
            self.has_same_parts()
            and self.has_same_attributes()
            and self.has_same_addresses()
            and list(map(_requires_grad, self._tensors)) == self._trainable
        )

    def has_same_parts(self) -> bool:
        """The same submodules, classes, methods, hooks and tensor objects, and no new attribute."""
        try:
            return (
                not any(self._no_hooks)
                and type(self._root()) is self._root_kind
                and list(map(type, self._below)) == self._kinds
                and list(map(getattr, self._owners, self._names)) == self._methods
                and list(map(len, self._own)) == self._sizes
                and all(map(is_, map(getitem, self._holders, self._keys), self._tensors))
                and self._parts == self._known_parts
            )
        except (LookupError, RuntimeError):  # a tensor is gone, or has come
            return False

    def has_same_attributes(self) -> bool:
        """Training flags, dropout rates and all other plain values, also inside containers and configs."""
        try:
            return not any(self._no_members) and self._attributes == self._known_attributes
        except (RuntimeError, ValueError):  # a new tensor or array, whose == gives no single answer
            return False

    def has_same_addresses(self) -> bool:
        return list(map(Tensor.data_ptr, self._dense)) == self._addresses


def _containers(values: Iterable[Any], seen: set[int]) -> list[Any]:
    """The dicts, lists and sets among `values`, to any depth. A config object counts as its dict."""
    found = []
    for value in values:
        if isinstance(value, Namespace | SimpleNamespace) or is_dataclass(type(value)):
            value = getattr(value, "__dict__", None)
        if isinstance(value, dict | list | set | tuple) and id(value) not in seen:
            seen.add(id(value))
            found += [] if isinstance(value, tuple) else [value]
            found += _containers(value.values() if isinstance(value, dict) else value, seen)
    return found


def _has_address(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
