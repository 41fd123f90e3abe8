"""Everything that a trace read, as one function that reads it again before each call.

Checking takes a few hundred times less than tracing again. A `Snapshot` cannot do this job: it does not
see arguments, globals or closures, and it holds for one model only.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastdil.swapping.program import Code

# Takes (module, args, kwargs). Returns the program's inputs, or None if the trace does not hold.
Check = Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[Any, ...] | None]


class Guards(Code):
    """Guards follow paths from the module, so they hold for its copies and replicas too."""

    def __init__(self) -> None:
        super().__init__()
        self._conditions: set[str] = set()
        self._dicts: dict[str, str] = {}

    def variable(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def own_dict(self, source: str) -> str:
        """The variable for an object's `__dict__`, which is quicker to read than a module's attributes."""
        if source not in self._dicts:
            self._dicts[source] = self.variable(f"{source}.__dict__")
        return self._dicts[source]

    def require(self, condition: str, *, eager_only: bool = False) -> None:
        """`torch.compile` traces the conditions, and so recompiles when one changes.

        One that it cannot trace is `eager_only`, and is checked once before it compiles.
        """
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.lines.append(f"if {'eager and ' if eager_only else ''}not ({condition}): return None")

    def observe(self, condition: str, holds: bool) -> bool:
        self.require(condition if holds else f"not ({condition})")
        return holds

    def finish(self, inputs: Sequence[str]) -> Check:
        self.lines = [
            f"eager = not {self.name(torch.compiler.is_compiling)}()",
            "try:",
            *(f"    {line}" for line in self.lines),
            f"    return ({''.join(f'{name}, ' for name in inputs)})",
            "except Exception:",
            "    return None",
        ]
        return self.build("check", ["module", "args", "kwargs"])
