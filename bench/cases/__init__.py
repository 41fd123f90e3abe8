"""The cases. Each module here has `cases(suite, settings)`, which yields those it adds to that suite."""

import pkgutil
from fnmatch import fnmatchcase
from importlib import import_module

from bench.case import Case, Probe, Settings


def select(settings: Settings) -> dict[str, Case | Probe]:
    """By label, in the order of running. A case that several suites hold appears once."""
    modules = [import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    found = [
        case for suite in settings.suites for module in modules for case in module.cases(suite, settings)
    ]
    chosen: dict[str, Case | Probe] = {}
    for case in sorted(found, key=lambda case: not case.headline):
        if case.mode in settings.modes and matches(case.label, settings.patterns):
            chosen.setdefault(case.label, case)
    return chosen


def matches(label: str, patterns: tuple[str, ...]) -> bool:
    """Whether a pattern fits the label, or the name that it starts with."""
    return not patterns or any(
        fnmatchcase(text, p) for p in patterns for text in (label.split("/")[0], label)
    )
