"""Reads a table of labels: intervals, one label a row, or a 0/1 column for each behaviour."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from fastdil.workflow.recordings import boris
from fastdil.workflow.recordings.annotation import Annotation, column_named
from fastdil.workflow.recordings.clocks import clock_unit
from fastdil.workflow.recordings.delimited import Table, is_value, read_table, words_of
from fastdil.workflow.recordings.headers import (
    DURATIONS,
    ENDS,
    STARTS,
    find_labels_header,
    first_of,
    is_label_name,
    plain_name,
)
from fastdil.workflow.recordings.options import Options
from fastdil.workflow.recordings.sources import RecordingNames, matches, name_key
from fastdil.workflow.recordings.timing import FRAMES, parse_times, unit_in
from fastdil.workflow.reporting import InputError, listed
from fastdil.workflow.spreadsheets import from_spreadsheet

# Names of columns, as `plain_name` gives them. Of two in one table, the earlier counts.
_VAGUE_LABELS = ("event", "state", "step", "category", "type", "name", "value", "text", "description")
_ROLES = {
    "subject": ("subject", "individual", "participant", "actor", "animal"),
    "tier": ("tier", "track", "annotator", "rater"),
}
_RECORDINGS = (
    boris.OBSERVATION,
    *boris.MEDIA,
    "recording",
    "recording id",
    "file",
    "filename",
    "file name",
    "video",
)


def read_label_table(
    path: Path, names: RecordingNames, default: str | None, options: Options, *, is_shared: bool
) -> Iterator[tuple[str, Annotation | None]]:
    """Each recording's id and labels. A name that is no recording's comes with None, and its rows go unread.

    Rows belong to the recording `default`, unless the table `is_shared` and a column says whose they are.
    """
    find_header = partial(find_labels_header, label_columns=options.label_column)
    table = read_table(path, find_header, options.decimal, as_text=True)
    labels = _named_labels(table, options.label_column)
    start, end, duration = _interval_columns(table, labels)
    if start is not None or (is_shared and len(table.names) > 1):
        table.cells = table.cells[np.any([table.text(c) != "" for c in table.cells], axis=0)]
    filters = _filters(table, options.where)
    spare = [c for c in table.cells if c not in (start, end, duration, *labels) and any(table.text(c))]
    if options.id_column and is_shared:
        owner: int | None = _required(table, options.id_column, "--id-column")
    else:
        owner = _recording_column(table, [c for c in spare if c not in filters], names, default, is_shared)
    spare = [c for c in spare if c != owner and c not in filters]
    labels = labels or _unnamed_labels(table, spare, has_intervals=start is not None)
    roles = {
        role: c
        for role, known in _ROLES.items()
        if (c := first_of(table.names, known)) not in (None, *labels)
    }

    for column, values in filters.items():
        if is_shared and (absent := values - set(table.text(column).map(name_key))):
            found = listed(list(table.text(column).unique()))
            raise InputError(f"--where: column {table.names[column]!r} has no {min(absent)!r}, only {found}")
    is_chosen = np.all([table.text(c).map(name_key).isin(values) for c, values in filters.items()], axis=0)
    table.cells = table.cells[is_chosen] if filters else table.cells
    owners, playlists = _owners(table, owner, names, default)
    is_passed = owners.isin(names.ids)
    yield from ((name, None) for name in owners[~is_passed].unique())
    table.cells = table.cells[is_passed]
    if table.cells.empty:
        return

    spare = [c for c in spare if c not in (*labels, *roles.values())]
    whole = _with_labels(table, labels, spare)
    whole.rows = whole.rows.assign(**{role: table.text(c) for role, c in roles.items() if c is not None})
    if start is not None:
        _add_intervals(whole, table, start, end, duration, options.label_unit)
    for name, own in whole.rows.groupby(owners[is_passed], sort=False):
        playlist, seconds = playlists.get(str(name), ((), None))
        yield str(name), replace(whole, rows=own.copy(), playlist=playlist, playlist_seconds=seconds)


def is_switch(table: Table, column: int) -> bool:
    """Whether a column holds only 0 and 1, or true and false."""
    values, is_text = table.parse_numbers(column)
    return not is_text.any() and bool(np.isin(values[~np.isnan(values)], (0, 1)).all())


def _required(table: Table, name: str, option: str) -> int:
    if (column := column_named(table, name)) is None:
        raise InputError(f"{table.path}: has no column {name!r} for {option}, only {listed(table.names)}")
    return column


def _named_labels(table: Table, patterns: Sequence[str]) -> list[int]:
    """Those that the user named, or else one that is called a label: a class's name rather than its id."""
    names = table.names
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            _required(table, pattern, "--label-column")
    if patterns:
        return [c for c, name in enumerate(names) if matches(name, patterns)]
    found = [c for c, name in enumerate(names) if is_label_name(name)]
    return sorted(found, key=lambda c: (name_key(names[c]) != "label", "id" in words_of(names[c])))[:1]


