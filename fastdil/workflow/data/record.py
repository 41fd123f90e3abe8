"""`prepared.json`, the record of how a data folder was made. Runs keep its preparation.

Every later release must read both, so a new field needs a default that means what earlier releases did.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from math import inf
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from fastdil.workflow.files import reading_json, write_json
from fastdil.workflow.reporting import InputError

FORMAT = 2
REVISION = 2
RECORD = "prepared.json"

DEFAULT_IMAGE_MODEL = "facebook/dinov2-small"
DEFAULT_VIDEO_FPS = 15.0

Kind = Literal["video", "table", "array"]
Decimal = Literal["point", "comma"]
Poses = Literal["relative", "position", "raw"]
TimeUnit = Literal["h", "min", "s", "ms", "us", "ns"]


class Clock(NamedTuple):
    """Frame i covers the seconds from `start + i / fps` up to the next frame."""

    start: float
    fps: float
    pauses: tuple[tuple[int, int], ...] = ()  # half-open ranges of frames in which nothing was recorded

    def seconds(self, frames: Any) -> Any:
        return self.start + frames / self.fps

    def nearest_frames(self, seconds: np.ndarray) -> np.ndarray:
        """The first frame whose middle is not before each time."""
        return np.ceil(np.round((seconds - self.start) * self.fps - 0.5, 6))


@dataclass(frozen=True)
class Preparation:
    """How a recording becomes features."""

    kind: Kind
    fps: float | None = None  # of the features; None if nothing told it
    # Videos
    image_model: str | None = None
    # Its first features of a test card, by which the model is known again. They vary a little by device.
    image_model_signature: list[float] = field(default_factory=list, compare=False)
    image_fps: float | None = None  # pictures a second that the image model sees; None for every frame
    motion: bool = False
    crop: list[int] = field(default_factory=list)  # x, y, width and height, in pixels
    picture_size: list[int] = field(default_factory=list)  # the videos' width and height, if they are cropped
    # Tables
    columns: list[str] = field(default_factory=list)  # in the features' order
    ignored_columns: list[str] = field(default_factory=list, compare=False)
    timed: bool = False  # whether a column gave the time
    time_column: str | None = None
    time_unit: TimeUnit | None = field(default=None, compare=False)
    decimal: Decimal | None = field(default=None, compare=False)  # where a table does not show its mark
    time_from_start: bool = False
    row_fps: float | None = None  # of rows that have no time column; None if it is `fps`
    differences: bool = False
    poses: Poses = "raw"  # what tracked points become
    animals: list[list[str]] = field(default_factory=list)  # each one's points, if any were recognised
    identities: bool = False  # whether each animal has features of its own
    # Of the rules for tables. From 2 on, they even out a clock's jitter. A folder keeps its own.
    revision: int = field(default=1, compare=False)
    # The user's spelling of each class whose name in mapping.txt differs from it.
    names: dict[str, str] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            raise InputError(f"unknown kind of recording {self.kind!r}; upgrade fastdil")
        rates = {"--fps": self.fps, "--row-fps": self.row_fps, "--image-fps": self.image_fps}
        for option, rate in rates.items():
            if rate is not None and not 0 < rate < inf:
                raise InputError(f"{option} must be above 0, got {rate}")


@dataclass(frozen=True)
class Record:
    """What `prepared.json` holds."""

    preparation: Preparation
    clocks: dict[str, Clock]  # by recording, where the rate is known
    sources: dict[str, str]  # by recording, a checksum of its file
    folds: dict[str, int]  # by recording, the split that tests it
    checksums: dict[str, str]  # by path, of the files written, so that none that the user edited is replaced
    groups: dict[str, str] = field(default_factory=dict)  # by recording, if `--group-by` was given
    options: dict[str, Any] | None = None  # that `prepare` was given; format 1 lacks them
    # By path, the checksums of files on their way in. While there are any, old and new files may be mixed.
    arriving: dict[str, str] = field(default_factory=dict)


def read_record(data: Path, *, unfinished: bool = False) -> Record | None:
    """None unless `prepare` made the folder. One that it has not finished is refused, unless `unfinished`."""
    path = data / RECORD
    if not path.is_file():
        return None
    with reading_json(path) as fields:
        if (version := fields.pop("format")) not in (1, FORMAT):
            raise InputError(f"has format {version!r}, but this release reads {FORMAT}; upgrade fastdil")
        fields["preparation"] = Preparation(**fields["preparation"])
        fields["clocks"] = {name: _clock(*values) for name, values in fields["clocks"].items()}
        record = Record(**fields)
    if record.arriving and not unfinished:
        raise InputError(f"{data}: `fastdil prepare` has not finished moving its files here; run it again")
    return record


def _clock(start: float, fps: float, pauses: Iterable[tuple[int, int]] = ()) -> Clock:
    return Clock(start, fps, tuple((first, last) for first, last in pauses))


def write_record(data: Path, record: Record) -> None:
    write_json(data / RECORD, {"format": FORMAT, **asdict(record)}, durable=True)


def read_preparation(data: Path) -> Preparation | None:
    return record.preparation if (record := read_record(data)) else None


def read_groups(data: Path) -> dict[str, str]:
    """By recording, the subject that must not be on both sides of a split. Empty if none was named."""
    return record.groups if (record := read_record(data)) else {}


def read_clocks(data: Path) -> dict[str, Clock]:
    return record.clocks if (record := read_record(data)) else {}
