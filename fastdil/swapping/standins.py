"""What traced code holds instead of tensors and objects. Each use is recorded or refused."""

import operator
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any, NoReturn

import numpy as np
import torch

from fastdil.swapping.program import Node


class Untraceable(Exception):
    """The code does something that a program cannot repeat. The message completes "forward ..."."""


def is_constant(value: Any) -> bool:
    """Whether traced code may hold the value itself, because nothing can change it."""
    kind = type(value)
    if kind is tuple:
        return all(map(is_constant, value))
    return (
        kind in (type(None), type(...), bool, int, float, str, range, torch.Size)
        or kind in (torch.dtype, torch.device, torch.memory_format)
        or issubclass(kind, np.number | np.bool_ | Enum)
    )


def _refusal(what: str) -> Callable[..., Any]:
    def refuse(*_: Any) -> NoReturn:
        raise Untraceable(what)

    return refuse


class Sealed:
    """A value that may only be passed along. Its attributes have names that no model would use."""

    __slots__ = ()
    __array_ufunc__ = None  # numpy's scalars then leave arithmetic to the other operand
    __bool__ = _refusal("branches on an argument")
    __eq__ = __ne__ = __hash__ = _refusal("compares objects")
    __repr__ = __str__ = __format__ = _refusal("formats a value")
    __iter__ = __len__ = __contains__ = __index__ = _refusal("needs a tensor's value or size in Python")
    __setattr__ = __delattr__ = _refusal("changes an object")
    __getattr__ = _refusal("reads an argument")


class Symbol(Sealed):
    """A value that only a real call knows: a tensor, or something computed from one."""

    __slots__ = ("_swap_node", "_swap_recorder")
    __hash__ = Sealed.__hash__
    _swap_node: Node
    _swap_recorder: Any

    def __init__(self, recorder: Any, node: Node) -> None:
        object.__setattr__(self, "_swap_recorder", recorder)
        object.__setattr__(self, "_swap_node", node)

    def __getattr__(self, name: str) -> Any:
        return self._swap_recorder.attribute(self, name)

    def __iter__(self) -> Iterator[Any]:
        return self._swap_recorder.unpack(self)

    def __bool__(self) -> bool:
        return self._swap_recorder.truth(self._swap_node)

    def __len__(self) -> int:
        return self._swap_recorder.length(self._swap_node)


def _record_operator(name: str, reflected: bool = False) -> None:
    function = getattr(operator, f"__{name}__")

    def method(self: Symbol, *others: Any) -> Any:
        return self._swap_recorder.record(name, function, (*others, self) if reflected else (self, *others))

    setattr(Symbol, f"__r{name}__" if reflected else f"__{name}__", method)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    _record_operator(_name)
    _record_operator(_name, reflected=True)
    _record_operator(f"i{_name}")
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "getitem", "setitem"):
    _record_operator(_name)


class StandIn(Sealed):
    """A module, function, class or other object. `source` is its name in the guards."""

    __slots__ = ("_swap_source", "_swap_tracer", "_swap_value")
    _swap_source: str
    _swap_tracer: Any
    _swap_value: Any

    def __init__(self, tracer: Any, value: Any, source: str) -> None:
        object.__setattr__(self, "_swap_tracer", tracer)
        object.__setattr__(self, "_swap_value", value)
        object.__setattr__(self, "_swap_source", source)

    def __getattr__(self, name: str) -> Any:
        return self._swap_tracer.reader.attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._swap_tracer.store(self, name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._swap_tracer.call(self, args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        return self._swap_tracer.reader.special(self, "__iter__")

    def __len__(self) -> int:
        return self._swap_tracer.reader.special(self, "__len__")

    def __getitem__(self, key: Any) -> Any:
        return self._swap_tracer.reader.special(self, "__getitem__", key)

    def __contains__(self, key: Any) -> bool:
        return self._swap_tracer.reader.special(self, "__contains__", key)

    def __bool__(self) -> bool:
        for name in ("__bool__", "__len__"):
            if hasattr(type(self._swap_value), name):
                return bool(self._swap_tracer.reader.special(self, name))
        return True
