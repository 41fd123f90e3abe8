"""Makes the standard data folder from recordings and their labels."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastdil.workflow.data.features import map_array, orient
from fastdil.workflow.data.record import (
    DEFAULT_IMAGE_MODEL,
    DEFAULT_VIDEO_FPS,
    Preparation,
    Record,
)
from fastdil.workflow.files import PathLike, checksum
from fastdil.workflow.recordings.annotations import Annotation, read_annotations
from fastdil.workflow.recordings.draft import Draft
from fastdil.workflow.recordings.folds import assign_folds, find_groups
from fastdil.workflow.recordings.labelling import Labeller, select, unchain
from fastdil.workflow.recordings.options import DEFAULT_IMAGE_FPS, Options, WithoutLabels
from fastdil.workflow.recordings.reader import RecordingReader
from fastdil.workflow.recordings.sources import DESCRIPTIONS, find_recordings, kind_of
from fastdil.workflow.recordings.tables import TableReader
from fastdil.workflow.recordings.timing import Timeline
from fastdil.workflow.reporting import InputError, listed, log, with_progress

_FOR_VIDEOS = ("image_model", "image_fps", "motion", "crop")
_FOR_TABLES = ("ignore_columns", "time_column", "time_from_start", "differences")


def prepare(
    recordings: PathLike | Sequence[PathLike],
    labels: PathLike,
    out: PathLike,
    *,
    device: str = "auto",
    **given: Any,
) -> Record:
    """Writes features, labels, a mapping and splits into `out`, and returns the record of how.

    If `out` was prepared before, this adds new recordings and renews what has changed.
    """
    options = Options(**given)
    draft, labels = Draft(Path(out)), Path(labels)
    paths = [recordings] if isinstance(recordings, str | os.PathLike) else recordings
    files = find_recordings(list(map(Path, paths)), labels)
    preparation = _for_files(files, options, draft.earlier)
    annotations = select(read_annotations(labels, files, options), options)
    kept = _with_labels(files, annotations, labels, options.without_labels)
    draft.check_extends(kept)
    earlier = draft.earlier or Record(preparation, {}, {}, {}, {})
    # The first table sets the order of the columns and the rate, so the same one goes first again.
    kept = {name: files[name] for name in [*earlier.sources, *kept]}
    groups = find_groups(kept, annotations, options.group_by)
    test_folds = assign_folds(groups, options.folds, earlier.folds)
    labeller = Labeller(options, preparation.kind == "video")

    # A dropped recording's length may still be needed, to time those that BORIS played after it.
    measured = kept | {
        name: files[name] for one in annotations.values() for name in one.playlist if name in files
    }

    with draft.opened():
        if preparation.kind == "table":
            tables = TableReader(preparation, strict=True)
            timelines = dict(_write_tables(draft, tables, measured))
            preparation = tables.preparation
        elif preparation.kind == "array":
            timelines = dict(_write_arrays(draft, measured, options.fps, labeller, annotations))
        else:
            reader = RecordingReader(preparation)
            timelines = {
                name: reader.video_timeline(files[name]) for name in with_progress(list(measured), "checking")
            }
            preparation = reader.preparation
        draft.check_same(preparation)
        unchain(annotations, timelines)
        for name in measured.keys() - kept.keys():
            draft.data.features_path(name).unlink(missing_ok=True)
            del timelines[name]
        for name, timeline in timelines.items():
            draft.write_lines(
                draft.data.labels_path(name), labeller.label(name, annotations.get(name), timeline)
            )
        labeller.report()
        classes = labeller.classes
        if not set(classes) & labeller.spellings.keys():
            raise InputError(f"{labels}: no frame gets a label; check --label-unit and --fps")
        draft.write_lines(draft.data.mapping, [f"{index} {name}" for index, name in enumerate(classes)])
        _write_splits(draft, test_folds)

        sources = {name: checksum(path) for name, path in kept.items()}
        if preparation.kind == "video":
            draft.changes()  # refuses now what it would refuse after the long part
            preparation = _write_videos(draft, preparation, device, kept, sources, timelines)
        names = {name: text for name in classes if (text := labeller.spellings.get(name, name)) != name}
        clocks = {name: timeline.clock for name, timeline in timelines.items() if timeline.has_rate}
        record = Record(
            replace(preparation, names=names),
            clocks,
            sources,
            test_folds,
            {},
            groups if options.group_by else {},
        )
        draft.publish(record)
    frames = sum(timeline.frames for timeline in timelines.values())
    rate = f" at {preparation.fps:g} fps" if preparation.fps else ""
    dim = len(map_array(draft.out / "features" / f"{next(iter(kept))}.npy"))
    log.info(
        f"wrote {out}: {len(kept)} recordings, {frames} frames{rate}, {dim} features, "
        f"and the classes {listed(classes, 20)}"
    )
    return record


def _for_files(files: Mapping[str, Path], options: Options, earlier: Record | None) -> Preparation:
    """Fills in the defaults for the recordings' kind, and refuses the options of another."""
    if not files:
        raise InputError("there are no recordings besides the labels")
    first = next(iter(files.values()))
    kind = kind_of(first)
    assert kind
    kinds = dict.fromkeys(_FOR_VIDEOS, "video") | dict.fromkeys(_FOR_TABLES, "table")
    for name, its_kind in kinds.items():
        if getattr(options, name) and kind != its_kind:
            option = "--" + name.replace("_", "-").replace("columns", "column")
            raise InputError(f"{option} is for {its_kind}s, but {first} is {DESCRIPTIONS[kind]}")
    if kind == "array":
        return Preparation(kind, options.fps)
    if kind == "table":
        same = {name: getattr(options, name) for name in ("time_unit", *_FOR_TABLES[1:])}
        ignored = [*options.ignore_columns, *filter(None, [options.label_column])]
        return Preparation(kind, options.fps, ignored_columns=ignored, **same)
    model = os.fspath(options.image_model or DEFAULT_IMAGE_MODEL)
    # A run may be used from any other directory.
    model = str(Path(model).resolve()) if Path(model).is_dir() else model
    usual = earlier.preparation if earlier else Preparation(kind, image_fps=DEFAULT_IMAGE_FPS, motion=True)
    return Preparation(
        kind,
        options.fps or DEFAULT_VIDEO_FPS,
        model,
        image_fps=usual.image_fps if options.image_fps is None else options.image_fps,
        motion=usual.motion if options.motion is None else options.motion,
        crop=list(map(int, options.crop.split(","))) if options.crop else usual.crop,
    )


