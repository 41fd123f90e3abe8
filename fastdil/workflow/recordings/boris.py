"""What is particular to the tables that BORIS exports."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from fastdil.workflow.recordings.annotation import Annotation, column_named
from fastdil.workflow.recordings.delimited import Table, open_table
from fastdil.workflow.recordings.headers import STARTS, first_of
from fastdil.workflow.recordings.timing import Timeline
from fastdil.workflow.reporting import InputError, listed

OBSERVATION, MEDIA = "observation id", ("media file", "media file name")
EXPORT_ADVICE = "in BORIS, choose Observations > Export events > Aggregated events, and pass that table"

_TOTALS = ("media duration", "total length", "total duration")
_NO_MEDIA = "Not found"  # the media file of an event that the time offset has moved past the media's end
_SLACK_SECONDS = 1.0

Playlists = dict[str, tuple[list[str], float | None]]


def is_export(path: Path) -> bool:
    try:
        with open_table(path) as file:
            return OBSERVATION in file.read(100).lower()
    except (InputError, UnicodeDecodeError):
        return False


def check_not_tabular(table: Table) -> None:
    """That export has one row where a behaviour starts, and another where it stops."""
    column = first_of(table.names, ("status", "behavior type"))
    if column is not None and set(table.text(column)) & {"START", "STOP"}:
        raise InputError(f"{table.path}: is a tabular export, with starts and stops apart; {EXPORT_ADVICE}")


def time_offsets(table: Table) -> np.ndarray | float:
    """What BORIS added to the player's time in each row."""
    column = column_named(table, "Time offset (s)")
    if column is None or first_of(table.names, [OBSERVATION]) is None:
        return 0.0
    values, is_text = table.parse_numbers(column)
    if is_text.any():
        raise table.refusal(column, is_text, "is not a number of seconds")
    return np.nan_to_num(values)


def read_playlists(table: Table, media: pd.Series, passed: Collection[str]) -> tuple[pd.Series, Playlists]:
    """Each row's media file. For each of those, all of its observation's in order, and their total length."""
    observation, total, start = (first_of(table.names, names) for names in ([OBSERVATION], _TOTALS, STARTS))
    if observation is None or start is None:
        return media, {}
    in_order = media.iloc[np.argsort(table.parse_numbers(start)[0], kind="stable")]
    totals = None if total is None else table.text(total).str.replace(",", ".")
    found: Playlists = {}
    for _, files in in_order.groupby(table.text(observation)):
        files = files.mask(files == _NO_MEDIA).ffill().bfill().fillna(_NO_MEDIA)
        in_order[files.index] = files
        # A bar begins the files of the next player, which play at the same time.
        lengths = [] if totals is None else re.findall(r"[\d.]+", totals[files.index[0]].split("|")[0])
        playlist = list(files.unique())
        for name in playlist:
            if name in found and name in passed:
                raise InputError(
                    f"{table.path}: several observations label {name}; "
                    "choose one with --where 'Observation id=NAME'"
                )
            found[name] = playlist, sum(map(float, lengths)) or None
    return in_order[media.index], found


def unchain(annotations: Mapping[str, Annotation], timelines: Mapping[str, Timeline]) -> None:
    """Moves the times, which run on through an observation's media files, to each file's own clock."""
    for recording, one in annotations.items():
        if not one.playlist:
            continue
        lengths = [
            timelines[name].end - timelines[name].clock.start for name in one.playlist if name in timelines
        ]
        total = one.playlist_seconds or sum(lengths)
        if len(one.playlist) == 1 and total <= lengths[0] + _SLACK_SECONDS:
            continue
        if len(lengths) < len(one.playlist) or abs(sum(lengths) - total) > _SLACK_SECONDS:
            stated = f" and last {total:g} s" if one.playlist_seconds else ""
            raise InputError(
                f"{one.path}: BORIS's times run on through an observation's media files, which include "
                f"{listed(one.playlist)}{stated}, but the recordings of those names last {sum(lengths):g} s; "
                "pass them all, or join them into one recording that is named after the observation"
            )
        one.rows = one.rows.copy()
        one.rows[["start", "end"]] -= sum(lengths[: one.playlist.index(recording)])
