"""Makes the standard data folder from recordings and their labels."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastdil.workflow.data.features import map_array, orient
from fastdil.workflow.data.record import REVISION, Preparation, Record
from fastdil.workflow.files import PathLike, checksum
from fastdil.workflow.recordings.annotation import Annotation
from fastdil.workflow.recordings.boris import unchain
from fastdil.workflow.recordings.draft import Draft
from fastdil.workflow.recordings.folds import assign_folds, find_groups
from fastdil.workflow.recordings.label_files import read_annotations
from fastdil.workflow.recordings.label_tables import is_switch
from fastdil.workflow.recordings.labelling import Labeller
from fastdil.workflow.recordings.memory import check_groups_known, options_to_remember, remembered_options
from fastdil.workflow.recordings.options import Options, WithoutLabels, flag
from fastdil.workflow.recordings.reader import RecordingReader
from fastdil.workflow.recordings.sources import find_recordings, kind_of, matches, name_key
from fastdil.workflow.recordings.summary import summary
from fastdil.workflow.recordings.tables import TableReader
from fastdil.workflow.recordings.timing import Timeline
from fastdil.workflow.reporting import InputError, listed, log, with_progress

_LEAST_REACH = 0.7  # labels that end sooner than this in every recording hint at a wrong rate


def prepare(
    recordings: PathLike | Sequence[PathLike],
    labels: PathLike,
    out: PathLike,
    *,
    device: str = "auto",
    **given: Any,
) -> Record:
    """Writes features, labels, a mapping and splits into `out`, and returns the record of how.

    The keywords are the fields of `Options`. If `out` was prepared before, this adds new recordings and
    renews what has changed, and each option that is absent or None stays as it was.
    """
    draft, labels = Draft(Path(out)), Path(labels)
    given = {name: value for name, value in given.items() if value is not None}
    paths = [recordings] if isinstance(recordings, str | os.PathLike) else recordings
    if not (files := find_recordings(list(map(Path, paths)), labels)):
        raise InputError("there are no recordings besides the labels")
    kind = kind_of(first := next(iter(files.values())))
    assert kind
    options = Options.of(remembered_options(draft, kind, given) | given).for_kind(
        kind, first, is_new=not draft.earlier
    )
    annotations = read_annotations(labels, files, options)
    kept = _with_labels(files, annotations, labels, options.without_labels)
    draft.check_extends(kept)
    check_groups_known(draft, kept, given)
    revision = draft.earlier.preparation.revision if draft.earlier else REVISION
    preparation = options.preparation(kind, _own_label_columns(annotations), revision)
    earlier = draft.earlier or Record(preparation, {}, {}, {}, {})
    # The first table sets the order of the columns and the rate, so the same one goes first again.
    kept = {name: files[name] for name in [*earlier.sources, *kept]}
    groups = find_groups(kept, annotations, options.group_by)
    folds = assign_folds(groups, options.folds, earlier.folds)
    labeller = Labeller(options, is_video=kind == "video")
    keep = [*options.keep_columns, *earlier.preparation.columns]
    tables = TableReader(preparation, strict=True, keep_columns=keep, poses=options.poses)

    # A dropped recording's length may still be needed, to time those that BORIS played after it.
    measured = kept | {
        name: files[name] for one in annotations.values() for name in one.playlist if name in files
    }

    with draft.opened():
        if kind == "table":
            timelines = dict(_write_tables(draft, tables, measured))
            _check_patterns(tables, Options.of(given))
            preparation = tables.preparation
        elif kind == "array":
            timelines = dict(_write_arrays(draft, measured, options.fps, labeller, annotations))
        else:
            reader = RecordingReader(preparation)
            timelines = {
                name: reader.video_timeline(files[name]) for name in with_progress(list(measured), "checking")
            }
            preparation = reader.preparation
        unchain(annotations, timelines)
        for name in measured.keys() - kept.keys():
            draft.data.features_path(name).unlink(missing_ok=True)
            del timelines[name]
        names = _write_labels(draft, labeller, labels, annotations, timelines)
        _check_no_answers(tables, annotations, labeller)
        draft.check_same(preparation)
        _write_splits(draft, folds)

        sources = {name: checksum(path) for name, path in kept.items()}
        if kind == "video":
            draft.changes()  # refuses now what it would refuse after the long part
            preparation = _write_videos(draft, preparation, device, kept, sources, timelines)
        record = Record(
            replace(preparation, names=names),
            {name: timeline.clock for name, timeline in timelines.items() if timeline.has_rate},
            sources,
            folds,
            checksums={},
            groups=groups if options.group_by else {},
            options=options_to_remember(draft, options, given),
        )
        draft.publish(record)
    _report(draft.out, record, tables, labeller)
    return record


def _report(out: Path, record: Record, tables: TableReader, labeller: Labeller) -> None:
    preparation = record.preparation
    for line in summary(record, tables.findings, labeller.frames):
        log.info(line)
    is_rate_stated = preparation.kind != "video" and preparation.fps and not preparation.timed
    if is_rate_stated and labeller.reach < _LEAST_REACH:
        log.warning(
            f"every recording's labels end within its first {labeller.reach:.0%}; check that "
            f"{preparation.row_fps or preparation.fps:g} rows are a second. "
            "For tables, --row-fps states the rows' own rate, and --fps then resamples them"
        )
    rate = f" at {preparation.fps:g} fps" if preparation.fps else ""
    dim = len(map_array(out / "features" / f"{next(iter(record.sources))}.npy"))
    frames = labeller.frames.total()
    log.info(f"wrote {out}: {len(record.sources)} recordings, {frames} frames{rate}, {dim} features")


def _own_label_columns(annotations: Mapping[str, Annotation]) -> list[str]:
    """The names of the columns, in the recordings' own tables, that the labels come from."""
    own = [one for one in annotations.values() if one.is_own]
    return [one.table.names[column] for one in own if one.table for column in one.label_columns]


