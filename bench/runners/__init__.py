"""The ways to run a module: eagerly, compiled, as a CUDA graph or in an inference runtime."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from bench.accuracy import Values

Step = Callable[[], Any]


class Runner:
    def configured(self) -> AbstractContextManager[object]:
        """The process-wide settings that every other method needs."""
        return nullcontext()

    def values(self) -> Values:
        """Of the trial's checked batch, with dropout off."""
        raise NotImplementedError

    def memory(self) -> tuple[int | None, int | None]:
        """A step's peak above its inputs, and what it saves for backward, where torch can tell."""
        return None, None

    def steps(self) -> list[Step]:
        """One for each of the trial's batches."""
        raise NotImplementedError
