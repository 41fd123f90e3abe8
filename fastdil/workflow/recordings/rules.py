"""The user's answers to what labels leave open. Where one is needed and missing, `prepare` stops and asks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from fastdil.workflow.reporting import InputError

LabelUnit = Literal["s", "ms", "frames"]
Unlabelled = Literal["background", "ignore"]
Overlaps = Literal["later", "join"]
Points = Literal["drop", "keep"]
WithoutLabels = Literal["drop", "keep"]


@dataclass(frozen=True)
class LabelRules:
    subjects: Sequence[str] = ()
    tiers: Sequence[str] = ()
    unlabelled: Unlabelled = "background"
    overlaps: Overlaps | None = None
    points: Points | None = None
    cut_outside: bool = False


def check_choice(option: str, value: str | None, choices: Any) -> None:
    if value is not None and value not in get_args(choices):
        raise InputError(f"{option} must be one of {', '.join(get_args(choices))}, got {value!r}")
