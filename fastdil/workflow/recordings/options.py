"""The options of `prepare`. Where the files leave a choice that no option settles, it stops and asks."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, get_args

from fastdil.choices import check_choice
from fastdil.workflow.data.record import (
    DEFAULT_IMAGE_MODEL,
    DEFAULT_VIDEO_FPS,
    REVISION,
    Decimal,
    Kind,
    Poses,
    Preparation,
    TimeUnit,
)
from fastdil.workflow.reporting import InputError

LabelUnit = Literal["s", "ms", "frames"]
Unlabelled = Literal["background", "ignore"]
Overlaps = Literal["later", "join"]
Spellings = Literal["merge", "keep"]
Points = Literal["drop", "keep"]
WithoutLabels = Literal["drop", "keep"]

DEFAULT_IMAGE_FPS = 4.0

_CROP = r"[0-9]{1,9},[0-9]{1,9}(,[1-9][0-9]{0,8}){2}"
_CHOICES = {
    "time_unit": TimeUnit,
    "decimal": Decimal,
    "poses": Poses,
    "label_unit": LabelUnit,
    "unlabelled": Unlabelled,
    "overlaps": Overlaps,
    "points": Points,
    "spellings": Spellings,
    "without_labels": WithoutLabels,
}
# The options that apply to one kind of recording only.
_ONLY_FOR: dict[Kind, tuple[str, ...]] = {
    "video": ("image_model", "image_fps", "motion", "crop"),
    "table": (
        "row_fps",
        "time_column",
        "time_from_start",
        "ignore_columns",
        "keep_columns",
        "differences",
        "poses",
        "identities",
    ),
}
_LISTS = ("ignore_columns", "keep_columns", "label_column", "where", "subjects", "tiers")


@dataclass(frozen=True)
class Options:
    """A data folder remembers them all. Those with the name of a field of `Preparation` go there too."""

    fps: float | None = None
    folds: int = 5
    group_by: str | None = None
    image_model: str | None = None
    image_fps: float | None = None
    motion: bool | None = None
    crop: str | None = None
    row_fps: float | None = None
    time_column: str | None = None
    time_unit: TimeUnit | None = None
    time_from_start: bool = False
    decimal: Decimal | None = None
    ignore_columns: Sequence[str] = ()
    keep_columns: Sequence[str] = ()
    differences: bool = False
    poses: Poses | None = None
    identities: bool | None = None
    label_column: Sequence[str] = ()
    id_column: str | None = None
    where: Sequence[str] = ()
    label_unit: LabelUnit = "s"
    subjects: Sequence[str] = ()
    tiers: Sequence[str] = ()
    unlabelled: Unlabelled = "background"
    overlaps: Overlaps | None = None
    points: Points | None = None
    spellings: Spellings | None = None
    cut_outside: bool = False
    without_labels: WithoutLabels | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) is not None:
                check_choice(flag(name), value, get_args(choices), InputError)
        if self.folds < 1:
            raise InputError(f"--folds must be at least 1, got {self.folds}")
        if self.crop is not None and not re.fullmatch(_CROP, str(self.crop).replace(" ", "")):
            raise InputError(
                f"--crop takes X,Y,WIDTH,HEIGHT in pixels, as in 80,0,480,480, got {self.crop!r}"
            )
        if wrong := [condition for condition in self.where if "=" not in condition]:
            raise InputError(f"--where takes COLUMN=VALUE, got {wrong[0]!r}")

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Options":
        """One name stands for a list of one, and '' for the empty list."""
        lists = {
            name: [one] if isinstance(one := values[name], str) else one for name in values.keys() & _LISTS
        }
        for name, items in lists.items():
            lists[name] = tuple(item for item in items if item or name == "subjects")
        return cls(**{**values, **lists})

    def for_kind(self, kind: Kind, example: Path, *, is_new: bool) -> "Options":
        """Fills in the defaults for this kind of recording, and refuses the options of another."""
        for other, names in _ONLY_FOR.items():
            if other != kind and (given := [name for name in names if getattr(self, name)]):
                raise InputError(f"{flag(given[0])} is for {other}s, which {example} is not")
        if kind != "video":
            return self
        model = os.fspath(self.image_model or DEFAULT_IMAGE_MODEL)
        # A run may be used from any other directory.
        model = str(Path(model).resolve()) if Path(model).is_dir() else model
        usual: dict[str, Any] = {"fps": DEFAULT_VIDEO_FPS, "image_fps": DEFAULT_IMAGE_FPS, "motion": True}
        absent = {name: value for name, value in usual.items() if is_new and getattr(self, name) is None}
        return replace(self, image_model=model, **absent)

    def preparation(self, kind: Kind, label_columns: Sequence[str], revision: int = REVISION) -> Preparation:
        """As far as the options tell it. The first table adds the columns and the rate."""
        own = {name: getattr(self, name) for name in _ONLY_FOR.get(kind, ()) if name in SHARED}
        if kind == "video":
            own["crop"] = list(map(int, self.crop.split(","))) if self.crop else []
        if kind == "table":
            ignored = list(dict.fromkeys([*self.ignore_columns, *self.label_column, *label_columns]))
            own |= {"time_unit": self.time_unit, "decimal": self.decimal, "ignored_columns": ignored}
            # The labels of one subject cannot be learnt from features in which the animals are alike.
            identities = bool(self.subjects) if self.identities is None else self.identities
            own |= {"poses": self.poses or "raw", "identities": identities}
        return Preparation(kind, self.fps, revision=revision, **own)


SHARED = {one.name for one in fields(Options)} & {one.name for one in fields(Preparation)}


def flag(name: str) -> str:
    """An option's name on the command line, where a list is given one item at a time."""
    return "--" + (name.removesuffix("s") if name in _LISTS else name).replace("_", "-")
