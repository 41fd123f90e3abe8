"""The few things that Python code can do without a stand-in noticing."""

import dis
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

# The instructions of Python 3.10 to 3.14 that a trace follows: local work, control flow, containers, and
# what a stand-in notices. Any other is refused, so a later Python costs speed and never a result.
_FOLLOWED = re.compile(
    r"""
    NOP | RESUME | NOT_TAKEN | POP_TOP | PUSH_NULL | COPY | SWAP | DUP_TOP(_TWO)? | ROT_(TWO|THREE|FOUR|N)
    | LOAD_(CONST|SMALL_INT|COMMON_CONSTANT|ASSERTION_ERROR|CLOSURE|FAST_(BORROW|CHECK|AND_CLEAR))
    | (LOAD|STORE|DELETE)_(FAST|DEREF) | MAKE_CELL | COPY_FREE_VARS

    | JUMP_(ABSOLUTE|FORWARD|BACKWARD|BACKWARD_NO_INTERRUPT|IF_(TRUE|FALSE)_OR_POP)
    | POP_JUMP_(FORWARD_|BACKWARD_)?IF_(TRUE|FALSE|NONE|NOT_NONE) | (GET|FOR|POP)_ITER | END_FOR
    | MAKE_FUNCTION | SET_FUNCTION_ATTRIBUTE | PRECALL | KW_NAMES | CALL(_KW|_METHOD|_FUNCTION(_KW|_EX)?)?
    | RETURN_(VALUE|CONST|GENERATOR) | RAISE_VARARGS | RERAISE | INTRINSIC_STOPITERATION_ERROR
    | GEN_START | YIELD_(VALUE|FROM) | GET_YIELD_FROM_ITER | (END_)?SEND | CLEANUP_THROW

    | BUILD_(TUPLE|LIST|SET|MAP|CONST_KEY_MAP|SLICE|STRING) | UNPACK_(SEQUENCE|EX)
    | LIST_(APPEND|EXTEND) | (INTRINSIC_)?LIST_TO_TUPLE | SET_(ADD|UPDATE) | MAP_ADD | DICT_(MERGE|UPDATE)

    | LOAD_(GLOBAL|METHOD|SUPER_ATTR) | (LOAD|STORE|DELETE)_ATTR | (BINARY|STORE|DELETE)_SUBSCR
    | (BINARY|STORE)_SLICE | (BINARY|COMPARE|CONTAINS|IS)_OP | TO_BOOL
    | (BINARY|INPLACE)_(ADD|SUBTRACT|(MATRIX_)?MULTIPLY|(TRUE|FLOOR)_DIVIDE|MODULO|POWER|[LR]SHIFT|AND|X?OR)
    | UNARY_(NOT|INVERT|NEGATIVE) | (INTRINSIC_)?UNARY_POSITIVE
    | FORMAT_(VALUE|SIMPLE|WITH_SPEC) | CONVERT_VALUE
    """,
    re.VERBOSE,
)
_REASONS = {
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "changes a global variable"),
    **dict.fromkeys(("PUSH_EXC_INFO", "SETUP_FINALLY"), "has a try or with block"),
    **dict.fromkeys(("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL"), "has a try or with block"),
    **dict.fromkeys(("MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"), "matches a pattern"),
    "IMPORT_NAME": "imports a module",
    "LOAD_BUILD_CLASS": "defines a class",
}
# From Python 3.13 one instruction may do the work of two.
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_ANSWERED_BY_THE_STAND_IN = ("__class__", "__dict__", "__doc__", "__module__")


@lru_cache(maxsize=1024)
def hidden_effect(code: CodeType) -> str | None:
    """What `code` does that a trace would miss, or None."""
    return _scan(code, code.co_freevars)


class _Step(NamedTuple):
    opname: str
    argval: Any
    is_jump_target: bool


def _steps(code: CodeType) -> list[_Step]:
    """Its instructions, each with one job."""
    steps: list[_Step] = []
    is_target = False
    for step in dis.get_instructions(code):
        is_target |= step.is_jump_target
        if step.opname == "EXTENDED_ARG":  # a jump to a long instruction lands on this prefix
            continue
        if step.opname in _PAIRS:
            steps += map(_Step, _PAIRS[step.opname], step.argval, (is_target, False))
        else:
            name = step.argrepr if step.opname.startswith("CALL_INTRINSIC") else step.opname
            steps.append(_Step(name, step.argval, is_target))
        is_target = False
    return steps


def _scan(code: CodeType, outer_variables: Collection[str]) -> str | None:
    steps = _steps(code)
    for place, step in enumerate(steps):
        if not _FOLLOWED.fullmatch(step.opname):
            return _REASONS.get(step.opname, f"has the instruction {step.opname}, which swap does not know")
        if step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in outer_variables:
            return "changes a nonlocal variable"
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _ANSWERED_BY_THE_STAND_IN:
            return f"reads {step.argval}"
        if _is_identity_test(steps, place) and not _is_plain_identity_test(steps[place - 2 : place + 1]):
            return "compares objects with `is`"
    nested = (_scan(inner, outer_variables) for inner in code.co_consts if isinstance(inner, CodeType))
    return next(filter(None, nested), None)


def _is_identity_test(steps: Sequence[_Step], place: int) -> bool:
    """Whether the author wrote an `is` here. Python 3.14 adds its own around `all`, `any` and `tuple`."""
    return steps[place].opname == "IS_OP" and steps[place - 1].opname != "LOAD_COMMON_CONSTANT"


def _is_plain_identity_test(steps: Sequence[_Step]) -> bool:
    """`... is None` and `attribute is True` can be traced, because traced code gets real Nones and bools."""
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
    passed -= {step.argval for step in steps if step.opname == "STORE_FAST"}
    parameters, attributes, others = set(), set(), False
    for place, step in enumerate(steps):
        if not _is_identity_test(steps, place) and not step.opname.endswith(("_IF_NONE", "_IF_NOT_NONE")):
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
