"""Scores a folder of predictions against a data folder."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from fastdil.workflow import runs
from fastdil.workflow.data.alignment import length_mismatch, nearly_equal, report_cuts
from fastdil.workflow.data.folder import (
    ALL_SPLITS,
    NO_SPLIT,
    DataFolder,
    split_folder,
    split_number,
    splits_in,
)
from fastdil.workflow.data.labels import Labels, class_key, read_prediction
from fastdil.workflow.data.record import read_record
from fastdil.workflow.files import PathLike, as_stored
from fastdil.workflow.metrics import Scores, Tally, deviations, mean_scores, scores_of, tally
from fastdil.workflow.reporting import InputError, log, quoted

DURATION_LIMITS = (60.0, 90.0)  # seconds, as in the MS-TCN++ paper


class Evaluation(NamedTuple):
    """One folder's results: `tallies[seed][split][video]`, with the seed "" unless it holds several."""

    tallies: dict[str, dict[int, dict[str, Tally]]]
    score: Callable[[Sequence[Tally]], Scores] = scores_of

    def by_seed(self) -> dict[str, Scores]:
        """Each is a mean over its splits."""
        return {
            seed: mean_scores([self.score(list(videos.values())) for videos in splits.values()])
            for seed, splits in self.tallies.items()
        }

    def by_split(self) -> dict[str, Scores]:
        """Each is a mean over its seeds."""
        return {
            f"split_{n}": mean_scores([self.score(list(one[n].values())) for one in self.tallies.values()])
            for n in next(iter(self.tallies.values()))
        }

    def mean(self) -> Scores:
        return mean_scores(self.by_seed().values())

    def deviations(self) -> dict[str, Scores]:
        """Over "seeds" and over "splits", for those of which there are several."""
        groups = {"seeds": self.by_seed(), "splits": self.by_split()}
        return {name: deviations(rows.values()) for name, rows in groups.items() if len(rows) > 1}

    def videos(self) -> list[tuple[str, Tally]]:
        """Each video that has a label, once for each seed."""
        tested = (videos for splits in self.tallies.values() for videos in splits.values())
        return [(video, one) for videos in tested for video, one in videos.items() if one.frames]


def evaluate(data: PathLike, predictions: PathLike, **options: Any) -> Scores:
    """The five scores on the test videos, as a mean if there are several splits or seeds.

    The options are `split`, which may be "all", and `background`. A run supplies their defaults, and
    a cross-validation stands for all its splits.
    """
    return compare(data, [predictions], **options)[0].mean()


def compare(
    data: PathLike,
    folders: Sequence[PathLike],
    *,
    split: int | str | None = None,
    background: Sequence[str] | None = None,
) -> list[Evaluation]:
    """Scores each folder, provided that they agree on the videos and classes that count."""
    dataset, evaluations = DataFolder(data), []
    read_record(dataset.path)  # which refuses a folder that `prepare` has not finished
    given = dataset.splits() if split == ALL_SPLITS else [split_number(split)]
    if NO_SPLIT in given:
        raise InputError("--split none has no test videos to score")
    first_with: dict[str, dict[tuple[int, ...], Path]] = {"--split": {}, "--background": {}}
    for folder in map(Path, folders):
        seeds = [runs.seed_folder(folder, seed) for seed in runs.seeds_in(folder)]
        tallies = {}
        for name, path in ({one.name: one for one in seeds} or {"": folder}).items():
            numbers = (split is None and held_splits(dataset, path)) or given
            sources = [find_predictions(path, number) for number in numbers]
            named = [one.background if background is None else background for one in sources]
            ignored = [background_indices(dataset, names) for names in named]
            for option, values in (("--split", [one.split for one in sources]), ("--background", ignored[0])):
                first_with[option].setdefault(tuple(sorted(values)), path)
                if len(first_with[option]) > 1:
                    one, other = first_with[option].values()
                    raise InputError(f"{one} and {other} differ in {option}, so their scores do not compare")
            tallies[name] = {one.split: _tally(dataset, one, ignored[i]) for i, one in enumerate(sources)}
        evaluations.append(Evaluation(tallies))
    return evaluations


