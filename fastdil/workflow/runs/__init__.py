"""The run folder. Every release must open the formats before it, so a new field needs a default."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import fastdil
from fastdil.workflow.data.alignment import Sampling
from fastdil.workflow.data.folder import split_folder
from fastdil.workflow.files import PARTIAL_FILES, read_lines, write_json
from fastdil.workflow.reporting import InputError
from fastdil.workflow.runs.refiner_settings import IN_FORMAT_1, RefinerSettings
from fastdil.workflow.runs.settings import Schedule, Settings, option

FORMAT = 2

DESCRIPTION = "run.json"
CHECKPOINT = "checkpoint.pt"  # of the model that this run trains
BACKBONE = "backbone.pt"  # in a refined run, the frozen weights
FOLDS = "folds"  # in a refined run, the predictions that the refiner learns from
LOG = "log.csv"
PREDICTIONS = "predictions"
SCORES = "scores.json"  # beside the runs of a cross-validation, it holds theirs by folder, and MEAN

MEAN = "mean"

AnySchedule = TypeVar("AnySchedule", bound=Schedule)


@dataclass(frozen=True)
class Run:
    """What `run.json` holds."""

    settings: Settings
    feature_dim: int
    classes: list[str]
    split: int | None = None  # None for an official checkpoint
    train_videos: list[str] = field(default_factory=list)
    already_sampled: str | None = None
    refiner: RefinerSettings | None = None
    transposed: bool | None = False  # whether the feature files were (T,D); None if only some were
    background: list[str] | None = None  # as named for the scores
    fingerprints: list[str] = field(default_factory=list)  # of the training videos

    @property
    def sampling(self) -> Sampling:
        return Sampling.at_rate(self.settings.sample_rate, self.already_sampled)


def is_run(folder: Path) -> bool:
    return (folder / DESCRIPTION).is_file()


def run_of_predictions(folder: Path) -> Path | None:
    """The run whose own predictions `folder` holds, if any."""
    folder = folder.resolve()
    return folder.parent if folder.name == PREDICTIONS and is_run(folder.parent) else None


def find_run(folder: Path, split: int | None) -> Path:
    """The run in `folder`, or the one for `split` if `folder` holds a cross-validation."""
    for candidate in (folder, split_folder(folder, 1 if split is None else split)):
        if is_run(candidate):
            return candidate
    raise InputError(f"{folder}: not a run folder, as neither it nor {candidate.name} holds a {DESCRIPTION}")


def read_run(folder: Path) -> Run:
    path = folder / DESCRIPTION
    text = "\n".join(read_lines(path))
    try:
        fields = json.loads(text)
        version, writer = fields.pop("format"), fields.pop("fastdil")
        if version not in (1, FORMAT):
            raise InputError(
                f"fastdil {writer} wrote format {version!r}, but this release reads {FORMAT}; upgrade fastdil"
            )
        if version == 1 and fields["refiner"]:
            fields["refiner"] = IN_FORMAT_1 | fields["refiner"]
        fields["settings"] = Settings(**fields["settings"])
        fields["refiner"] = fields["refiner"] and RefinerSettings(**fields["refiner"])
        run = Run(**fields)
        if not isinstance(run.feature_dim, int) or run.feature_dim < 1:
            raise InputError(f"feature_dim must be an integer of at least 1, got {run.feature_dim!r}")
        if not run.classes or any(name.split() != [name] for name in run.classes):
            raise InputError("classes must list names that hold no space")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path}: damaged ({type(error).__name__}: {error})") from None
    return run


def claim(folder: Path) -> None:
    """Takes a free folder for a new run. Of several processes that try, only one succeeds."""
    folder.mkdir(parents=True, exist_ok=True)
    if not is_run(folder):
        check_free(folder)
    try:
        (folder / DESCRIPTION).touch(exist_ok=False)
    except FileExistsError:
        raise InputError(f"{folder}: another run has started here meanwhile; choose another --out") from None


def write_run(folder: Path, run: Run) -> None:
    """Starts or continues a run. Until it finishes, it has no scores and no predictions.

    The mean of a cross-validation that includes it goes too, as that would describe its earlier weights.
    """
    for stale in [*_means_over(folder), folder / SCORES, *folder.glob(PARTIAL_FILES)]:
        stale.unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(folder / PREDICTIONS)
    fields = {"format": FORMAT, "fastdil": fastdil.__version__, **asdict(run)}
    write_json(folder / DESCRIPTION, fields, durable=True)


def _means_over(folder: Path) -> list[Path]:
    """The scores of the cross-validations that count this run. If `folder` is a link, it has two parents."""
    found = []
    for run in (folder.absolute(), folder.resolve()):
        with suppress(OSError, ValueError):  # absent, or someone else's file
            scores = json.loads((run.parent / SCORES).read_bytes())
            if isinstance(scores, dict) and {run.name, MEAN} <= scores.keys():
                found.append(run.parent / SCORES)
    return found


def earlier_run(folder: Path, resume: bool) -> Run | None:
    """The run to continue in `folder`, or None if the folder is free for a new one."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if resume and (folder / DESCRIPTION).stat().st_size == 0:  # killed just after `claim`
            (folder / DESCRIPTION).unlink()
    if is_run(folder):
        if not resume:
            raise InputError(
                f"{folder}: a run exists here; continue it with --resume, or choose another --out"
            )
        return read_run(folder)
    if any(map(is_run, folder.glob("split_*"))):
        raise InputError(
            f"{folder}: holds a cross-validation; continue it with --split all --resume, "
            "or choose another --out"
        )
    check_free(folder)
    return None


def check_free(folder: Path, *allowed: str) -> None:
    """A new run may share its folder only with hidden files and `allowed` ones."""
    if folder.is_file() or any(p.name not in allowed for p in folder.glob("[!.]*")):
        raise InputError(f"{folder}: exists and is neither empty nor a run; choose another --out")


def continued(folder: Path, stored: AnySchedule, options: Mapping[str, Any]) -> AnySchedule:
    """A resumed run keeps its settings. Only the number of epochs may change."""
    for name, value in options.items():
        if name != "epochs" and value != getattr(stored, name, value):
            raise InputError(
                f"{folder}: was started with {option(name)} {getattr(stored, name)}, "
                f"so it cannot resume with {value}"
            )
    return replace(stored, **options)