def _check_patterns(tables: TableReader, given: Options) -> None:
    names = list(dict.fromkeys(name for one in tables.findings for name in one.names))
    for option in ("ignore_columns", "keep_columns"):
        for pattern in getattr(given, option):
            if not any(matches(name, [pattern]) for name in names):
                raise InputError(
                    f"{flag(option)} {pattern!r} matches none of the columns {listed(names, 20)}"
                )


def _check_no_answers(tables: TableReader, annotations: Mapping[str, Annotation], labeller: Labeller) -> None:
    """A 0/1 column that marks a behaviour would give the labels away, but one from a sensor is a feature."""
    behaviours = {name_key(name) for pair in labeller.spellings.items() for name in pair}
    files = {one.path: (one.table, one.label_columns[0]) for one in annotations.values() if one.table}
    if all(is_switch(*labels) for labels in files.values()):  # then any column beside them may be one too
        behaviours |= {name_key(name) for table, _ in files.values() for name in table.names}
    if suspects := [
        name
        for name in tables.preparation.columns
        if all(name_key(name) in one.switches for one in tables.findings)
        and name_key(name) in behaviours
        and not matches(name, labeller.options.keep_columns)
    ]:
        raise InputError(
            f"the columns {listed(suspects)} hold only 0 and 1, and would give the labels away if they mark "
            "behaviours; name each with --label-column or --ignore-column, or with --keep-column if a sensor "
            "wrote it"
        )


def _write_labels(
    draft: Draft,
    labeller: Labeller,
    labels: Path,
    annotations: Mapping[str, Annotation],
    timelines: Mapping[str, Timeline],
) -> dict[str, str]:
    """Also the mapping. Returns the user's spelling of each class whose name there differs from it."""
    for name, timeline in timelines.items():
        draft.write_lines(draft.data.labels_path(name), labeller.label(name, annotations.get(name), timeline))
    labeller.report()
    classes = labeller.classes
    if not set(classes) & labeller.spellings.keys():
        raise InputError(f"{labels}: no frame gets a label; check --label-unit and --fps")
    draft.write_lines(draft.data.mapping, [f"{index} {name}" for index, name in enumerate(classes)])
    return {name: text for name in classes if (text := labeller.spellings.get(name, name)) != name}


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