def held_splits(data: DataFolder, folder: Path) -> list[int]:
    """Those of a cross-validation, with a notice if the data has more. Any other folder has none."""
    held = splits_in(folder)
    if held and (lacking := sorted(set(data.splits()) - set(held))):
        log.warning(f"{folder}: lacks split {', '.join(map(str, lacking))} of {data.path}")
    return held


def _tally(data: DataFolder, source: "Predictions", ignored: Sequence[int]) -> dict[str, Tally]:
    tallies, surplus = {}, []
    for video in data.videos("test", source.split):
        truth = data.labels(video)
        predicted = matching_prediction(data, source.folder, video, truth)
        tallies[video] = tally(predicted, truth, ignored)
        surplus.append((video, len(predicted) - len(truth)))
    report_cuts("predictions", surplus)
    return tallies


def by_duration(
    tallies: Sequence[Tally], fps: float, limits: Sequence[float] = DURATION_LIMITS
) -> dict[str, list[Tally]]:
    """Groups the videos at `limits` seconds, leaving out empty groups."""
    if not all(0 < value < inf for value in (fps, *limits)):
        raise InputError("--fps and --duration-limit must be above 0")
    groups = {}
    for low, high in pairwise([0, *sorted(set(limits)), inf]):
        name = f">= {low:g} s" if high == inf else f"{low:g} to {high:g} s" if low else f"< {high:g} s"
        if members := [one for one in tallies if low <= one.duration / fps < high]:
            groups[name] = members
    return groups


def background_indices(data: DataFolder, names: Sequence[str] | None) -> list[int]:
    """The classes that Edit and F1 leave out: by default `background`, if there is one."""
    known = [class_key(name) for name in data.classes]
    if names is None:
        names = ["background"] if "background" in known else []
    for name in names:
        if name and class_key(name) not in known:
            raise InputError(f"{data.mapping}: does not list the background class {quoted(name)}")
    return [known.index(class_key(name)) for name in names if name]


class Predictions(NamedTuple):
    folder: Path
    split: int
    background: list[str] | None = None
    of_run: bool = False


def find_predictions(path: Path, split: int | None) -> Predictions:
    """Looks inside a cross-validation and inside a run. The split is by default the run's, or 1."""
    runs.check_one_seed(path)
    number = 1 if split is None else split
    path = split_folder(path, number) if split_folder(path, number).is_dir() else path
    home = path if runs.is_run(path) else runs.run_of_predictions(path)
    if home is None:
        if not path.is_dir():
            raise InputError(f"{path}: no such folder of predictions")
        if runs.seeds_in(path.parent) and not any(path.glob("[!.]*")):
            raise InputError(f"{path}: has not started; continue with --resume")
        return Predictions(path, number)
    run = runs.read_run(home)
    if not (home / runs.SCORES).exists():
        command = "refine" if run.refiner else "train"
        raise InputError(f"{home}: has not finished; continue it with `fastdil {command} --resume`")
    if not (home / runs.PREDICTIONS).is_dir():
        raise InputError(f"{home}: holds no predictions, as after training with no test videos")
    if run.split is None or split not in (None, run.split):
        raise InputError(f"{home}: holds the predictions of split {run.split}, not of split {split}")
    return Predictions(home / runs.PREDICTIONS, run.split, run.background, of_run=True)


def matching_prediction(data: DataFolder, source: Path, video: str, truth: Labels) -> Labels:
    path, with_suffix = as_stored(source / video), as_stored(source / f"{video}.txt")
    path = with_suffix if not path.exists() and with_suffix.exists() else path
    predicted = read_prediction(path, data.classes)
    if not nearly_equal(len(predicted), len(truth)):
        remedy = "`predict` on this data folder with --sample-rate {} writes at the labels' rate"
        raise length_mismatch(path, len(predicted), data.labels_path(video), len(truth), remedy)
    return predicted
