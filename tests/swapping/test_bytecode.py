"""Each Python compiles a `forward` differently. With --noconftest, this file needs only pytest."""

import dis
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

# By path, since importing the package would import torch.
bytecode = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "fastdil/swapping/bytecode.py"))


def compiled(body):
    namespace = {}
    exec("def forward(self, x, mask=None):\n " + body.replace("\n", "\n "), namespace)
    return namespace["forward"].__code__


@pytest.mark.parametrize(
    "body",
    [
        "assert all(size > 0 for size in x), f'{x!r:>4} {mask}'",
        "return any(not a for a in x) and tuple(b for b in x) or None",
        "a, b = x\nb, *a = a, b, b\ndel a",
        "x[1:] += +x[0] @ -x // 2 % 3 ** ~x << 1 >> 2 | 1 & x ^ 2 - x / x * 2\ndel x[0]",
        "while 0 < x < 9:\n if x in mask: continue\n elif mask is not None: break\n x -= 1",
        "return [a for a in x], {a: 1 for a in x}, {a for a in x}, {*x}, {**x}, (*x, 1), {'a': x, 'b': x}",
        "return super().forward(*x, a=1, **mask), self.layer(x, a=1)",
        "def inner(a=1, *, b: int = 2):\n yield from x\nself.kept = inner\nreturn lambda: mask",
        "if self.causal is True: raise ValueError(x)",
    ],
)
def test_ordinary_code_hides_nothing(body):
    assert bytecode.hidden_effect(compiled(body)) is None


@pytest.mark.parametrize(
    ("body", "effect"),
    [
        ("global y\ny = x", "changes a global variable"),
        ("with x: pass", "has a try or with block"),
        ("try: x()\nfinally: x()", "has a try or with block"),
        ("match x:\n case [a]: pass", "matches a pattern"),
        ("import sys", "imports a module"),
        ("class Inner: pass", "defines a class"),
        ("return x is mask", "compares objects with `is`"),
        ("return x is all", "compares objects with `is`"),
        ("return all(a is x for a in mask)", "compares objects with `is`"),
        ("return x.__class__", "reads __class__"),
    ],
)
def test_what_a_trace_would_miss_is_named(body, effect):
    assert bytecode.hidden_effect(compiled(body)) == effect


def test_an_instruction_of_a_later_python_is_refused(monkeypatch):
    code = compiled("return 'a later Python'")
    steps = [step._replace(opname="LOAD_NOVELTY") for step in dis.get_instructions(code)]
    monkeypatch.setattr(dis, "get_instructions", lambda _: steps)
    assert "LOAD_NOVELTY" in bytecode.hidden_effect(code)


@pytest.mark.parametrize(
    ("body", "parameters", "others"),
    [
        ("return x * (1 if mask is None else mask)", {"mask"}, False),
        ("return x, mask is None", {"mask"}, False),
        ("y = x; return mask is None", {"mask"}, False),
        ("assert all(a for a in x)", set(), False),
        ("y, mask = x; return mask is None", set(), True),
        ("y = x[0]; return mask * (y is None)", set(), True),
        ("return self.layer((x if self else mask) is None, x, 1, 2) + 1", set(), True),
    ],
)
def test_a_test_for_none_is_traced_to_its_operand(body, parameters, others):
    assert bytecode.identity_tests(compiled(body)) == (parameters, set(), others)
