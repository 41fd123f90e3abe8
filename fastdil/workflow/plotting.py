"""Draws predictions as timelines, or as the classes that they confuse. Also learning curves."""

import csv
import json
import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fastdil.intervals import runs_of
from fastdil.workflow import metrics, runs
from fastdil.workflow.data.features import map_array
from fastdil.workflow.data.folder import DataFolder, split_folder, splits_in, video_name
from fastdil.workflow.data.labels import PREDICTION_HEADER, Labels, read_prediction
from fastdil.workflow.data.record import Clock, read_record
from fastdil.workflow.evaluation import background_indices, find_predictions, held_splits, matching_prediction
from fastdil.workflow.figures.confusion import MOST_CLASSES, draw_confusion
from fastdil.workflow.figures.learning import History, draw_learning
from fastdil.workflow.figures.style import picture_format, save
from fastdil.workflow.figures.timeline import Bar, Curve, Panel, draw_timelines
from fastdil.workflow.files import PathLike, read_lines, starts_with
from fastdil.workflow.recordings.sources import kind_of, visible_files
from fastdil.workflow.reporting import InputError, log
from fastdil.workflow.results.formats import CSV_HEADER
from fastdil.workflow.results.writer import PROBABILITIES

DEFAULT_VIDEOS = 6
MOST_BARS = 400


def plot(
    data: PathLike,
    predictions: Sequence[PathLike],
    out: PathLike,
    *,
    split: int | None = None,
    videos: Sequence[str] | None = None,
    names: Sequence[str] | None = None,
    fps: float | None = None,
    background: Sequence[str] | None = None,
    start: float | None = None,
    end: float | None = None,
    confidence: bool = False,
    confusion: bool = False,
    learning_curve: bool = False,
) -> Figure:
    """Draws `videos`, by default a split's first test videos, in the format that `out`'s suffix names.

    The first run among `predictions` supplies the default split and background. A cross-validation shows
    each video as the split that held it out labels it. `start` and `end` are seconds, or frames if the rate
    is unknown.
    """
    folder, out = DataFolder(data), Path(out)
    picture_format(out)
    if fps is not None and not 0 < fps < math.inf:
        raise InputError(f"--fps must be above 0, got {fps}")
    if names and len(names) != len(predictions):
        raise InputError(f"got {len(names)} of --name for {len(predictions)} folders of predictions")
    if confusion + learning_curve + (confidence or start is not None or end is not None) > 1:
        raise InputError(
            "choose --confusion, --learning-curve, or timelines with --start, --end and --confidence"
        )
    paths = list(map(Path, predictions))
    captions = names or _distinct_names([path.absolute() for path in paths])
    if learning_curve:
        draw = partial(draw_learning, [_histories(path, split) for path in paths], captions)
        return save(draw, out, "".join(captions))

    splits = _default_splits(folder, paths) if split is None else [split]
    sources = {number: [find_predictions(path, number) for path in paths] for number in splits}
    if background is None:
        background = next((source.background for source in sources[splits[0]] if source.of_run), None)
    folders = {number: [source.folder for source in own] for number, own in sources.items()}
    shown = _choose_videos(folder, folders, videos)

    if confusion:
        draw = partial(draw_confusion, _confusions(folder, shown), captions, folder.classes)
        return save(draw, out, "".join([*folder.classes, *captions]))
    if not videos and len(shown) > DEFAULT_VIDEOS:
        log.warning(f"showing {DEFAULT_VIDEOS} of {len(shown)} videos; choose others with --video")
        shown = dict(islice(shown.items(), DEFAULT_VIDEOS))
    if (bars := len(shown) * (1 + len(predictions) * (1 + confidence))) > MOST_BARS:
        raise InputError(f"a plot holds at most {MOST_BARS} bars, got {bars}; choose fewer videos")
    record, panels = read_record(folder.path), []
    rate = record.preparation.fps if record else None
    for video, own in shown.items():
        rows = _rows(folder, video, own, captions, confidence)
        frames = len(rows[0][1])
        clock = record.clocks.get(video) if record and folder.labels_path(video).exists() else None
        clock = clock or _clock_in_csv(own[0], video, frames) or (Clock(0, rate) if rate else None)
        clock = Clock(clock.start if clock else 0, fps) if fps else clock
        panels.append(Panel(video, rows, clock, _in_view(frames, clock or Clock(0, 1), start, end)))
    if not (visible := [panel for panel in panels if panel.frames]):
        title, rows, clock, _ = panels[0]
        first, last = (clock or Clock(0, 1)).seconds(np.array([0, len(rows[0][1])]))
        extent = f"from {first:.10g} to {last:.10g} {'seconds' if clock else 'frames'}"
        raise InputError(f"nothing lies between --start and --end; {title} runs {extent}")
    if len(visible) < len(panels):
        log.warning(f"left out {len(panels) - len(visible)} videos with nothing between --start and --end")
    draw = partial(draw_timelines, visible, folder.classes, background_indices(folder, background))
    return save(draw, out, "".join([*folder.classes, *captions, *shown]))


def _histories(path: Path, split: int | None) -> list[History]:
    """Those of a run, or of all the seeds and splits in a folder."""
    if not runs.is_run(path):
        members = [runs.seed_folder(path, seed) for seed in runs.seeds_in(path)]
        members += [split_folder(path, number) for number in splits_in(path) if split in (None, number)]
        if not members:
            raise InputError(f"{path}: holds no run, and only a run has a learning curve")
        return [history for member in members for history in _histories(member, split)]
    lines = read_lines(path / runs.LOG)
    try:
        header, *rows = csv.reader(lines)
        columns = dict(zip(header, np.array(rows, float).T, strict=True))
        return [History(columns.pop("epoch"), columns)]
    except (ValueError, KeyError, csv.Error):
        raise InputError(f"{path / runs.LOG}: is not the table of epochs that training writes") from None