def _with_labels(
    files: Mapping[str, Path], annotations: Mapping[str, Annotation], labels: Path, rule: WithoutLabels | None
) -> dict[str, Path]:
    bare = [name for name in files if name not in annotations]
    if not annotations:
        raise InputError(f"{labels}: holds no labels for {listed(bare)}")
    if bare and rule is None:
        raise InputError(
            f"{labels}: has no labels for {listed(bare)}; --without-labels drop leaves such recordings out, "
            "and --without-labels keep says that nothing happens in them"
        )
    return {name: path for name, path in files.items() if name in annotations or rule == "keep"}


def _write_tables(
    draft: Draft, reader: TableReader, files: Mapping[str, Path]
) -> Iterator[tuple[str, Timeline]]:
    for name in with_progress(list(files), "tables"):
        features, timeline = reader.read(files[name])
        draft.write_features(name, features)
        yield name, timeline
    reader.report()


def _write_arrays(
    draft: Draft,
    files: Mapping[str, Path],
    fps: float | None,
    labeller: Labeller,
    annotations: Mapping[str, Annotation],
) -> Iterator[tuple[str, Timeline]]:
    """As (D,T). D is the size that all share; if they share both, the labels tell which is time."""
    shapes = [map_array(path).shape for path in files.values()]

    def labels_fit(frames: int) -> bool:
        return all(labeller.fits(one, Timeline.of_rows(frames, fps)) for one in annotations.values())

    rows, columns = shapes[0]
    rows_shared, columns_shared = (sum(size in shape for shape in shapes) for size in (rows, columns))
    is_transposed = columns_shared > rows_shared or (
        columns_shared == rows_shared and not labels_fit(columns) and labels_fit(rows)
    )
    arrays = orient(list(files.values()), shapes, columns if is_transposed else rows)
    for name, array in zip(files, with_progress(arrays, "arrays"), strict=True):
        array.check_finite()
        draft.write_features(name, array.read())
        yield name, Timeline.of_rows(array.frames, fps)


def _write_videos(
    draft: Draft,
    preparation: Preparation,
    device: str,
    files: Mapping[str, Path],
    sources: Mapping[str, str],
    timelines: Mapping[str, Timeline],
) -> Preparation:
    """Extracts the features that are missing. The result has the image model's signature."""
    preparation = draft.resume_extraction(preparation)
    missing = [name for name in files if not draft.has_video(name, sources[name])]
    if len(missing) < len(files):
        log.info(f"{len(files) - len(missing)} of {len(files)} videos already have their features")
    if not missing:
        return preparation
    extractor = RecordingReader(preparation, device).extractor
    preparation = replace(
        preparation, image_model_signature=preparation.image_model_signature or extractor.signature
    )
    draft.start_extraction(preparation)
    for name in with_progress(missing, "videos", logged=True):
        frames = extractor.extract(files[name], timelines[name])
        draft.write_video(name, sources[name], (extractor.dim, timelines[name].frames), frames)
    return preparation


def _write_splits(draft: Draft, folds: Mapping[str, int]) -> None:
    """With a single fold, all recordings are for training."""
    numbers, names = set(folds.values()), sorted(folds)
    for number in numbers:
        test = {name for name in names if folds[name] == number and len(numbers) > 1}
        for part, members in (
            ("train", [name for name in names if name not in test]),
            ("test", sorted(test)),
        ):
            if members:
                draft.write_lines(draft.data.bundle_path(part, number), [f"{name}.txt" for name in members])
