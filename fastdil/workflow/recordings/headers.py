"""Finds the header of a table of features, or of labels, among its first rows."""

from collections.abc import Sequence

from fastdil.workflow.recordings.clocks import clock_unit
from fastdil.workflow.recordings.delimited import MISSING, Header, Row, is_value, words_of
from fastdil.workflow.recordings.sources import matches
from fastdil.workflow.recordings.timing import UNITS

# A column of one of these names holds labels. Among the features, it would give the answers away.
_LABEL_NAMES = ("label", "behavior", "behaviour", "activity", "action", "class", "annotation", "phase")

# Names of columns, as `plain_name` gives them. Of two in one table, the earlier counts.
STARTS = ("start", "begin", "beginning", "onset", "from", "first", "tmin")
ENDS = ("end", "stop", "finish", "offset", "to", "until", "last", "tmax")
DURATIONS = ("duration", "dur", "length")

_TIME_WORDS = {"time", "t", "mm", "ss", "in", *UNITS}


def plain_name(name: str) -> str:
    """'Start time (s)' and 'starttime' give 'start'."""
    return " ".join(word.removesuffix("time") for word in words_of(name) if word not in _TIME_WORDS)


def first_of(names: Row, wanted: Sequence[str]) -> int | None:
    """The column that has the earliest of the `wanted` plain names."""
    plain = list(map(plain_name, names))
    return next((plain.index(name) for name in wanted if name in plain), None)


def is_label_name(name: str) -> bool:
    words = words_of(name)
    return any(
        words in ([one], [f"{one}s"], [one, "name"], [one, "id"], [one, "label"]) for one in _LABEL_NAMES
    )


def find_labels_header(rows: Sequence[Row], width: int, label_columns: Sequence[str]) -> Header:
    def names_intervals(row: Row) -> bool:
        names = set(map(plain_name, row))
        return bool(names & set(STARTS) and names & {*ENDS, *DURATIONS})

    def names_labels(row: Row) -> bool:
        named = any(is_label_name(cell) or matches(cell, label_columns) for cell in row)
        return named and sum(map(bool, row)) >= min(width, 2) and rows.count(row) == 1

    def has_value(row: Row) -> bool:
        return any(is_value(cell) or cell.lower() in ("true", "false") for cell in row)

    for is_header in (names_intervals, names_labels):
        for index, row in enumerate(rows[: 100 if width > 1 else 10]):
            if is_header(row) and not any(map(is_value, row)):
                return Header([row[0].removeprefix("#").strip(), *row[1:]], index + 1)
    first = next((index for index, row in enumerate(rows) if len(row) == width > 1 and has_value(row)), 0)
    used = {c for row in rows[first:] for c in range(1, min(len(row), width)) if row[c]}
    named = [at for at, row in enumerate(rows[:first]) if len(row) == width and all(row[c] for c in used)]
    return Header(rows[named[-1]], named[-1] + 1) if named else Header(None, first)


def find_table_header(rows: Sequence[Row], width: int) -> Header:
    later = [row for row in rows[len(rows) // 2 :] if len(row) == width]
    numeric = [c for c in range(width) if 2 * sum(is_value(row[c]) for row in later) >= len(later)]

    def share_of_values(row: Row) -> float:
        cells = [row[c] for c in numeric if c < len(row) and row[c].lower() not in MISSING]
        return sum(map(is_value, cells)) / len(cells) if cells and 2 * len(row) > width else 0

    first = next((index for index, row in enumerate(rows) if share_of_values(row) == 1), len(rows))
    # A row with a bad cell is still data, but a header may name columns by numbers.
    while (
        first
        and len(row := rows[first - 1]) == width
        and share_of_values(row) >= 0.5
        and not clock_unit(row[0])
    ):
        first -= 1
    names: Row = []
    for row in reversed(rows[:first]):
        row = _as_names(row, width, has_row_names=width - 1 in numeric)
        if 2 * sum(map(bool, row)) < len(numeric) + (len(numeric) > 1):
            break  # a title
        names = [" ".join(filter(None, pair)) for pair in zip(row, names or [""] * len(row), strict=False)]
        # Units, or DeepLabCut's x and y, need the row above them too.
        given = list(filter(None, names))
        if len(set(given)) == len(given) and names[0].strip("[]()") not in (*UNITS, "coords"):
            break
    if not names and first + 1 < len(rows) and _numbers_its_columns(rows[first], rows[first + 1]):
        return Header(rows[first], first + 1)
    if names and names[0].endswith("coords"):
        names[0] = ""
        individuals = next((row for row in rows[:first] if row[0] == "individuals"), [])
        return Header(names, first, [*individuals, *[""] * len(names)][: len(names)])
    return Header(names or None, first)


def _as_names(row: Row, width: int, *, has_row_names: bool) -> Row:
    """Without NumPy's comment mark, and with a place for the row names that R's header leaves out."""
    row = [row[0].removeprefix("#").strip(), *row[1:]]
    if len(row) == width - 1 > 1:
        return ["", *row] if has_row_names else [*row, ""]
    return row if len(row) >= width else []


def _numbers_its_columns(row: Row, below: Row) -> bool:
    """As pandas names columns that have no names."""
    names = row[1:] if not row[0] else row
    counts_up = len(names) > 1 and names == [str(number) for number in range(len(names))]
    return counts_up and (len(names) > 3 or any("." in cell for cell in below))
