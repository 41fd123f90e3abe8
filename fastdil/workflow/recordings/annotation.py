"""The labels of one recording, whatever file they came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from fastdil.workflow.recordings.delimited import Table
from fastdil.workflow.recordings.sources import name_key
from fastdil.workflow.recordings.timing import Origin


@dataclass
class Annotation:
    path: Path
    # `label`; `start` and `end`, unless each row labels a frame; and perhaps `subject` and `tier`.
    rows: pd.DataFrame
    where: Callable[[int], str]  # names the place of a row, given its index
    in_frames: bool = False
    origin: Origin | None = None  # if the start and the end were dates
    table: Table | None = None
    label_columns: Sequence[int] = ()
    spare_columns: Sequence[int] = ()  # that have no known meaning
    marks: pd.DataFrame | None = None  # by row and behaviour, if each behaviour has a 0/1 column
    is_own: bool = False  # whether the table is the recording itself
    # BORIS times the media files of an observation as if they were one: their names, and their total length.
    playlist: Sequence[str] = ()
    playlist_seconds: float | None = None

    def values_of(self, name: str) -> set[str] | None:
        """What a column holds for this recording, or None if there is no such column."""
        if not self.table or (column := column_named(self.table, name)) is None:
            return None
        return set(self.own_table().text(column))

    def own_table(self) -> Table:
        assert self.table
        return replace(self.table, cells=self.table.cells.loc[self.rows.index])


def column_named(table: Table, name: str) -> int | None:
    return next((c for c, own in enumerate(table.names) if name_key(own) == name_key(name)), None)
