"""The files of a run, and the folders that hold the runs of several splits and seeds."""

import re
from pathlib import Path

from fastdil.workflow.data.folder import split_folder
from fastdil.workflow.reporting import InputError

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
