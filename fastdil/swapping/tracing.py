"""Runs a `forward` on stand-ins, to learn what it computes and what that depends on.

The code can reach no real object, so a trace has no side effect, and the guards miss nothing that it read.
"""

import copy
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch.nn.functional as F
from torch import nn

from fastdil.swapping import bytecode
from fastdil.swapping.guards import Guards
from fastdil.swapping.lookups import COMPUTED_WEIGHTS, TENSOR_TYPES, BoundMethod, Reader
from fastdil.swapping.recording import Recorder, operand
from fastdil.swapping.sandbox import sandboxed
from fastdil.swapping.standins import Sealed, StandIn, Symbol, Untraceable, is_constant
from fastdil.torch_private import CHILD_TABLE_NAME, HOOK_TABLE_NAMES, hook_tables, is_tensor_function

_PURE_LIBRARIES = ("math", "itertools")
_TESTS_FOR_NONE = "has an `is None` test, and a call that may return None"
_PADDINGS = (nn.ConstantPad1d, nn.ZeroPad1d, nn.ReplicationPad1d)
_STATELESS_PARTS = (nn.ReLU, nn.LeakyReLU, nn.GELU, nn.Identity, nn.Softmax, *_PADDINGS)
_DROPOUTS: dict[type, Any] = {nn.Dropout: F.dropout, nn.Dropout1d: F.dropout1d, nn.Dropout2d: F.dropout2d}
# torch's modules that a stack can be made of. Its others are called, not traced.
_PARTS = (nn.Conv1d, nn.Sequential, *_DROPOUTS, *_STATELESS_PARTS)
_PRE_HOOKS = HOOK_TABLE_NAMES[1]  # those that run before `forward`
_WEIGHT_HOOKS = {"torch.nn.utils.weight_norm", "torch.nn.utils.prune"}  # where their classes are defined


