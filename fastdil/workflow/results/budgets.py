"""Time budgets: how long and how often each class occurs in a recording."""

from collections.abc import Sequence

import numpy as np

from fastdil.intervals import runs_of
from fastdil.workflow.data.labels import Labels
from fastdil.workflow.data.record import Clock
from fastdil.workflow.results.formats import decimal
from fastdil.workflow.spreadsheets import for_spreadsheet

BUDGETS = "time_budgets.csv"
COLUMNS = ["recording", "label", "seconds", "share", "bouts", "mean_bout", "first_onset"]


def budget_rows(recording: str, labels: Labels, names: Sequence[str], clock: Clock) -> list[list[str]]:
    """A row for each class, even one that never occurs. Frames with no label count for nothing."""
    starts, ends, classes = runs_of(labels)
    recorded, rows = np.count_nonzero(labels >= 0), []
    for index, name in enumerate(names):
        onsets, frames = starts[classes == index], (ends - starts)[classes == index]
        seconds, share = frames.sum() / clock.fps, frames.sum() / max(recorded, 1)
        timing = [decimal(seconds / len(onsets)), decimal(clock.seconds(onsets[0]))] if seconds else ["", ""]
        figures = [decimal(seconds), decimal(share), str(len(onsets)), *timing]
        rows.append([for_spreadsheet(recording), for_spreadsheet(name), *figures])
    return rows
