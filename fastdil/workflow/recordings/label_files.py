"""Finds each recording's labels, in one file for all or in a folder with a file for each."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fastdil.workflow.data.labels import class_key
from fastdil.workflow.recordings import boris
from fastdil.workflow.recordings.annotation import Annotation
from fastdil.workflow.recordings.elan import read_elan
from fastdil.workflow.recordings.label_tables import read_label_table
from fastdil.workflow.recordings.options import Options, Spellings
from fastdil.workflow.recordings.sources import (
    POSE_SUFFIXES,
    RecordingNames,
    kind_of,
    name_key,
    visible_files,
)
from fastdil.workflow.reporting import InputError, listed, log

_UNREADABLE = {
    ".boris": f"is a BORIS project; {boris.EXPORT_ADVICE}",
    **dict.fromkeys((".xls", ".ods"), "is a workbook that fastdil does not read; save it as .xlsx or .csv"),
}


def read_annotations(path: Path, recordings: Mapping[str, Path], options: Options) -> dict[str, Annotation]:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder of labels")
    found: dict[str, Annotation] = {}
    strangers = []
    for name, one in _read_files(path, recordings, options):
        if one is None:
            strangers.append(name)
        elif found.setdefault(name, one) is not one:
            raise InputError(f"{found[name].path} and {one.path} both label {name}; keep one")
    if not found:
        has = f"it names {listed(strangers)}" if strangers else "it holds no table and no .eaf file"
        has = "no row of theirs is left by --where" if options.where and not strangers else has
        raise InputError(
            f"{path}: labels none of the recordings, which are {listed(list(recordings))}: {has}"
        )
    if strangers:
        log.warning(f"{path}: left out the labels of {listed(strangers)}, which are not among the recordings")
    _make_frame_ends_exclusive([one.rows for one in found.values() if one.in_frames])
    found = _chosen(found, options)
    _settle_spellings(path, found.values(), options.spellings)
    return {
        name: replace(one, is_own=one.path.resolve() == recordings[name].resolve())
        for name, one in found.items()
    }


def _read_files(
    path: Path, recordings: Mapping[str, Path], options: Options
) -> Iterator[tuple[str, Annotation | None]]:
    """Each recording's id and labels. A name that is no recording's comes with None."""
    names, is_shared = RecordingNames(recordings), not path.is_dir()
    for file in [path] if is_shared else _files_in(path, recordings, names):
        # A lone file needs no name, if there is only one recording.
        owner = next(iter(recordings)) if is_shared and len(recordings) == 1 else names.find(file.stem)
        if cause := _UNREADABLE.get(file.suffix.lower()):
            raise InputError(f"{file}: {cause}")
        if file.suffix.lower() == ".eaf":
            if options.where:
                raise InputError(f"{file}: has no columns for --where; choose its labels with --tier")
            yield (owner, read_elan(file)) if owner else (file.name, None)
        elif is_shared or owner or boris.is_export(file):
            yield from read_label_table(file, names, owner, options, is_shared=is_shared)
        else:
            yield file.name, None


def _files_in(folder: Path, recordings: Mapping[str, Path], names: RecordingNames) -> list[Path]:
    every = [file for file in visible_files(folder) if file.suffix.lower() not in POSE_SUFFIXES]
    files = [file for file in every if kind_of(file) == "table" or file.suffix.lower() == ".eaf"]
    # A recording's own table may hold its labels, unless another file of its name does.
    own = {path.resolve() for path in recordings.values()}
    labelled = {names.find(file.stem) for file in files if file.resolve() not in own}
    files = [file for file in files if file.resolve() not in own or file.stem not in labelled]
    return files or [file for file in every if file.suffix.lower() in _UNREADABLE]


def _make_frame_ends_exclusive(tables: Sequence[pd.DataFrame]) -> None:
    """Tools differ in whether an interval includes its end frame. Intervals that touch show which it is."""
    shared, adjacent = (sum((rows.end + gap).isin(rows.start).sum() for rows in tables) for gap in (0, 1))
    shared -= sum((rows.end == rows.start).sum() for rows in tables)
    if adjacent > shared:
        log.warning(
            "intervals start on the frame after another's end, so each is taken to include its end frame"
        )
        for rows in tables:
            rows["end"] += 1


def _settle_spellings(path: Path, annotations: Collection[Annotation], rule: Spellings | None) -> None:
    """Labels that differ only in case, width or a full stop may be one class. It gets the usual spelling."""
    counts: Counter[str] = Counter()
    for one in annotations:
        counts.update(one.rows.label.value_counts().to_dict() if one.marks is None else list(one.marks))
    usual: dict[str, str] = {}
    spelt = {
        label: usual.setdefault(name_key(label).rstrip(".") or label, label)
        for label, _ in counts.most_common()
    }
    others = {label: first for label, first in spelt.items() if class_key(label) != class_key(first)}
    if others and rule is None:
        raise InputError(
            f"{path}: {listed(min(others.items()))} could be one class or two; "
            "--spellings merge joins such labels, and --spellings keep leaves them apart"
        )
    for one in annotations if rule == "merge" else ():
        one.rows = one.rows.assign(label=one.rows.label.replace(others))
        one.marks = None if one.marks is None else one.marks.rename(columns=others)


def _chosen(annotations: Mapping[str, Annotation], options: Options) -> dict[str, Annotation]:
    """Keeps the chosen subjects and tiers, and the recordings that then have a label."""
    for role, chosen in (("subject", options.subjects), ("tier", options.tiers)):
        present = {
            name: None for one in annotations.values() if role in one.rows for name in one.rows[role].unique()
        }
        if unknown := [name for name in chosen if name not in present]:
            found = f"only {listed(list(present))}" if present else f"as they name no {role}s"
            raise InputError(f"--{role}: the labels have no {role} {unknown[0]!r}, {found}")
        for recording, one in annotations.items():
            if role in one.rows and chosen:
                one.rows = one.rows[one.rows[role].isin(chosen)]
            elif (
                role in one.rows
                and len(names := [n for n in one.rows[role].unique() if n or "start" in one.rows]) > 1
            ):
                raise InputError(
                    f"{one.path}: {recording} has several {role}s: {listed(names)}; "
                    f"choose one with --{role}, or repeat that to merge them"
                )
    return {recording: one for recording, one in annotations.items() if (one.rows.label != "").any()}
