"""The options of `prepare`. Where the files leave a choice that no option settles, it stops and asks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from fastdil.choices import check_choice
from fastdil.workflow.data.record import TimeUnit
from fastdil.workflow.reporting import InputError

LabelUnit = Literal["s", "ms", "frames"]
Unlabelled = Literal["background", "ignore"]
Overlaps = Literal["later", "join"]
Points = Literal["drop", "keep"]
WithoutLabels = Literal["drop", "keep"]

DEFAULT_IMAGE_FPS = 3.0

_CROP = r"[0-9]{1,9},[0-9]{1,9}(,[1-9][0-9]{0,8}){2}"
_CHOICES = {
    "time_unit": TimeUnit,
    "label_unit": LabelUnit,
    "unlabelled": Unlabelled,
    "overlaps": Overlaps,
    "points": Points,
    "without_labels": WithoutLabels,
}


@dataclass(frozen=True)
class Options:
    fps: float | None = None
    folds: int = 5
    group_by: str | None = None
    image_model: str | None = None
    image_fps: float | None = None
    motion: bool | None = None
    crop: str | None = None
    time_column: str | None = None
    time_unit: TimeUnit | None = None
    time_from_start: bool = False
    ignore_columns: Sequence[str] = ()
    differences: bool = False
    label_column: str | None = None
    label_unit: LabelUnit = "s"
    subjects: Sequence[str] = ()
    tiers: Sequence[str] = ()
    unlabelled: Unlabelled = "background"
    overlaps: Overlaps | None = None
    points: Points | None = None
    cut_outside: bool = False
    without_labels: WithoutLabels | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) is not None:
                check_choice("--" + name.replace("_", "-"), value, get_args(choices), InputError)
        if self.folds < 1:
            raise InputError(f"--folds must be at least 1, got {self.folds}")
        if self.crop is not None and not re.fullmatch(_CROP, str(self.crop).replace(" ", "")):
            raise InputError(
                f"--crop takes X,Y,WIDTH,HEIGHT in pixels, as in 80,0,480,480, got {self.crop!r}"
            )
