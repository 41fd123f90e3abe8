"""Writes the standard prediction files."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fastdil.intervals import runs_of
from fastdil.workflow import runs
from fastdil.workflow.data.alignment import Sampling, find_already_sampled, official_sample_rate
from fastdil.workflow.data.features import FeatureFile, map_array, orient
from fastdil.workflow.data.folder import DataFolder, is_file_name
from fastdil.workflow.data.labels import PREDICTION_HEADER, check_same_classes, read_mapping, write_prediction
from fastdil.workflow.files import PathLike, read_lines, write_json
from fastdil.workflow.reporting import InputError, log
from fastdil.workflow.runs.processes import choose_device
from fastdil.workflow.segmenter import Segmentation, load_official, load_run

_SEGMENTS_HEADER = '[\n {\n  "start": 0,'  # how `write_json` begins any `describe_segments`


def predict(
    model: PathLike,
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    split: int | None = None,
    sample_rate: int | None = None,
    mapping: PathLike | None = None,
    segments: bool = False,
    device: str = "auto",
) -> list[Path]:
    """Labels `.npy` files and the test videos of data folders. Returns the prediction files.

    `model` is a run folder, whose split and sample rate are the defaults, or an official `.model` file.
    """
    model, out = Path(model), Path(out)
    sources = [Path(inputs)] if isinstance(inputs, str | os.PathLike) else [Path(one) for one in inputs]
    for path in (model, *sources):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
    if owner := runs.run_of_predictions(out):
        raise InputError(f"{out}: holds the predictions that the run {owner} scored; choose another --out")
    mappings = [Path(mapping)] if mapping else _find_mappings(sources)

    if model.is_dir():
        segmenter = load_run(runs.find_run(model, split))
    else:
        segmenter = load_official(model, mappings[0] if mappings else None)
        if sample_rate is None:
            sample_rate = _guess_sample_rate(model, sources, mappings)
    run = segmenter.run
    for path in mappings:
        check_same_classes(model, run.classes, path, read_mapping(path))

    paths = _feature_paths(sources, next(n for n in (split, run.split, 1) if n is not None))
    shapes = [map_array(path).shape for path in paths.values()]
    files = orient(list(paths.values()), shapes, run.feature_dim, run.transposed)
    sampling, label_counts = _find_sampling(run, files, sample_rate)
    for video in paths:
        _check_replaceable(out / video, PREDICTION_HEADER)
        if segments:
            _check_replaceable(out / f"{video}.json", _SEGMENTS_HEADER)
    if seen := sorted(set(paths) & set(run.train_videos)):
        log.warning(f"{model} was trained on {len(seen)} of these videos, such as {seen[0]}")
    results = segmenter.segment(files, sampling, choose_device(device), label_counts)
    for video, result in zip(paths, results, strict=True):
        if _starts_with(out / f"{video}.json", _SEGMENTS_HEADER):  # they describe the earlier labels
            (out / f"{video}.json").unlink()
        write_prediction(out / video, result.labels, run.classes)
        if segments:
            write_json(out / f"{video}.json", describe_segments(result, run.classes))
    return [out / video for video in paths]


def describe_segments(result: Segmentation, classes: Sequence[str]) -> list[dict[str, Any]]:
    """Half-open runs of frames, each with the mean probability of its label."""
    starts, ends, labels = runs_of(result.labels)
    means = np.add.reduceat(result.confidence.astype(np.float64), starts) / (ends - starts)
    return [
        {"start": int(start), "end": int(end), "label": classes[label], "confidence": round(float(mean), 4)}
        for start, end, label, mean in zip(starts, ends, labels, means, strict=True)
    ]


def _data_folder_of(source: Path) -> Path | None:
    """The input itself if it is a folder, or the data folder whose `features/` holds it."""
    if source.is_dir():
        return source
    parent = source.absolute().parent
    return parent.parent if parent.name == "features" else None


def _find_mappings(sources: Sequence[Path]) -> list[Path]:
    folders = dict.fromkeys(filter(None, map(_data_folder_of, sources)))
    return [path for folder in folders if (path := DataFolder(folder).mapping).exists()]


def _guess_sample_rate(model: Path, sources: Sequence[Path], mappings: Sequence[Path]) -> int:
    """For an official file. The official code keeps models/<data set>/split_<n>/ and <data set>/features/."""
    clues = [model, *sources, *mappings, *(path.absolute().parent for path in mappings)]
    clues += [
        folder for path in (model, *sources) if path.is_file() for folder in path.absolute().parents[:2]
    ]
    rate = official_sample_rate(*clues)
    if rate == 2:
        log.warning("using --sample-rate 2, as the official code does for 50salads")
    elif not any(map(_data_folder_of, sources)):
        log.warning(f"{model} records no sample rate, so using 1; a 50salads model needs --sample-rate 2")
    return rate


def _find_sampling(
    run: runs.Run, files: Sequence[FeatureFile], sample_rate: int | None
) -> tuple[Sampling, list[int | None]]:
    """Also each video's number of labels, where only that tells at which frame its prediction ends.

    As in training, the lengths of a data folder's labels show whether any files are already sampled.
    """
    rate, already_sampled = run.settings.sample_rate, run.already_sampled
    if sample_rate is not None:
        rate, already_sampled = replace(run.settings, sample_rate=sample_rate).sample_rate, None
    counts = [_label_count(file.path) if rate > 1 else None for file in files]
    lengths = [(file.frames, count) for file, count in zip(files, counts, strict=True) if count]
    already_sampled = find_already_sampled(rate, lengths, already_sampled)
    if already_sampled and lengths:
        log.warning(f"the {already_sampled} already hold only one frame in {rate}")
    elif already_sampled:
        log.warning(
            f"assuming, as in training, that the {already_sampled} hold only one frame in {rate}; "
            f"if they hold every frame, pass --sample-rate {rate}"
        )
    return Sampling.at_rate(rate, already_sampled), counts if already_sampled else [None] * len(files)


def _label_count(features: Path) -> int | None:
    """None unless the file's data folder has labels for it."""
    folder = _data_folder_of(features)
    if folder is None:
        return None
    path = DataFolder(folder).labels_path(features.name.removesuffix(".npy"))
    return (len(read_lines(path)) or None) if path.is_file() else None


def _feature_paths(sources: Sequence[Path], split: int) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for source in sources:
        if source.is_dir():
            data = DataFolder(source)
            found = {video: data.features_path(video) for video in data.videos("test", split)}
        else:
            found = {source.name.removesuffix(".npy"): source}
        for video, path in found.items():
            if not is_file_name(video):
                raise InputError(f"{path}: its name gives no name for the prediction")
            if paths.setdefault(video, path).resolve() != path.resolve():
                raise InputError(f"{path} and {paths[video]} would share the prediction file {video}")
    return paths


def _check_replaceable(path: Path, header: str) -> None:
    if path.exists() and not _starts_with(path, header):
        raise InputError(f"{path}: exists and is not a prediction; choose another --out")


def _starts_with(path: Path, header: str) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(len(header)) == header
