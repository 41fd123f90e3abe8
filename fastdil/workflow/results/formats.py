"""Segments in seconds, for a spreadsheet, a video player or ELAN."""

import mimetypes
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from fastdil.workflow.data.record import Clock
from fastdil.workflow.recordings.sources import kind_of
from fastdil.workflow.spreadsheets import csv_text, for_spreadsheet

Format = Literal["csv", "srt", "eaf"]

CSV_HEADER = "start,end,label,confidence\n"
_EAF_HEADER = '<?xml version="1.0" encoding="UTF-8"?>\n'
_WORD_JOINER = "\u2060"  # invisible


def timed_text(
    path: Path, segments: Sequence[Mapping[str, Any]], clock: Clock, media: Path | None = None
) -> str:
    """`segments`, which count frames, in the format that `path`'s suffix names."""
    timed = [(clock.seconds(one["start"]), clock.seconds(one["end"]), one) for one in segments]
    if path.suffix == ".csv":
        return CSV_HEADER + csv_text(
            [decimal(start), decimal(end), for_spreadsheet(one["label"]), one["confidence"]]
            for start, end, one in timed
        )
    # Subtitles and ELAN know no time before zero, and nothing shorter than a millisecond.
    rounded = [(max(round(start * 1000), 0), round(end * 1000), one["label"]) for start, end, one in timed]
    cues = [(start, end, label) for start, end, label in rounded if start < end]
    return _eaf(cues, path, media) if path.suffix == ".eaf" else _srt(cues)


def decimal(value: float) -> str:
    return re.sub(r"0{1,5}$", "", f"{value:.6f}")


def _srt(cues: Sequence[tuple[int, int, str]]) -> str:
    return "".join(
        f"{number}\n{_timestamp(start)} --> {_timestamp(end)}\n{_subtitle(label)}\n\n"
        for number, (start, end, label) in enumerate(cues, 1)
    )


def _timestamp(ms: int) -> str:
    return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02},{ms % 1000:03}"


def _subtitle(label: str) -> str:
    """The format has no escapes, so an invisible character breaks up what players would take for markup."""
    return re.sub(r"[<{\\]|&(?=#?\w+;)|--(?=>)", rf"\g<0>{_WORD_JOINER}", label)


def _eaf(cues: Sequence[tuple[int, int, str]], path: Path, media: Path | None) -> str:
    from pympi import Elan

    document = Elan.Eaf(author="fastdil")
    document.remove_tier("default")
    document.add_tier("fastdil")
    if media and kind_of(media) == "video":
        media = media.absolute()
        same_drive = media.drive == path.absolute().drive
        relative = f"./{Path(os.path.relpath(media, path.parent)).as_posix()}" if same_drive else None
        document.add_linked_file(media.as_uri(), relative, mimetypes.guess_type(media)[0] or "video/*")
    for start, end, label in cues:
        document.add_annotation("fastdil", start, end, label)
    document.properties = [("lastUsedAnnotationId", document.maxaid)]
    return _EAF_HEADER + Elan.to_string(document)
