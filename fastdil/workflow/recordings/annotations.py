"""Reads label files: tables of intervals, one label a row, BORIS's aggregated events and ELAN's tiers."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd

from fastdil.workflow.recordings.delimited import Header, Row, Table, is_value, read_table, words_of
from fastdil.workflow.recordings.options import Options
from fastdil.workflow.recordings.sources import kind_of, name_key, visible_files
from fastdil.workflow.recordings.tables import is_label_name
from fastdil.workflow.recordings.timing import FRAMES, UNITS, parse_times, unit_in
from fastdil.workflow.reporting import InputError, listed, log
from fastdil.workflow.spreadsheets import from_spreadsheet

# Names of columns, without units and the word "time". The earlier of two counts.
_STARTS = ("start", "begin", "beginning", "onset", "from", "first", "tmin")
_ENDS = ("end", "stop", "finish", "offset", "to", "until", "last", "tmax")
_DURATIONS = ("duration", "dur", "length")
_VAGUE_LABELS = ("event", "state", "step", "category", "type", "name", "value", "text", "description")
_SUBJECTS = ("subject", "individual", "participant", "actor", "animal")
_TIERS = ("tier", "track", "annotator", "rater")
_OBSERVATION, _MEDIA = "observation id", ("media file", "media file name")  # BORIS
_TOTALS = ("total length", "total duration", "media duration")
_RECORDINGS = (_OBSERVATION, *_MEDIA, "recording", "recording id", "file", "filename", "file name", "video")
_TIME_WORDS = {"time", "t", "hh", "h", "mm", "ss", "in", *UNITS}


@dataclass
class Annotation:
    """The labels of one recording."""

    path: Path
    # `label`; `start` and `end`, unless each row labels a frame; and perhaps `subject` and `tier`.
    rows: pd.DataFrame
    where: Callable[[int], str]  # names the place of a row, given its index
    in_frames: bool = False
    table: Table | None = None
    # BORIS times the media files of an observation as if they were one: their names, and their total length.
    playlist: Sequence[str] = ()
    playlist_seconds: float | None = None

    def values_of(self, name: str) -> set[str] | None:
        """What a column holds for this recording, or None if there is no such column."""
        if not self.table or (column := _named(self.table, name)) is None:
            return None
        return set(self.own_table().text(column))

    def own_table(self) -> Table:
        assert self.table
        return replace(self.table, cells=self.table.cells.loc[self.rows.index])


def read_annotations(path: Path, recordings: Mapping[str, Path], options: Options) -> dict[str, Annotation]:
    """`path` is one file for all the recordings, or a folder with a file for each."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder of labels")
    ids = {name_key(name): name for name in recordings}
    files = [path]
    if path.is_dir():
        files = [f for f in visible_files(path) if kind_of(f) == "table" or f.suffix.lower() == ".eaf"]
        # A recording's own table may hold its labels, unless an ELAN file beside it does.
        spared = {recordings[f.stem].resolve() for f in files if not kind_of(f) and f.stem in recordings}
        files = [file for file in files if file.resolve() not in spared]
    found: dict[str, Annotation] = {}
    strangers = []
    for file in files:
        # A lone file needs no name, if there is only one recording.
        default = next(iter(recordings)) if len(recordings) == 1 and not path.is_dir() else file.stem
        if file.suffix.lower() == ".eaf":
            parts = [(default, _read_elan(file))]
        elif not path.is_dir() or _id_of(default, ids) or _is_boris(file):
            parts = list(_read_table(file, ids, default, options, is_shared=not path.is_dir()))
        else:
            parts = []
            strangers.append(file.name)
        for name, annotation in parts:
            if not (recording := _id_of(name, ids)):
                strangers.append(name)
            elif found.setdefault(recording, annotation) is not annotation:
                raise InputError(f"{found[recording].path} and {file} both label {recording}; keep one")
    if not found:
        has = f"it names {listed(strangers)}" if strangers else "it holds no table and no .eaf file"
        raise InputError(
            f"{path}: labels none of the recordings, which are {listed(list(recordings))}: {has}"
        )
    if strangers:
        log.warning(f"{path}: left out the labels of {listed(strangers)}, which are not among the recordings")
    _make_frame_ends_exclusive([one.rows for one in found.values() if one.in_frames])
    return found


def _id_of(name: str, ids: Mapping[str, str]) -> str | None:
    """The recording that a name, a file name or a path stands for."""
    file = Path(PureWindowsPath(name).name)
    spellings = [name, file.name, file.stem if kind_of(file) else name]
    return next((ids[key] for key in map(name_key, spellings) if key in ids), None)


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