class Tracer:
    def __init__(self) -> None:
        self.guards = Guards()
        self.recorder = Recorder(self.guards)
        self.reader = Reader(self, self.guards, self.recorder)
        self._identity_tests: set[bytecode.IdentityTests] = set()
        self._may_hold_no_tensor: set[str] = set()  # names of attributes that were set

    def trace(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], blind: bool) -> Any:
        """The result of the class's `forward`. If `blind`, it must not use numbers or objects passed."""

        def argument(source: str, value: Any) -> Any:
            if blind and needs_reading(value):
                self.guards.require(f"type({source}) is {self.guards.name(type(value))}")
                return Sealed()
            return self.reader.read(source, value)

        self.guards.require(f"len(args) == {len(args)} and len(kwargs) == {len(kwargs)}")
        positional = [argument(f"args[{place}]", value) for place, value in enumerate(args)]
        named = {key: argument(f"kwargs[{key!r}]", value) for key, value in kwargs.items()}
        self.recorder.owners.append(module)
        forward = self.reader.member(self.reader.read("module", module), type(module), "forward")
        result = operand(forward(*positional, **named), self.reader.copies)
        self.reader.check_copies_unchanged()
        self._check_identity_tests()
        return result

    def _check_identity_tests(self) -> None:
        """A stand-in cannot notice `is`, so no tested value may be a stand-in for a None or a bool."""
        for tests in self._identity_tests:
            if tests.others and self.recorder.may_be_none:
                raise Untraceable(_TESTS_FOR_NONE)
            if names := tests.attributes & self._may_hold_no_tensor:
                raise Untraceable(f"sets .{min(names)} and tests it with `is`")

    def store(self, holder: StandIn, name: str, value: Any) -> None:
        """A `forward` may keep a tensor on a module, if nothing that it has read depends on that."""
        kind = type(holder._swap_value)
        is_computed_weight = name in COMPUTED_WEIGHTS and name in vars(holder._swap_value)
        if (
            type(value) is not Symbol
            or kind.__setattr__ is not nn.Module.__setattr__
            or hasattr(kind, name)
            or (name in self.reader.names_read and not is_computed_weight)
            or name in ("p", "training")
        ):
            raise Untraceable(f"sets .{name}")
        self.recorder.record("setattr", setattr, (self.recorder.input(holder._swap_source), name, value))
        self.reader.stored[name] = (holder, value)
        if self.recorder.rank(value._swap_node) is None:
            self._may_hold_no_tensor.add(name)

    def call(self, callee: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.reader.check_still_known()
        value = callee._swap_value
        if isinstance(value, nn.Module):
            return self._call_module(callee, args, kwargs)
        if isinstance(value, BoundMethod):
            return value(*args, **kwargs)
        if is_tensor_function(value):
            return self.recorder.record(value.__name__, value, args, kwargs)
        if (
            (value is copy.copy or value is copy.deepcopy)
            and list(map(type, args)) == [Symbol]
            and not kwargs
        ):
            return self.recorder.record(value.__name__, value, args)
        if isinstance(value, FunctionType):
            return self._call_function(callee, args, kwargs)
        if isinstance(value, BuiltinFunctionType | type) and value.__module__ in _PURE_LIBRARIES:
            return value(*args, **kwargs)
        if any(value is part for part in _STATELESS_PARTS) and is_constant((*args, *kwargs.values())):
            made = value(*args, **kwargs)
            return self.reader.read(self.guards.name(made), made)
        raise Untraceable(f"calls {getattr(value, '__name__', type(value).__name__)}")

    def _call_function(self, callee: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        code = callee._swap_value.__code__
        function, tests = sandboxed(self.reader, callee, args), bytecode.identity_tests(code)
        self._identity_tests.add(tests)
        for name, value in (*zip(code.co_varnames[: code.co_argcount], args, strict=False), *kwargs.items()):
            is_tested_symbol = name in tests.parameters and type(value) is Symbol
            if is_tested_symbol and value._swap_node in self.recorder.may_be_none:
                raise Untraceable(_TESTS_FOR_NONE)
        return function(*args, **kwargs)

    def _call_module(self, callee: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, source = callee._swap_value, callee._swap_source
        kind = type(module)
        if kind.__call__ is not nn.Module.__call__:
            raise Untraceable(f"calls a {kind.__name__}, which has its own __call__")
        hooked = self._follow_hooks(callee, args)
        from_torch = kind.__module__.startswith("torch.nn.modules.") and not vars(module)[CHILD_TABLE_NAME]
        if hooked:
            self.reader.unknown_since = f"calls a {kind.__name__} that has hooks"
            if not (from_torch or isinstance(module, nn.Conv1d)):  # it might return anything
                self.reader.check_still_known()
        elif kind in _PARTS or not from_torch or not _is_torchs(callee.forward):
            return self._enter(callee, args, kwargs)
        result = self.recorder.record(kind.__name__, _call, (self.recorder.input(source), *args), kwargs)
        if hooked:
            self.recorder.may_be_none.add(result._swap_node)
        return result

    def _follow_hooks(self, callee: StandIn, args: tuple[Any, ...]) -> bool:
        """Traces torch's hooks that compute a convolution's weight. Returns whether there are others."""
        own, tables = self.guards.own_dict(callee._swap_source), hook_tables(callee._swap_value)
        present = dict(zip(HOOK_TABLE_NAMES, tables, strict=True))
        homes = {type(hook).__module__ for hook in present[_PRE_HOOKS].values()}
        if follows := isinstance(callee._swap_value, nn.Conv1d) and homes and homes <= _WEIGHT_HOOKS:
            del present[_PRE_HOOKS]
        if self.guards.observe(" or ".join(f"{own}[{name!r}]" for name in present), any(present.values())):
            return True
        for hook in self.reader.attribute(callee, _PRE_HOOKS).values() if follows else ():
            self.reader.special(hook, "__call__", callee, args)
        return False

    def _enter(self, callee: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, source, forward = callee._swap_value, callee._swap_source, callee.forward
        if type(module) in _DROPOUTS and _is_torchs(forward) and len(args) == 1:
            # The rate is an input, so neither train() nor a schedule for it needs a new trace.
            rate = self.recorder.input(self.guards.variable(f"{source}.p if {source}.training else 0.0"))
            function = _DROPOUTS[type(module)]
            return self.recorder.record(function.__name__, function, (args[0], rate, True, callee.inplace))
        self.recorder.owners.append(module)
        result = forward(*args, **kwargs)
        self.recorder.owners.pop()
        return result


def needs_reading(argument: Any) -> bool:
    """Whether a trace that uses the argument holds for its present value only."""
    return argument is not None and type(argument) not in (bool, *TENSOR_TYPES)


def _is_torchs(method: Any) -> bool:
    if type(method) is not StandIn or not isinstance(method._swap_value, BoundMethod):
        return False
    function: Any = method._swap_value.func
    return function._swap_value.__globals__.get("__name__", "").startswith("torch.nn.")


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)
