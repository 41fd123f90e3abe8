"""`run.json`. Every release must open the formats before it, so a new field needs a default."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

import fastdil
from fastdil.workflow.data.alignment import Sampling
from fastdil.workflow.data.record import Preparation, read_preparation
from fastdil.workflow.files import reading_json, write_json
from fastdil.workflow.reporting import InputError
from fastdil.workflow.runs.layout import DESCRIPTION
from fastdil.workflow.runs.refiner_settings import UNRECORDED, RefinerSettings
from fastdil.workflow.runs.settings import Settings

FORMAT = 3


@dataclass(frozen=True)
class Ancestor:
    """A run whose weights reached a later one through `--init`, directly or not."""

    path: str
    sample_rate: int
    already_sampled: str | None
    fingerprints: dict[str, str]  # by training video


@dataclass(frozen=True)
class Run:
    """What `run.json` holds."""

    settings: Settings
    feature_dim: int
    classes: list[str]
    split: int | None = None  # None for an official checkpoint; may be NO_SPLIT
    train_videos: list[str] = field(default_factory=list)
    already_sampled: str | None = None
    refiner: RefinerSettings | None = None
    transposed: bool | None = False  # whether the feature files were (T,D); None if only some were
    background: list[str] | None = None  # as named for the scores
    fingerprints: list[str] = field(default_factory=list)  # of the training videos, from a few values
    validation_videos: list[str] = field(default_factory=list)
    test_videos: list[str] = field(default_factory=list, compare=False)  # as last scored
    started_from: str | None = None  # the run or file that `--init` led to
    preparation: Preparation | None = None  # how `fastdil prepare` made the data
    # Since format 3:
    checksums: dict[str, str] = field(default_factory=dict, compare=False)  # of whole videos, by name
    ancestors: list[Ancestor] = field(default_factory=list, compare=False)
    groups: dict[str, str] = field(default_factory=dict, compare=False)  # that a refiner's folds keep whole
    # The segments that a refiner's folds find in their held-out videos, over the true ones.
    segment_ratio: float | None = field(default=None, compare=False)
    # The bits of the CPU's results depend on the number of threads, so a resumed run keeps these.
    threads: int | None = field(default=None, compare=False)
    fold_threads: int | None = field(default=None, compare=False)

    @property
    def sampling(self) -> Sampling:
        return Sampling.at_rate(self.settings.sample_rate, self.already_sampled)


def check_prepared_alike(folder: Path, run: Run, data: Path) -> None:
    """Features of the same size may still mean other things."""
    if run.preparation and (found := read_preparation(data)) and found != run.preparation:
        ours, theirs = vars(run.preparation), vars(found)
        name = next(one.name for one in fields(found) if one.compare and ours[one.name] != theirs[one.name])
        raise InputError(
            f"{data}: was prepared with {name} {str(theirs[name])[:200]}, but the data of {folder} with "
            f"{str(ours[name])[:200]}; `fastdil predict` treats the recordings themselves the right way"
        )


def read_run(folder: Path) -> Run:
    with reading_json(folder / DESCRIPTION) as stored:
        version, writer = stored.pop("format"), stored.pop("fastdil")
        if version not in range(1, FORMAT + 1):
            raise InputError(
                f"fastdil {writer} wrote format {version!r}, but this release reads {FORMAT}; upgrade fastdil"
            )
        if stored["refiner"]:
            stored["refiner"] = UNRECORDED.get(version, {}) | stored["refiner"]
        stored["settings"] = Settings(**stored["settings"])
        stored["refiner"] = stored["refiner"] and RefinerSettings(**stored["refiner"])
        stored["preparation"] = stored.get("preparation") and Preparation(**stored["preparation"])
        stored["ancestors"] = [Ancestor(**one) for one in stored.get("ancestors", ())]
        run = Run(**stored)
        if not isinstance(run.feature_dim, int) or run.feature_dim < 1:
            raise InputError(f"feature_dim must be an integer of at least 1, got {run.feature_dim!r}")
        if not run.classes or not all(name.split() for name in run.classes):
            raise InputError("classes must list names")
    return run


def write_description(folder: Path, run: Run) -> None:
    stored = {"format": FORMAT, "fastdil": fastdil.__version__, **asdict(run)}
    write_json(folder / DESCRIPTION, stored, durable=True)
