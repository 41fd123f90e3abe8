"""Reads ELAN's .eaf files."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from fastdil.workflow.recordings.annotation import Annotation
from fastdil.workflow.reporting import InputError


def read_elan(path: Path) -> Annotation:
    from pympi import Elan

    try:
        document = Elan.Eaf(str(path.absolute()), suppress_version_warning=True)
        rows = pd.DataFrame(list(_entries(document)), columns=["start", "end", "label", "tier"])
        # Where the annotations' clock starts within the media.
        origin = next((int(media.get("TIME_ORIGIN", 0)) for media in document.media_descriptors), 0)
    except OSError:
        raise
    except Exception as error:  # pympi raises this very class
        raise InputError(
            f"{path}: damaged, or not an ELAN file ({error.__context__ or repr(error)})"
        ) from None
    rows[["start", "end"]] = (rows[["start", "end"]].astype(float) + origin) / 1000
    return Annotation(path, rows[rows.label != ""], lambda row: f"{path}, tier {rows.tier[row]!r}")


def _entries(document: Any) -> Iterator[tuple[int | None, int | None, str, str]]:
    """An annotation that refers to another has its times, unless it is one of several that divide it."""
    spans: dict[str, list[int | None]] = {}
    parents: dict[str, str] = {}
    for aligned, referring, *_ in document.tiers.values():
        spans |= {key: [document.timeslots[slot] for slot in entry[:2]] for key, entry in aligned.items()}
        children = Counter(entry[0] for entry in referring.values())
        parents |= {key: entry[0] for key, entry in referring.items() if children[entry[0]] == 1}
    for tier, (aligned, referring, *_) in document.tiers.items():
        labels = {key: entry[2] for key, entry in aligned.items()}
        for key, label in (labels | {key: entry[1] for key, entry in referring.items()}).items():
            for _ in document.tiers:  # no chain of parents is longer
                key = parents.get(key, key)
            start, end = spans.get(key, (None, None))
            yield start, end, (label or "").strip(), tier