def _read_elan(path: Path) -> Annotation:
    from pympi import Elan

    try:
        document = Elan.Eaf(str(path.absolute()), suppress_version_warning=True)
        entries = [
            (start, end, label.strip(), tier)
            for tier in document.get_tier_names()
            for start, end, label, *_ in document.get_annotation_data_for_tier(tier)
        ]
        # Where the annotations' clock starts within the media.
        origin = next((int(media.get("TIME_ORIGIN", 0)) for media in document.media_descriptors), 0)
    except OSError:
        raise
    except Exception as error:  # pympi raises this very class
        raise InputError(
            f"{path}: damaged, or not an ELAN file ({error.__context__ or repr(error)})"
        ) from None
    rows = pd.DataFrame(entries, columns=["start", "end", "label", "tier"])
    rows[["start", "end"]] = (rows[["start", "end"]].astype(float) + origin) / 1000
    return Annotation(path, rows[rows.label != ""], lambda row: f"{path}, tier {rows.tier[row]!r}")


def _is_boris(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return _OBSERVATION in file.read(100).lower()


def _read_table(
    path: Path, ids: Mapping[str, str], default: str, options: Options, *, is_shared: bool
) -> Iterator[tuple[str, Annotation]]:
    """Each recording's name and labels. A table that `is_shared` may say in any column whose a row is."""
    label_column, unit = options.label_column, str(options.label_unit)
    table = read_table(path, partial(_find_header, label_column=label_column), as_text=True)
    start, end, duration = (_first_of(table, names) for names in (_STARTS, _ENDS, _DURATIONS))
    label = _named(table, label_column) if label_column else _label_column(table.names)
    if label_column and label is None:
        raise InputError(f"{path}: has no column {label_column!r}, only {listed(table.names)}")
    if start is None and end is None and label is None:
        start, end = _times_by_position(table.cells.tail(50).to_numpy().tolist()) or (None, None)
    if start is not None and end is None and duration is None:
        raise InputError(
            f"{path}: intervals need the columns start and end, but it has {listed(table.names)}"
        )
    if start is not None or (is_shared and len(table.names) > 1):
        table.cells = table.cells[np.any([table.text(c) != "" for c in table.cells], axis=0)]
    others = [c for c in table.cells if c not in (start, end, duration, label) and any(table.text(c))]
    owner = _recording_column(table, others, ids, default, is_shared)
    if label is None:
        others = [c for c in others if c != owner]
        label = others[0] if len(others) == 1 else _first_of(table, _VAGUE_LABELS)
    if label is None:
        raise InputError(
            f"{path}: which of {listed(table.names)} holds the labels? Name it with --label-column"
        )

    rows = pd.DataFrame({"label": table.text(label).map(from_spreadsheet)})
    for role, names in (("subject", _SUBJECTS), ("tier", _TIERS)):
        if (column := _first_of(table, names)) not in (None, label):
            rows[role] = table.text(column)
    if start is not None:
        if (blank := (rows.label == "").to_numpy(bool)).any():
            raise table.refusal(label, blank, "is no label; fill it in, or delete the row")
        unit = unit_in(table.names[start]) or unit
        rows["start"] = parse_times(table, start, unit)
        last = duration if end is None else end
        assert last is not None
        last_unit = unit_in(table.names[last]) or unit
        if (unit == FRAMES) != (last_unit == FRAMES):
            raise InputError(
                f"{path}: of {listed([table.names[start], table.names[last]])}, only one counts frames"
            )
        rows["end"] = parse_times(table, last, last_unit) + rows.start * (end is None)
    whole = Annotation(path, rows, table.where, start is not None and unit == FRAMES, table)
    if owner is None:
        if len(observations := whole.values_of(_OBSERVATION) or ()) > 1:
            raise InputError(f"{path}: holds {len(observations)} observations; name each recording after one")
        yield default, whole
        return
    if (blank := (table.text(owner) == "").to_numpy(bool)).any():
        raise table.refusal(owner, blank, "names no recording")
    names = table.text(owner)
    names = names.map({name: _id_of(name, ids) or name for name in names.unique()})
    playlists = _playlists(table, names) if _plain(table.names[owner]) in _MEDIA else {}
    for name, own in rows.groupby(names, sort=False):
        playlist, seconds = playlists.get(str(name), ((), None))
        yield str(name), replace(whole, rows=own.copy(), playlist=playlist, playlist_seconds=seconds)


def _playlists(table: Table, media: pd.Series) -> dict[str, tuple[list[str], float | None]]:
    """For each media file, all those of its observation in order, and their total length if it is stated."""
    observation, total, start = (_first_of(table, names) for names in ((_OBSERVATION,), _TOTALS, _STARTS))
    if observation is None or start is None:
        return {}
    in_order = media.iloc[np.argsort(parse_times(table, start, "s"), kind="stable")]
    totals = None if total is None else table.text(total).str.replace(",", ".")
    found: dict[str, tuple[list[str], float | None]] = {}
    for _, files in in_order.groupby(table.text(observation)):
        lengths = [] if totals is None else re.findall(r"[\d.]+", totals[files.index[0]])
        playlist = list(files.unique())
        for name in playlist:
            if name in found:
                raise InputError(f"{table.path}: several observations label {name}; export one of them")
            found[name] = playlist, sum(map(float, lengths)) or None
    return found


def _recording_column(
    table: Table, columns: Sequence[int], ids: Mapping[str, str], default: str, is_shared: bool
) -> int | None:
    """The column that names the most recordings. One whose own name says so goes first."""
    known = [c for c in columns if _plain(table.names[c]) in _RECORDINGS]
    if not is_shared:
        known = known if _first_of(table, [_OBSERVATION]) is not None else []
    is_lone = _id_of(default, ids) and len(ids) == 1
    for candidates in (known, columns if is_shared else []):
        counts = {c: len({_id_of(name, ids) for name in table.text(c).unique()} - {None}) for c in candidates}
        # A row's number or a score may happen to equal a recording's name.
        best = max(counts, key=lambda c: (counts[c], -table.text(c).nunique()), default=None)
        if (
            best is not None
            and counts[best]
            and (candidates is known or not (is_lone and default.isdecimal()))
        ):
            return best
    if known and not (_id_of(table.path.stem, ids) and _first_of(table, [_OBSERVATION]) is not None):
        return known[-1]
    if is_shared and not _id_of(default, ids):
        raise InputError(
            f"{table.path}: no column names the recordings, which are {listed(list(ids.values()))}; "
            "add one, or pass a folder with a file of labels for each"
        )
    return None


def _plain(name: str) -> str:
    """'Start time (s)' and 'starttime' give 'start'."""
    return " ".join(word.removesuffix("time") for word in words_of(name) if word not in _TIME_WORDS)


def _first_of(table: Table, wanted: Sequence[str]) -> int | None:
    names = list(map(_plain, table.names))
    return next((names.index(name) for name in wanted if name in names), None)


def _named(table: Table, name: str) -> int | None:
    return next((c for c, own in enumerate(table.names) if name_key(own) == name_key(name)), None)


def _label_column(names: Row) -> int | None:
    """Of a class's name and its number, the name."""
    found = [c for c, name in enumerate(names) if is_label_name(name)]
    return min(found, key=lambda c: (name_key(names[c]) != "label", "id" in words_of(names[c])), default=None)


def _times_by_position(rows: Sequence[Row]) -> tuple[int, int] | None:
    """Without names to go by, the only two columns of numbers are the start and the end."""
    rows = [row for row in rows if any(row)]
    width = min(map(len, rows), default=0)
    numeric = [c for c in range(width) if 2 * sum(is_value(row[c].strip()) for row in rows) > len(rows)]
    return (numeric[0], numeric[1]) if width > 2 and len(numeric) == 2 and np.ptp(numeric) == 1 else None


def _find_header(rows: Sequence[Row], width: int, label_column: str | None) -> Header:
    def names_intervals(row: Row) -> bool:
        names = set(map(_plain, row))
        return bool(names & set(_STARTS) and names & {*_ENDS, *_DURATIONS})

    def names_labels(row: Row) -> bool:
        named = any(is_label_name(cell) or name_key(cell) == name_key(label_column or "\0") for cell in row)
        return named and sum(map(bool, row)) >= min(width, 2) and rows.count(row) == 1

    for is_header in (names_intervals, names_labels):
        for index, row in enumerate(rows[: 100 if width > 1 else 10]):
            if is_header(row) and not any(map(is_value, row)):
                return Header([row[0].removeprefix("#").strip(), *row[1:]], index + 1)
    first = next(
        (index for index, row in enumerate(rows) if len(row) == width > 1 and any(map(is_value, row))), 0
    )
    has_names = first and len(rows[first - 1]) == width and all(rows[first - 1][1:])
    return Header(rows[first - 1] if has_names else None, first)