def _unnamed_labels(table: Table, columns: Sequence[int], *, has_intervals: bool) -> list[int]:
    if len(columns) == 1:
        return list(columns)
    if (vague := first_of(table.names, _VAGUE_LABELS)) is not None:
        return [vague]
    roles = [first_of(table.names, known) for known in _ROLES.values()]
    columns = [c for c in columns if table.names[c] and not clock_unit(table.names[c]) and c not in roles]
    if columns and table.has_header and not has_intervals and all(is_switch(table, c) for c in columns):
        return columns
    raise InputError(
        f"{table.path}: which of {listed(table.names)} holds the labels? Name it with --label-column, "
        "and repeat that if each behaviour has a 0/1 column"
    )


def _interval_columns(table: Table, labels: Sequence[int]) -> tuple[int | None, int | None, int | None]:
    """Those of the start, the end and the duration."""
    names = ["" if c in labels else name for c, name in enumerate(table.names)]
    start, end, duration = (first_of(names, known) for known in (STARTS, ENDS, DURATIONS))
    if start is None and end is None and not labels:
        start, end = _times_by_position(table)
    if start is None:
        boris.check_not_tabular(table)
    elif end is None and duration is None:
        raise InputError(
            f"{table.path}: intervals need the columns start and end, but it has {listed(table.names)}"
        )
    return start, end, duration


def _times_by_position(table: Table) -> tuple[int | None, int | None]:
    """Without names to go by, the only two columns of numbers are the start and the end."""
    rows = [row for row in table.cells.tail(50).fillna("").to_numpy().tolist() if any(row)]
    numeric = [c for c in table.cells if 2 * sum(is_value(row[c].strip()) for row in rows) > len(rows)]
    if len(table.names) < 3 or len(numeric) != 2 or np.ptp(numeric) != 1:
        return None, None
    is_marks = table.has_header and is_switch(table, numeric[1]) and len(rows) > 2
    return (None, None) if is_marks else (numeric[0], numeric[1])


def _filters(table: Table, conditions: Sequence[str]) -> dict[int, set[str]]:
    """By column, the values that `--where` lets pass."""
    filters: dict[int, set[str]] = {}
    for name, _, value in (condition.partition("=") for condition in conditions):
        filters.setdefault(_required(table, name, "--where"), set()).add(name_key(value))
    return filters


