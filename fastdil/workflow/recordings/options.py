"""The options of `prepare`. Where the files leave a choice that no option settles, it stops and asks."""

# ruff: noqa: RUF009 (these calls make fields, not defaults)
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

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

Spellings = Literal["merge", "keep"]
WithoutLabels = Literal["drop", "keep"]

DEFAULT_IMAGE_FPS = 4.0

_CROP = r"[0-9]{1,9},[0-9]{1,9}(,[1-9][0-9]{0,8}){2}"


def _option(about: str, default: Any = None, panel: str | None = None, **more: Any) -> Any:
    """A field. `more` may name the `only` kind of recording that it is for.

    For `--help`, it may give a `metavar`, and say how the default is `shown`.
    """
    return field(default=default, metadata={"about": about, "panel": panel, **more})


_video = partial(_option, panel="Videos", only="video")
_table = partial(_option, panel="Tables", only="table")
_any_table = partial(_option, panel="Tables")  # of features or of labels
_labels = partial(_option, panel="Labels")


@dataclass(frozen=True)
class Options:
    """A data folder remembers them all. Those with the name of a field of `Preparation` go there too."""

    fps: float | None = _option(
        "Frames a second to sample at. For rows with no clock and no --row-fps, their own rate.",
        shown=f"videos: {DEFAULT_VIDEO_FPS:g}; tables: their own",
    )
    folds: int = _option("Splits for cross-validation; 1 trains on everything.", 5)
    group_by: str | None = _option(
        "Keeps a subject's recordings in one fold: a column of the labels, "
        r"or a pattern that finds the subject in a file's name, such as 'mouse\d+'."
    )
    image_model: str | None = _video("A transformers model, by name or folder.", shown=DEFAULT_IMAGE_MODEL)
    image_fps: float | None = _video(
        "Pictures a second that the image model sees.", shown=f"{DEFAULT_IMAGE_FPS:g}"
    )
    motion: bool | None = _video("Add features of motion.", shown="on")
    crop: str | None = _video("Use only this part, in pixels from the top left.", metavar="X,Y,WIDTH,HEIGHT")
    row_fps: float | None = _table(
        "The rate of rows that have no time column, so that --fps can resample them."
    )
    time_column: str | None = _table("The column that times the rows; '' for none.", shown="by its name")
    time_unit: TimeUnit | None = _any_table("If the time column's name does not tell it.")
    time_from_start: bool = _table("Count each table's time from its first row.", False)
    decimal: Decimal | None = _any_table("The decimal mark, where 1.000 could mean two things.")
    ignore_columns: Sequence[str] = _table("A column that is no feature, or a pattern with *; repeat it.", ())
    keep_columns: Sequence[str] = _table("A feature that looks like labels or a counter; repeat it.", ())
    differences: bool = _table("Add each column's change from frame to frame.", False)
    poses: Poses | None = _table(
        "relative: distances and speeds of tracked points. position: places too. raw: as they are.",
        shown="relative, where points are recognised",
    )
    identities: bool | None = _table(
        "Give each animal features of its own, for labels that say who does something.",
        shown="on with --subject",
    )
    label_column: Sequence[str] = _labels(
        "The column of labels; repeat it for 0/1 columns of behaviours.", (), shown="by its name"
    )
    id_column: str | None = _labels("The column that names each row's recording.", shown="by its values")
    where: Sequence[str] = _labels(
        "Use only such rows, as of one rater; repeat it.", (), metavar="COLUMN=VALUE"
    )
    label_unit: Literal["s", "ms", "frames"] = _labels("What the numbers for start and end count.", "s")
    subjects: Sequence[str] = _labels("Whose labels to use; repeat it to merge.", ())
    tiers: Sequence[str] = _labels("The ELAN tier to use; repeat it to merge.", ())
    unlabelled: Literal["background", "ignore"] = _labels(
        "Time with no label is a class, or is left out of loss and scores.", "background"
    )
    overlaps: Literal["later", "join"] | None = _labels(
        "The interval that starts later wins, or the two form a class."
    )
    points: Literal["drop", "keep"] | None = _labels("Leave point events out, or give each one frame.")
    spellings: Spellings | None = _labels("Labels such as Walk and walk are one class, or stay apart.")
    cut_outside: bool = _labels("Cut intervals that go past their recording's start or end.", False)
    without_labels: WithoutLabels | None = _labels(
        "Leave recordings with no label out, or keep them as unlabelled time."
    )

    def __post_init__(self) -> None:
        for one in fields(self):
            for kind in (one.type, *get_args(one.type)):
                if get_origin(kind) is Literal and (value := getattr(self, one.name)) is not None:
                    check_choice(flag(one.name), value, get_args(kind), InputError)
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
        for name, other in _ONLY_FOR.items():
            if other != kind and getattr(self, name):
                raise InputError(f"{flag(name)} is for {other}s, which {example} is not")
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
        own = {name: getattr(self, name) for name in SHARED if _ONLY_FOR.get(name) == kind}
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
_ONLY_FOR = {one.name: one.metadata["only"] for one in fields(Options) if "only" in one.metadata}
_LISTS = {one.name for one in fields(Options) if one.default == ()}


def flag(name: str) -> str:
    """An option's name on the command line, where a list is given one item at a time."""
    return "--" + (name.removesuffix("s") if name in _LISTS else name).replace("_", "-")
