"""What a run found, and its JSON form."""

import json
import statistics
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

SAVED = Path(__file__).with_name("saved")  # the results behind docs/performance.md


@dataclass
class Entry:
    """One contestant's figures in one case. With a `failure` it is never ranked."""

    contestant: str
    peer: bool
    graphed: bool = False
    failure: str | None = None
    median_ms: float | None = None
    spread: float | None = None  # half the interquartile range, as a share of the median
    output_error: float | None = None
    gradient_error: float | None = None
    peak_bytes: int | None = None
    saved_bytes: int | None = None
    peak_share: float | None = None  # these two are of eager's bytes
    saved_share: float | None = None
    samples_ms: list[float] = field(default_factory=list)  # each turn's time for one step

    @property
    def ranked(self) -> bool:
        return bool(self.median_ms) and not self.failure

    def summarize(self, eager: "Entry | None") -> None:
        """Works out what follows from the samples and the bytes."""
        if self.samples_ms:
            self.median_ms = statistics.median(self.samples_ms)
        if len(self.samples_ms) > 1:
            low, middle, high = statistics.quantiles(self.samples_ms, n=4, method="inclusive")
            self.spread = (high - low) / 2 / middle
        if eager and eager.peak_bytes and self.peak_bytes is not None:
            self.peak_share = self.peak_bytes / eager.peak_bytes
        if eager and eager.saved_bytes and self.saved_bytes is not None:
            self.saved_share = self.saved_bytes / eager.saved_bytes


@dataclass
class Result:
    label: str
    entries: list[Entry] = field(default_factory=list)
    frames: list[int] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)  # a probe's, or those for each frame
    failure: str | None = None  # of the case as a whole
    seconds: float | None = None  # that the case took, set-up included
    target: float | None = None
    measured_with: dict[str, Any] = field(default_factory=dict)  # where it differs from the report's machine

    def entry(self, contestant: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.contestant == contestant), None)

    def best_peer(self, graphed: bool = False) -> Entry | None:
        timed = [e for e in self.entries if e.peer and e.graphed == graphed and e.ranked]
        return min(timed, key=lambda entry: entry.median_ms or 0, default=None)

    def speedup(self, entry: Entry, graphed: bool = False) -> float | None:
        """Over the fastest of the ungraphed peers, or of the graphed ones."""
        best = self.best_peer(graphed) if entry.ranked else None
        return best.median_ms / entry.median_ms if best and best.median_ms and entry.median_ms else None

    @property
    def sound(self) -> bool:
        """Whether fastdil ran and gave the right values."""
        return self.failure is None and not any(e.failure for e in self.entries if not e.peer)


@dataclass
class Report:
    machine: dict[str, Any]
    results: list[Result] = field(default_factory=list)

    def continued_on(self, machine: dict[str, Any]) -> "Report":
        """For more results to join. Each of these keeps the facts that held when it was measured."""
        for result in self.results:
            facts = self.machine | result.measured_with
            result.measured_with = {name: fact for name, fact in facts.items() if machine.get(name) != fact}
        return Report(machine, self.results)

    def put(self, result: Result) -> None:
        """In the place of an earlier result of the same case, if there is one."""
        self.results = list({one.label: one for one in (*self.results, result)}.values())

    def save(self, path: Path) -> None:
        """Replaces the file in one step, so that a run cut off at any moment leaves a whole one."""
        lines = ",\n".join(json.dumps(asdict(result, dict_factory=_filled)) for result in self.results)
        partial = path.with_suffix(".partial")
        partial.write_text(f'{{"machine": {json.dumps(self.machine)}, "results": [\n{lines}\n]}}\n')
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Report":
        try:
            content = json.loads(path.read_bytes())
            results = [_built(Result, record) for record in content["results"]]
            for result in results:
                result.entries = [_built(Entry, record) for record in result.entries]
            return cls(content["machine"], results)
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{path} holds no results of this benchmark: {error!r}") from None


def _filled(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in items if value not in (None, [], {})}


def _built(kind: Any, record: Any) -> Any:
    return kind(**{one.name: record[one.name] for one in fields(kind) if one.name in record})


def describe_failure(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]