def _recording_column(
    table: Table, columns: Sequence[int], names: RecordingNames, default: str | None, is_shared: bool
) -> int | None:
    """The column that names the most recordings. One whose own name says so goes first."""
    is_boris = first_of(table.names, [boris.OBSERVATION]) is not None
    known = [c for c in columns if plain_name(table.names[c]) in _RECORDINGS and (is_shared or is_boris)]
    is_lone_number = default is not None and default.isdecimal() and len(names.ids) == 1
    for candidates in (known, columns if is_shared and not is_lone_number else []):
        ids = {c: names.find_each(table.text(c)) for c in candidates}
        # A row's number or a score may happen to equal a recording's name, but has other values too.
        ranks = {c: (ids[c].nunique(), -table.text(c).nunique()) for c in candidates if ids[c].nunique()}
        best = [c for c in ranks if ranks[c] == max(ranks.values())]
        if any((ids[c] != ids[best[0]])[ids[c].notna() & ids[best[0]].notna()].any() for c in best):
            rivals = listed([table.names[c] for c in best])
            raise InputError(f"{table.path}: each of {rivals} could name the recordings; pass --id-column")
        if best:
            return best[0]
    if known and not (is_boris and names.find(table.path.stem)):
        return known[-1]
    if default is None:
        raise InputError(
            f"{table.path}: no column names the recordings, which are {listed(names.ids)}; "
            "add one, or pass a folder with a file of labels for each"
        )
    return None


def _owners(
    table: Table, column: int | None, names: RecordingNames, default: str | None
) -> tuple[pd.Series, boris.Playlists]:
    """Each row's recording: its id, or else the name as it is written."""
    if column is None:
        observation = first_of(table.names, [boris.OBSERVATION])
        if observation is not None and (count := table.text(observation).nunique()) > 1:
            raise InputError(f"{table.path}: holds {count} observations; name each recording after one")
        return pd.Series(default, table.cells.index), {}
    written = table.text(column)
    if (blank := (written == "").to_numpy(bool)).any():
        raise table.refusal(column, blank, "names no recording")
    owners = names.find_each(written).fillna(written)
    is_media = plain_name(table.names[column]) in boris.MEDIA
    return boris.read_playlists(table, owners, names.ids) if is_media else (owners, {})


def _with_labels(table: Table, labels: Sequence[int], spare: Sequence[int]) -> Annotation:
    marks = None
    if len(labels) == 1:
        text = table.text(labels[0]).map(from_spreadsheet)
    else:
        marks = pd.DataFrame({table.names[c]: _read_marks(table, c) for c in labels}, table.cells.index)
        text = pd.Series("+".join(marks), marks.index)  # every row is labelled, if only as none of them
    rows = pd.DataFrame({"label": text})
    return Annotation(
        table.path, rows, table.where, table=table, label_columns=labels, spare_columns=spare, marks=marks
    )


def _read_marks(table: Table, column: int) -> np.ndarray:
    values, is_text = table.parse_numbers(column)
    if (wrong := is_text | ~np.isin(np.nan_to_num(values), (0, 1))).any():
        raise table.refusal(column, wrong, "is neither 0 nor 1, as each of several label columns must be")
    if table.names.count(table.names[column]) > 1:
        raise InputError(f"{table.path}: repeats the name {table.names[column]!r}; give each column its own")
    return values == 1


def _add_intervals(
    whole: Annotation, table: Table, start: int, end: int | None, duration: int | None, unit: str
) -> None:
    rows, last = whole.rows, duration if end is None else end
    assert last is not None
    if whole.marks is not None:
        raise InputError(f"{table.path}: has intervals, which take their label from one --label-column")
    if (blank := (rows.label == "").to_numpy(bool)).any():
        raise table.refusal(whole.label_columns[0], blank, "is no label; fill it in, or delete the row")
    unit = unit_in(table.names[start]) or unit
    last_unit, both = unit_in(table.names[last]) or unit, listed([table.names[start], table.names[last]])
    if (unit == FRAMES) != (last_unit == FRAMES):
        raise InputError(f"{table.path}: of {both}, only one counts frames")
    starts, whole.origin = parse_times(table, start, unit)
    ends, origin = parse_times(table, last, last_unit, None if end is None else whole.origin)
    if origin and not whole.origin:
        raise InputError(f"{table.path}: of {both}, only one holds dates")
    offsets = boris.time_offsets(table)
    rows["start"], rows["end"] = starts - offsets, ends + starts * (end is None) - offsets
    whole.in_frames = unit == FRAMES
