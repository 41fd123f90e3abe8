"""The few things that Python code can do without a stand-in noticing."""

import dis
from collections.abc import Collection, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

_REFUSED = {
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "changes a global variable"),
    **dict.fromkeys(("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"), "has a try or with block"),
    **dict.fromkeys(("MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"), "matches a pattern"),
    "IMPORT_NAME": "imports a module",
}
_ANSWERED_BY_THE_STAND_IN = ("__class__", "__dict__", "__doc__", "__module__")


@lru_cache(maxsize=1024)
def hidden_effect(code: CodeType) -> str | None:
    """What `code` does that a trace would miss, or None."""
    return _scan(code, code.co_freevars)


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _scan(code: CodeType, outer_variables: Collection[str]) -> str | None:
    steps = _steps(code)
    for place, step in enumerate(steps):
        if step.opname in _REFUSED:
            return _REFUSED[step.opname]
        if step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in outer_variables:
            return "changes a nonlocal variable"
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _ANSWERED_BY_THE_STAND_IN:
            return f"reads {step.argval}"
        if step.opname == "IS_OP" and not _is_plain_identity_test(steps[place - 2 : place + 1]):
            return "compares objects with `is`"
    nested = (_scan(inner, outer_variables) for inner in code.co_consts if isinstance(inner, CodeType))
    return next(filter(None, nested), None)


def _is_plain_identity_test(steps: Sequence[dis.Instruction]) -> bool:
    """`... is None`, or `attribute is True`: no stand-in hides the one, nor an attribute the other."""
    left, right, test = steps
    if right.opname != "LOAD_CONST" or test.is_jump_target:
        return False
    return right.argval is None or (left.opname == "LOAD_ATTR" and not right.is_jump_target)


class IdentityTests(NamedTuple):
    """What a function compares by `is`. A `Symbol` is never None there, whatever its value will be."""

    parameters: frozenset[str]  # those that still hold what was passed
    attributes: frozenset[str]
    others: bool


@lru_cache(maxsize=1024)
def identity_tests(code: CodeType) -> IdentityTests:
    steps = _steps(code)
    passed = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    for step in steps:
        if step.opname.startswith("STORE_FAST"):
            passed.difference_update(step.argval if type(step.argval) is tuple else [step.argval])
    parameters, attributes, others = set(), set(), False
    for place, step in enumerate(steps):
        if step.opname != "IS_OP" and not step.opname.endswith(("_IF_NONE", "_IF_NOT_NONE")):
            continue
        load, *rest = steps[place - (2 if step.opname == "IS_OP" else 1) : place + 1]
        if any(later.is_jump_target for later in rest):  # the operand may come from elsewhere
            others = True
        elif load.opname == "LOAD_ATTR":
            attributes.add(load.argval)
        elif load.opname.startswith("LOAD_FAST") and load.argval in passed:
            parameters.add(load.argval)
        else:
            others |= load.opname != "LOAD_GLOBAL"
    for inner in (identity_tests(inner) for inner in code.co_consts if isinstance(inner, CodeType)):
        attributes |= inner.attributes
        others |= inner.others or bool(inner.parameters)
    return IdentityTests(frozenset(parameters), frozenset(attributes), others)


def unpacked_count(frame: FrameType) -> int | None:
    """How many names the frame is assigning to, if it is at `a, b, c = ...`."""
    step = next(step for step in dis.get_instructions(frame.f_code) if step.offset >= frame.f_lasti)
    return step.argval if step.opname == "UNPACK_SEQUENCE" else None
