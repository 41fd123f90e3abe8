"""Scores a folder of predictions against a data folder."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from fastdil.workflow import runs
from fastdil.workflow.data.alignment import length_mismatch, nearly_equal, report_cuts
from fastdil.workflow.data.folder import DataFolder, split_folder
from fastdil.workflow.data.labels import Labels, canonical, read_prediction
from fastdil.workflow.files import PathLike
from fastdil.workflow.metrics import Scores, Tally, scores_of, tally
from fastdil.workflow.reporting import InputError

DURATION_LIMITS = (60.0, 90.0)  # seconds, as in the MS-TCN++ paper


def evaluate(data: PathLike, predictions: PathLike, **options: Any) -> Scores:
    """The five scores on the test videos. The options are `split` and `background`, by default a run's."""
    return scores_of(list(tally_videos(data, predictions, **options).values()))


def tally_videos(
    data: PathLike,
    predictions: PathLike,
    *,
    split: int | None = None,
    background: Sequence[str] | None = None,
) -> dict[str, Tally]:
    """Each test video's counts. `metrics.scores_of` scores any selection of them."""
    folder = DataFolder(data)
    source = find_predictions(Path(predictions), split)
    ignored = background_indices(folder, source.background if background is None else background)
    tallies, surplus = {}, []
    for video in folder.videos("test", source.split):
        truth = folder.labels(video)
        predicted = matching_prediction(folder, source.folder, video, truth)
        tallies[video] = tally(predicted, truth, ignored)
        surplus.append((video, len(predicted) - len(truth)))
    report_cuts("predictions", surplus)
    return tallies


def by_duration(
    tallies: Mapping[str, Tally], fps: float, limits: Sequence[float] = DURATION_LIMITS
) -> dict[str, list[Tally]]:
    """Groups the videos at `limits` seconds, leaving out empty groups."""
    if not all(0 < value < inf for value in (fps, *limits)):
        raise InputError("--fps and --duration-limit must be above 0")
    groups = {}
    for low, high in pairwise([0, *sorted(set(limits)), inf]):
        name = f">= {low:g} s" if high == inf else f"{low:g} to {high:g} s" if low else f"< {high:g} s"
        if members := [one for one in tallies.values() if low <= one.frames / fps < high]:
            groups[name] = members
    return groups


def background_indices(data: DataFolder, names: Sequence[str] | None) -> list[int]:
    """The classes that Edit and F1 leave out: by default `background`, if there is one."""
    known = [canonical(name) for name in data.classes]
    if names is None:
        names = ["background"] if "background" in known else []
    for name in names:
        if name and canonical(name) not in known:
            raise InputError(f"{data.mapping}: does not list the background class {name!r}")
    return [known.index(canonical(name)) for name in names if name]


class Predictions(NamedTuple):
    folder: Path
    split: int
    background: list[str] | None = None
    of_run: bool = False


def find_predictions(path: Path, split: int | None) -> Predictions:
    """Looks inside a cross-validation and inside a run. The split is by default the run's, or 1."""
    number = 1 if split is None else split
    path = split_folder(path, number) if split_folder(path, number).is_dir() else path
    home = path if runs.is_run(path) else runs.run_of_predictions(path)
    if home is None:
        if not path.is_dir():
            raise InputError(f"{path}: no such folder of predictions")
        return Predictions(path, number)
    run = runs.read_run(home)
    if not (home / runs.SCORES).exists():
        command = "refine" if run.refiner else "train"
        raise InputError(f"{home}: has not finished; continue it with `fastdil {command} --resume`")
    if run.split is None or split not in (None, run.split):
        raise InputError(f"{home}: holds the predictions of split {run.split}, not of split {split}")
    return Predictions(home / runs.PREDICTIONS, run.split, run.background, of_run=True)


def matching_prediction(data: DataFolder, source: Path, video: str, truth: Labels) -> Labels:
    path, with_suffix = source / video, source / f"{video}.txt"
    path = with_suffix if not path.exists() and with_suffix.exists() else path
    predicted = read_prediction(path, data.classes)
    if not nearly_equal(len(predicted), len(truth)):
        remedy = "`predict` on this data folder with --sample-rate {} writes at the labels' rate"
        raise length_mismatch(path, len(predicted), data.labels_path(video), len(truth), remedy)
    return predicted
