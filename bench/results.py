"""What a run found, and its JSON form."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Entry:
    """One contestant's figures in one case. With a `failure` it is never ranked."""

    contestant: str
    peer: bool
    graphed: bool = False
    failure: str | None = None
    output_error: float | None = None
    gradient_error: float | None = None
    peak_bytes: int | None = None
    saved_bytes: int | None = None
    samples_ms: list[float] = field(default_factory=list)  # each turn's time for one step

    @property
    def ranked(self) -> bool:
        return bool(self.samples_ms) and not self.failure

    @property
    def median_ms(self) -> float | None:
        return statistics.median(self.samples_ms) if self.samples_ms else None

    @property
    def spread(self) -> float | None:
        """Half the interquartile range, as a share of the median."""
        if len(self.samples_ms) < 2:
            return None
        low, middle, high = statistics.quantiles(self.samples_ms, n=4, method="inclusive")
        return (high - low) / 2 / middle


@dataclass
class Result:
    label: str
    entries: list[Entry] = field(default_factory=list)
    frames: list[int] = field(default_factory=list)
    target: float | None = None
    absent_peers: list[str] = field(default_factory=list)  # left out on request, or failed
    figures: dict[str, float] = field(default_factory=dict)  # a probe's, or those for each frame
    failure: str | None = None  # of the case as a whole
    seconds: float = 0.0  # that the case took, set-up included

    def best_peer(self, graphed: bool) -> Entry | None:
        timed = [e for e in self.entries if e.peer and e.graphed == graphed and e.ranked]
        return min(timed, key=lambda entry: entry.median_ms or 0, default=None)

    def speedup(self, entry: Entry) -> float | None:
        """Over the fastest peer that is graphed if `entry` is, and ungraphed if it is not."""
        best = self.best_peer(entry.graphed) if entry.ranked else None
        return best.median_ms / entry.median_ms if best and best.median_ms and entry.median_ms else None

    def share_of_eager(self, entry: Entry, figure: str) -> float | None:
        own = getattr(entry, figure)
        eager = next((getattr(e, figure) for e in self.entries if e.contestant == "eager"), None)
        return own / eager if own is not None and eager else None

    @property
    def sound(self) -> bool:
        """Whether fastdil ran and agreed with float64."""
        return self.failure is None and not any(e.failure for e in self.entries if not e.peer)


@dataclass
class Report:
    machine: dict[str, Any]
    results: list[Result] = field(default_factory=list)

    def save(self, path: Path) -> None:
        """Replaces the file in one step, so that a run cut off at any moment leaves a whole one."""
        content = asdict(self)
        for result, record in zip(self.results, content["results"], strict=True):
            for entry, figures in zip(result.entries, record["entries"], strict=True):
                figures.update(median_ms=entry.median_ms, spread=entry.spread, speedup=result.speedup(entry))
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(content, indent=1))
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Report":
        content = json.loads(path.read_text())
        results = [Result(**record) for record in content["results"]]
        for result, record in zip(results, content["results"], strict=True):
            stored = Entry.__dataclass_fields__
            result.entries = [Entry(**{key: entry[key] for key in stored}) for entry in record["entries"]]
        return cls(content["machine"], results)


def describe_failure(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]