def _default_splits(data: DataFolder, paths: Sequence[Path]) -> list[int]:
    """That of a single run among them, or else those of a cross-validation."""
    found = (find_predictions(path, None) for path in paths if not splits_in(path))
    single = [source.split for source in found if source.of_run]
    return single[:1] or next(filter(None, (held_splits(data, path) for path in paths)), [1])


def _choose_videos(
    data: DataFolder, folders: Mapping[int, list[Path]], names: Sequence[str] | None
) -> dict[str, list[Path]]:
    """Given each split's folders of predictions: the videos to draw, each with the folders that hold it."""
    first, held_out = next(iter(folders.values())), dict[str, list[Path]]()
    for split, own in folders.items() if len(folders) > 1 or not names else ():
        held_out = dict.fromkeys(_default_videos(data, split, own[0]), own) | held_out
    if not names:
        return dict(sorted(held_out.items())) if len(folders) > 1 else held_out
    return {
        video: held_out.get(video, first) for video in (_video_named(name, data, first[0]) for name in names)
    }


def _video_named(name: str, data: DataFolder, source: Path) -> str:
    """By its id, or by its file."""
    if data.labels_path(name).exists() or starts_with(source / name, PREDICTION_HEADER):
        return name
    return Path(name).stem if kind_of(Path(name)) else video_name(name)


def _default_videos(data: DataFolder, split: int, source: Path) -> list[str]:
    """The test videos or, if `source` predicts only other recordings, those."""
    predicted = [file.name for file in visible_files(source) if starts_with(file, PREDICTION_HEADER)]
    if predicted and not data.bundle_path("test", split).exists():
        return predicted
    tested = data.videos("test", split)
    return predicted if predicted and set(tested).isdisjoint(map(video_name, predicted)) else tested


def _confusions(data: DataFolder, videos: Mapping[str, list[Path]]) -> list[np.ndarray]:
    if len(data.classes) > MOST_CLASSES:
        raise InputError(f"--confusion draws at most {MOST_CLASSES} classes, got {len(data.classes)}")
    tallies = []
    for video, sources in videos.items():
        truth = data.labels(video)
        tallies.append(
            [metrics.tally(matching_prediction(data, one, video, truth), truth) for one in sources]
        )
    return [metrics.confusion(own, len(data.classes)) for own in zip(*tallies, strict=True)]


def _rows(
    data: DataFolder, video: str, sources: Sequence[Path], captions: Sequence[str], confidence: bool
) -> list[Bar | Curve]:
    is_new = not data.labels_path(video).exists() and (sources[0] / video).exists()
    truth = None if is_new else data.labels(video)
    rows: list[Bar | Curve] = [] if truth is None else [Bar("ground truth", truth)]
    for source, caption in zip(sources, captions, strict=True):
        if truth is None:
            labels = read_prediction(source / video, data.classes)
        else:
            labels = matching_prediction(data, source, video, truth)
        rows.append(Bar(caption, labels))
        if confidence:
            rows.append(Curve("confidence", _confidence(source, video, labels, len(data.classes))))
    return rows


def _confidence(source: Path, video: str, labels: Labels, num_classes: int) -> np.ndarray:
    """The probability of each frame's label or, failing that, its segment's mean."""
    if (path := source / f"{video}{PROBABILITIES}").exists():
        if (probabilities := map_array(path)).shape != (num_classes, len(labels)):
            raise InputError(
                f"{path}: expected the shape {num_classes, len(labels)}, got {probabilities.shape}"
            )
        return probabilities[labels, np.arange(len(labels))]
    starts, ends, _ = runs_of(labels)
    if len(segments := _segments(source / f"{video}.json")) != len(starts):
        segments = _segments(source / f"{video}.csv")
    if len(segments) != len(starts):
        raise InputError(f"{source}: holds no confidence for {video}; `predict --probabilities` writes it")
    return np.repeat(segments[:, 2], ends - starts)


def _clock_in_csv(source: Path, video: str, frames: int) -> Clock | None:
    segments = _segments(source / f"{video}.csv")
    if len(segments) and segments[-1, 1] > segments[0, 0]:
        return Clock(segments[0, 0], frames / (segments[-1, 1] - segments[0, 0]))
    return None


def _segments(path: Path) -> np.ndarray:
    """(N,3) starts, ends and confidences, if `predict` wrote the file."""
    is_csv = path.suffix == ".csv"
    if not starts_with(path, CSV_HEADER if is_csv else "["):
        return np.empty((0, 3))
    lines = read_lines(path)
    try:
        rows = csv.DictReader(lines) if is_csv else json.loads("\n".join(lines))
        return np.array([[float(row[key]) for key in ("start", "end", "confidence")] for row in rows])
    except (ValueError, TypeError, KeyError, csv.Error):  # edited since
        return np.empty((0, 3))


def _in_view(frames: int, clock: Clock, start: float | None, end: float | None) -> range:
    limits = np.array([-math.inf if start is None else start, math.inf if end is None else end])
    return range(*np.nan_to_num(clock.nearest_frames(limits)).clip(0, frames).astype(int))


def _distinct_names(paths: Sequence[Path]) -> list[str]:
    """The fewest trailing components that tell the folders apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return ["/".join(path.parts[-depth:]) for path in paths]
