"""`prepared.json`, the record of how a data folder was made. Runs keep its preparation.

Every later release must read both: add fields only with defaults.
"""

import json
from dataclasses import asdict, dataclass, field
from math import inf
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from fastdil.workflow.files import read_lines, write_json
from fastdil.workflow.reporting import InputError

FORMAT = 1
RECORD = "prepared.json"

DEFAULT_IMAGE_MODEL = "facebook/dinov2-small"
DEFAULT_VIDEO_FPS = 15.0

Kind = Literal["video", "table", "array"]
TimeUnit = Literal["min", "s", "ms", "us", "ns"]


class Clock(NamedTuple):
    """Frame i covers the seconds from `start + i / fps` up to the next frame."""

    start: float
    fps: float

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
    # Tables
    columns: list[str] = field(default_factory=list)  # in the features' order
    ignored_columns: list[str] = field(default_factory=list, compare=False)
    timed: bool = False  # whether a column gave the time
    time_column: str | None = None
    time_unit: TimeUnit | None = None
    time_from_start: bool = False
    differences: bool = False
    # The user's spelling of each class whose name in mapping.txt differs from it.
    names: dict[str, str] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            raise InputError(f"unknown kind of recording {self.kind!r}; upgrade fastdil")
        if self.fps is not None and not 0 < self.fps < inf:
            raise InputError(f"--fps must be above 0, got {self.fps}")


@dataclass(frozen=True)
class Record:
    """What `prepared.json` holds."""

    preparation: Preparation
    clocks: dict[str, Clock]  # by recording, where the rate is known
    sources: dict[str, str]  # by recording, a checksum of its file
    folds: dict[str, int]  # by recording, the split that tests it
    checksums: dict[str, str]  # by path, of the files written, so that none that the user edited is replaced


def read_record(data: Path) -> Record | None:
    """None unless `prepare` made the folder."""
    path = data / RECORD
    if not path.is_file():
        return None
    text = "\n".join(read_lines(path))
    try:
        fields = json.loads(text)
        if (version := fields.pop("format")) != FORMAT:
            raise InputError(f"has format {version!r}, but this release reads {FORMAT}; upgrade fastdil")
        fields["preparation"] = Preparation(**fields["preparation"])
        fields["clocks"] = {name: Clock(*pair) for name, pair in fields["clocks"].items()}
        return Record(**fields)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path}: damaged ({type(error).__name__}: {error})") from None


def write_record(data: Path, record: Record) -> None:
    write_json(data / RECORD, {"format": FORMAT, **asdict(record)})


def read_preparation(data: Path) -> Preparation | None:
    return record.preparation if (record := read_record(data)) else None


def read_clocks(data: Path) -> dict[str, Clock]:
    return record.clocks if (record := read_record(data)) else {}
