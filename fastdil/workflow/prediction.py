"""Writes the standard prediction files."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby, product
from math import inf
from pathlib import Path
from typing import Any, get_args

from fastdil.workflow import runs
from fastdil.workflow.data.alignment import Sampling, find_already_sampled, official_sample_rate
from fastdil.workflow.data.features import FeatureFile, map_array, orient, report_turned
from fastdil.workflow.data.folder import NO_SPLIT, DataFolder, is_file_name
from fastdil.workflow.data.labels import check_same_classes, read_mapping
from fastdil.workflow.data.record import Clock, read_clocks
from fastdil.workflow.devices import choose_device, computing_on
from fastdil.workflow.ensembles import choose_segmenters, load_runs
from fastdil.workflow.files import PathLike, read_lines
from fastdil.workflow.models.official import check_agrees
from fastdil.workflow.recordings.reader import RecordingReader
from fastdil.workflow.recordings.sources import kind_of, recordings_among, visible_files
from fastdil.workflow.reporting import InputError, log, with_progress
from fastdil.workflow.results.formats import Format
from fastdil.workflow.results.writer import ResultWriter, is_result
from fastdil.workflow.runs.settings import hidden_fields
from fastdil.workflow.segmenter import Segmentation, Segmenter, is_recording, load_official


def predict(
    model: PathLike,
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    split: int | None = None,
    sample_rate: int | None = None,
    mapping: PathLike | None = None,
    segments: bool = False,
    probabilities: bool = False,
    format: str | Sequence[str] = (),
    fps: float | None = None,
    device: str = "auto",
    backend: str = "auto",
    graphs: bool = True,
    precision: str = "float32",
    **built_with: Any,
) -> list[Path]:
    """Labels recordings, `.npy` files, folders of either, and the test videos of data folders.

    `model` is a run folder, whose split and sample rate are the defaults, or a `.model` file. `built_with`
    is what such a file may not record, as `causal=True`. Without `split`, a cross-validation labels each
    recording by the split that held it out, and a new one by all. Returns the prediction files.
    """
    model, out, formats = Path(model), Path(out), [format] if isinstance(format, str) else list(format)
    sources = [Path(inputs)] if isinstance(inputs, str | os.PathLike) else [Path(one) for one in inputs]
    _check_options(formats, fps, built_with)
    for path in (model, *sources):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
    if owner := runs.run_of_predictions(out):
        raise InputError(f"{out}: holds the predictions that the run {owner} scored; choose another --out")

    own = load_runs(model, split) if model.is_dir() else []
    sources = [file for source in sources for file in _files_in(source, own[0].reader if own else None)]
    folders = [DataFolder(path) for path in dict.fromkeys(filter(None, map(_data_folder_of, sources)))]
    mappings = [Path(mapping)] if mapping else [one.mapping for one in folders if one.mapping.exists()]
    segmenters = own or [load_official(model, mappings[0] if mappings else None, built_with)]
    run = segmenters[0].run
    if own:
        check_agrees(model, vars(run.settings), built_with)
    elif sample_rate is None:
        sample_rate = _guess_sample_rate(model, sources, mappings)
    for path in mappings:
        check_same_classes(model, run.classes, path, read_mapping(path))
    for folder in folders:
        runs.check_prepared_alike(model, run, folder.path)

    paths = _paths_by_video(sources, [one.run.split if split is None else split for one in segmenters])
    spellings = run.preparation.names if run.preparation else {}
    writer = ResultWriter(out, run.classes, spellings, segments, probabilities, formats)
    with computing_on(target := choose_device(device), backend):
        for segmenter in segmenters:
            segmenter.graphs, segmenter.precision = graphs, precision
            segmenter.to(target)
        recordings = {video: path for video, path in paths.items() if is_recording(path)}
        for path in recordings.values():
            with segmenters[0].reading(path) as reader:
                reader.check(path)
        chosen = choose_segmenters(model, segmenters, paths)
        with writer.writing(paths):
            arrays = {video: path for video, path in paths.items() if video not in recordings}
            _label_arrays(run, chosen, arrays, writer, sample_rate, fps)
            sampling = Sampling.at_rate(_sample_rate(run, sample_rate))
            for video, path in with_progress(list(recordings.items()), "predicting"):
                with segmenters[0].reading(path) as reader:
                    features, clock = reader.read(path)
                clock = clock or _assumed_clock(path, fps, run, writer)
                result = Segmentation.like(features, *chosen[video].label_array(path, features, sampling))
                writer.write(video, *result, clock, path if kind_of(path) == "video" else None)
    return [out / video for video in paths]


def _check_options(formats: Sequence[str], fps: float | None, built_with: Mapping[str, Any]) -> None:
    if unknown := built_with.keys() - set(hidden_fields()):
        raise TypeError(f"predict() got an unexpected keyword argument {min(unknown)!r}")
    if unknown := set(formats) - set(get_args(Format)):
        raise InputError(f"--format must be one of {', '.join(get_args(Format))}, got {min(unknown)!r}")
    if fps is not None and not 0 < fps < inf:
        raise InputError(f"--fps must be above 0, got {fps}")


def _label_arrays(
    run: runs.Run,
    segmenters: Mapping[str, Segmenter],
    paths: Mapping[str, Path],
    writer: ResultWriter,
    sample_rate: int | None,
    fps: float | None,
) -> None:
    shapes = [map_array(path).shape for path in paths.values()]
    files = orient(list(paths.values()), shapes, run.feature_dim, run.transposed)
    sampling, label_counts = _find_sampling(run, files, sample_rate)
    _check_layouts(run, files, sampling)
    clocks, clocks_in = {}, cache(read_clocks)
    for video, path in paths.items():
        own = clocks_in(folder).get(video) if (folder := _data_folder_of(path)) else None
        clocks[video] = own or _assumed_clock(path, fps, run, writer)
    for _, group in groupby(zip(paths, files, label_counts, strict=True), lambda row: id(segmenters[row[0]])):
        videos, own_files, counts = zip(*group, strict=True)
        results = segmenters[videos[0]].segment(own_files, sampling, counts)
        for video, result in zip(videos, results, strict=True):
            writer.write(video, *result, clocks[video])


def _assumed_clock(path: Path, fps: float | None, run: runs.Run, writer: ResultWriter) -> Clock | None:
    """For an input that has no clock of its own."""
    if rate := fps or (run.preparation.fps if run.preparation else None):
        return Clock(0.0, rate)
    if writer.formats:
        raise InputError(f"{path}: --format writes seconds, so pass --fps, the number of labels in a second")
    return None


def _files_in(source: Path, reader: RecordingReader | None) -> list[Path]:
    """A plain folder's recordings of the run's kind, or else its arrays. A data folder stands for itself."""
    if not source.is_dir() or (source / "features").is_dir():
        return [source]
    files = [file for file in visible_files(source) if not is_result(file)]
    kind = reader.preparation.kind if reader else "array"
    tables = [file for file in files if kind_of(file) == kind == "table"]
    if reader and (labels := list(filter(reader.holds_labels, tables))):
        log.warning(f"{source}: left out {len(labels)} tables of labels, such as {labels[0].name}")
        files = sorted(set(files) - set(labels))
    for wanted in (kind, "array", "video", "table"):
        if found := recordings_among([file for file in files if kind_of(file) == wanted]):
            return found
    raise InputError(f"{source}: holds neither features/, nor recordings, nor .npy files")


def _check_layouts(run: runs.Run, files: Sequence[FeatureFile], sampling: Sampling) -> None:
    """A file that fits only when transposed may be for another model. Its labels tell, if it has any."""
    turned = {
        file: _label_count(file.path) for file in files if run.transposed not in (None, file.transposed)
    }
    if unknown := next((file for file, count in turned.items() if count is None), None):
        report_turned(unknown.path, unknown.frames, run.feature_dim, unknown.transposed, run.transposed)
    for file, count in turned.items():
        if count and sampling.agreement(run.feature_dim, count) > sampling.agreement(file.frames, count):
            raise InputError(
                f"{file.path}: its {count} labels show that it has {file.frames} features for each frame, "
                f"but the model takes dimension {run.feature_dim}"
            )


def _data_folder_of(source: Path) -> Path | None:
    """The input itself if it is a folder, or the data folder whose `features/` holds it."""
    if source.is_dir():
        return source
    parent = source.absolute().parent
    return parent.parent if parent.name == "features" else None


def _guess_sample_rate(model: Path, sources: Sequence[Path], mappings: Sequence[Path]) -> int:
    """For an official file. The official code keeps models/<data set>/split_<n>/ and <data set>/features/."""
    clues = [model, *sources, *mappings, *(path.absolute().parent for path in mappings)]
    clues += [up for path in (model, *sources) if path.is_file() for up in path.absolute().parents[:2]]
    rate = official_sample_rate(*clues)
    if rate == 2:
        log.warning("using --sample-rate 2, as the official code does for 50salads")
    else:
        log.warning(f"{model} records no sample rate, so using 1; a 50salads model needs --sample-rate 2")
    return rate


def _sample_rate(run: runs.Run, given: int | None) -> int:
    """`replace` checks a given one."""
    return (run.settings if given is None else replace(run.settings, sample_rate=given)).sample_rate


def _find_sampling(
    run: runs.Run, files: Sequence[FeatureFile], sample_rate: int | None
) -> tuple[Sampling, list[int | None]]:
    """Also each video's number of labels, where only that tells at which frame its prediction ends.

    As in training, the lengths of a data folder's labels show whether any files are already sampled.
    """
    rate, usual = _sample_rate(run, sample_rate), run.already_sampled if sample_rate is None else None
    counts = [_label_count(file.path) if rate > 1 else None for file in files]
    lengths = [(file.frames, count) for file, count in zip(files, counts, strict=True) if count]
    already_sampled = find_already_sampled(rate, lengths, usual)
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
    if not (folder := _data_folder_of(features)):
        return None
    path = DataFolder(folder).labels_path(_stem(features))
    return (len(read_lines(path)) or None) if path.is_file() else None


def _paths_by_video(sources: Sequence[Path], splits: Sequence[int | None]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for source, split in product(sources, splits):
        if source.is_dir():
            data = DataFolder(source)
            number = data.default_split() if split is None else split
            # Where training had no test videos, all are labelled.
            untested = number == NO_SPLIT or (
                data.bundle_path("train", number).exists() and not data.bundle_path("test", number).exists()
            )
            videos = data.stems("features", ".npy") if untested else data.videos("test", number)
            found = {video: data.features_path(video) for video in videos}
        else:
            found = {_stem(source): source}
        for video, path in found.items():
            if not is_file_name(video):
                raise InputError(f"{path}: its name gives no name for the prediction")
            if paths.setdefault(video, path).resolve() != path.resolve():
                raise InputError(f"{path} and {paths[video]} would share the prediction file {video}")
    return paths


def _stem(path: Path) -> str:
    return path.stem if kind_of(path) else path.name
