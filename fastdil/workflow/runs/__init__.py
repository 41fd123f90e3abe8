"""The run folder. Every release must open the formats before it, so a new field needs a default."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

import fastdil
from fastdil.workflow.data.alignment import Sampling
from fastdil.workflow.data.folder import is_file_name, split_folder
from fastdil.workflow.data.record import Preparation, read_preparation
from fastdil.workflow.files import PARTIAL_FILES, read_lines, write_json
from fastdil.workflow.reporting import InputError
from fastdil.workflow.runs.refiner_settings import IN_FORMAT_1, RefinerSettings
from fastdil.workflow.runs.settings import Schedule, Settings, option

FORMAT = 2

DESCRIPTION = "run.json"
CHECKPOINT = "checkpoint.pt"  # of the model that this run trains
BACKBONE = "backbone.pt"  # in a refined run, the frozen weights
FOLDS = "folds"  # in a refined run, the backbones whose errors the refiner learns from
LOG = "log.csv"
PREDICTIONS = "predictions"
SCORES = "scores.json"  # beside the runs of several splits or seeds, it holds theirs by folder, and MEAN

LOCK = ".lock"

MEAN = "mean"
DEVIATION = "deviation"

AnySchedule = TypeVar("AnySchedule", bound=Schedule)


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
    fingerprints: list[str] = field(default_factory=list)  # of the training videos
    validation_videos: list[str] = field(default_factory=list)
    test_videos: list[str] = field(default_factory=list, compare=False)  # as last scored
    started_from: str | None = None  # the run or file that `--init` led to
    preparation: Preparation | None = None  # how `fastdil prepare` made the data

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


def is_run(folder: Path) -> bool:
    return (folder / DESCRIPTION).is_file()


def run_of_predictions(folder: Path) -> Path | None:
    """The run whose own predictions `folder` holds, if any."""
    folder = folder.resolve()
    return folder.parent if folder.name == PREDICTIONS and is_run(folder.parent) else None


def seed_folder(parent: Path, seed: int) -> Path:
    return parent / f"seed_{seed}"


def seeds_in(folder: Path) -> list[int]:
    """The seeds whose runs or cross-validations `folder` holds, if it holds several."""
    matches = (
        re.fullmatch(r"seed_(0|[1-9][0-9]*)", one.name) for one in folder.glob("seed_*") if one.is_dir()
    )
    return [] if is_run(folder) else sorted(int(match[1]) for match in matches if match)


def check_one_seed(folder: Path) -> None:
    if seeds := seeds_in(folder):
        raise InputError(f"{folder}: holds several seeds; pass one, such as {seed_folder(folder, seeds[0])}")


def find_run(folder: Path, split: int | None, seed: int | None = None) -> Path:
    """The run in `folder`, or the one for `split` and `seed` if `folder` holds several."""
    if seed is not None and seed in seeds_in(folder):
        folder = seed_folder(folder, seed)
    check_one_seed(folder)
    for candidate in (folder, split_folder(folder, 1 if split is None else split)):
        if is_run(candidate):
            return candidate
    raise InputError(f"{folder}: not a run folder, as neither it nor {candidate.name} holds a {DESCRIPTION}")


def read_run(folder: Path) -> Run:
    path = folder / DESCRIPTION
    text = "\n".join(read_lines(path))
    try:
        stored = json.loads(text)
        version, writer = stored.pop("format"), stored.pop("fastdil")
        if version not in (1, FORMAT):
            raise InputError(
                f"fastdil {writer} wrote format {version!r}, but this release reads {FORMAT}; upgrade fastdil"
            )
        if version == 1 and stored["refiner"]:
            stored["refiner"] = IN_FORMAT_1 | stored["refiner"]
        stored["settings"] = Settings(**stored["settings"])
        stored["refiner"] = stored["refiner"] and RefinerSettings(**stored["refiner"])
        stored["preparation"] = stored.get("preparation") and Preparation(**stored["preparation"])
        run = Run(**stored)
        if not isinstance(run.feature_dim, int) or run.feature_dim < 1:
            raise InputError(f"feature_dim must be an integer of at least 1, got {run.feature_dim!r}")
        if not run.classes or not all(name.split() for name in run.classes):
            raise InputError("classes must list names")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path}: damaged ({type(error).__name__}: {error})") from None
    return run


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other writers out. The operating system releases the lock if this process is killed."""
    from filelock import FileLock, Timeout  # slow to import, and readers need none

    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"{folder}: another process is training here; wait for it to end, or stop it"
        ) from None
    with held:
        yield


def claim(folder: Path) -> None:
    """Takes a locked folder for a new run, unless it has been filled since it was checked."""
    if not is_run(folder):
        check_free(folder)
    try:
        (folder / DESCRIPTION).touch(exist_ok=False)
    except FileExistsError:
        raise InputError(f"{folder}: another run has started here meanwhile; choose another --out") from None


def write_run(folder: Path, run: Run) -> None:
    """Starts or continues a run. Until it finishes, it has no scores and no predictions.

    A mean over splits or seeds that includes it goes too, as that would describe its earlier weights.
    """
    earlier = read_run(folder).test_videos if (folder / DESCRIPTION).stat().st_size else []
    predictions = [folder / PREDICTIONS / name for name in earlier + run.test_videos if is_file_name(name)]
    for stale in [*_means_over(folder), folder / SCORES, *predictions, *folder.rglob(PARTIAL_FILES)]:
        stale.unlink(missing_ok=True)
    with suppress(OSError):  # absent, or it holds the user's own files
        (folder / PREDICTIONS).rmdir()
    stored = {"format": FORMAT, "fastdil": fastdil.__version__, **asdict(run)}
    write_json(folder / DESCRIPTION, stored, durable=True)


def _means_over(folder: Path) -> list[Path]:
    """The scores of the groups that count this run. If `folder` is a link, it has two parents."""
    found = []
    for run in (folder.absolute(), folder.resolve()):
        for member in [run, run.parent] if run.name.startswith("split_") else [run]:
            with suppress(OSError, ValueError):  # absent, or someone else's file
                scores = json.loads((member.parent / SCORES).read_bytes())
                if isinstance(scores, dict) and {member.name, MEAN} <= scores.keys():
                    found.append(member.parent / SCORES)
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
