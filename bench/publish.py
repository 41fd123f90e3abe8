"""`python -m bench.publish cpu`: rewrites the tables and chart in docs/ from one saved file."""

import argparse
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from bench.case import MODES
from bench.cases import matches
from bench.chart import draw_chart
from bench.results import SAVED, Entry, Report, Result
from bench.table import milliseconds, share, text, three_digits

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
LEAST_ROWS = 5
HEADLINES = {
    "cpu": [
        *("ms-tcn++/training/1000", "ms-tcn++/training/6000", "ms-tcn++/training/changing"),
        *("ms-tcn/training/6000", "asformer/training/6000", "asrf/training/6000"),
        *("ms-tcn++/inference/1000", "ms-tcn++/inference/6000", "ms-tcn++/inference/changing"),
        *("ms-tcn/inference/6000", "asformer/inference/6000", "asrf/inference/6000"),
        *(f"{name}-bfloat16/{mode}/6000" for mode in MODES for name in ("ms-tcn++", "asformer", "asrf")),
    ],
    "gpu": [
        *(f"ms-tcn++/training/{frames}" for frames in (1000, 6000, 54000, "changing")),
        *("ms-tcn/training/6000", "bfloat16/training/6000", "asformer/training/changing"),
        *(f"ms-tcn++/inference/{frames}" for frames in (1000, 6000, "changing")),
        *("ms-tcn/inference/6000", "asformer/inference/changing"),
    ],
}


def time_of(*contestants: str) -> Callable[[Result], str]:
    """Of the first that took part."""
    return lambda result: next(map(milliseconds, filter(None, map(result.entry, contestants))), "")


def best_peer(graphed: bool) -> Callable[[Result], str]:
    def cell(result: Result) -> str:
        entry = result.best_peer(graphed)
        return f"{entry.contestant.removesuffix('+graph')} {milliseconds(entry)}" if entry else ""

    return cell


def own(result: Result) -> Entry:
    """The documented way to run the case."""
    return result.entry("freeze") or result.entry("frozen") or result.entries[0]


def graphed(result: Result) -> Entry | None:
    return result.entry("TrainStep") or result.entry("freeze") or result.entry("fastdil+graph")


def speedups(result: Result, device: str) -> tuple[float | None, float | None]:
    """Without graphs and with them."""
    if device == "cpu":
        return result.speedup(own(result)), None
    replayed = graphed(result)
    return result.speedup(result.entries[0]), result.speedup(replayed, graphed=True) if replayed else None


COLUMNS: dict[str, dict[str, Callable[[Result], str]]] = {
    "cpu": {
        "fastdil": time_of("fastdil", "swapped"),
        "freeze": time_of("freeze", "frozen"),
        **{name: time_of(name) for name in ("eager", "compile", "onnxruntime", "openvino")},
        "Speed-up": lambda result: text(speedups(result, "cpu")[0], "{:.2f}x"),
    },
    "gpu": {
        "fastdil": time_of("fastdil"),
        "Fastest peer": best_peer(graphed=False),
        "Speed-up": lambda result: text(speedups(result, "gpu")[0], "{:.1f}x"),
        "Graphed": lambda result: milliseconds(entry) if (entry := graphed(result)) else "",
        "Fastest graphed peer": best_peer(graphed=True),
        "Graphed speed-up": lambda result: text(speedups(result, "gpu")[1], "{:.1f}x"),
    },
}


def name_of(result: Result) -> str:
    return f"`{result.label}`{' †' * bool(result.measured_with)}"


def table(results: list[Result], device: str) -> str:
    cells = {"Case": name_of, **COLUMNS[device], "Peak memory": lambda one: share(one.entries[0].peak_share)}
    headings = [heading for heading, cell in cells.items() if any(map(cell, results))]
    rows = [[cells[heading](result) for heading in headings] for result in results]
    return markdown([headings, ["---"] + ["--:"] * (len(headings) - 1), *rows], results)


def markdown(rows: Iterable[Iterable[str]], results: list[Result]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    if any(result.measured_with for result in results):
        lines += ["", "† From an earlier run, whose versions `python -m bench --show` names."]
    return "\n".join(lines)


def headlines(report: Report, device: str) -> list[Result]:
    by_label = {result.label: result for result in report.results}
    return [by_label[label] for label in HEADLINES[device] if label in by_label]


def figures(results: list[Result]) -> str:
    """A column for each case, and a row for each figure."""
    names = dict.fromkeys(name for result in results for name in result.figures)
    rows = [[name, *(three_digits(one.figures[name]) for one in results)] for name in names]
    return markdown([["", *map(name_of, results)], ["---"] + ["--:"] * len(results), *rows], results)


def rewritten(page: str, report: Report, name: str) -> str:
    """Fills each `<!-- NAME PART PATTERNS... -->` up to the next `<!-- end -->`."""
    device = name.split("-")[0]  # as in "cpu-zen3"

    def filled(found: re.Match[str]) -> str:
        part, *patterns = found[2].split()
        chosen = [result for result in report.results if matches(result.label, tuple(patterns))]
        if part == "least":
            chosen = [result for result in chosen if result.entries and speedups(result, device)[0]]
            chosen = sorted(chosen, key=lambda one: min(filter(None, speedups(one, device))))[:LEAST_ROWS]
        elif part == "headlines":
            chosen = headlines(report, device)
        return f"{found[1]}{figures(chosen) if part == 'figures' else table(chosen, device)}\n{found[3]}"

    return re.sub(rf"(<!-- {name} ([^>]+) -->\n).*?(<!-- end -->)", filled, page, flags=re.DOTALL)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.publish", description=__doc__)
    parser.add_argument("name", choices=sorted(path.stem for path in SAVED.glob("*.json")))
    name = parser.parse_args().name
    report = Report.load(SAVED / f"{name}.json")
    PAGE.write_text(rewritten(PAGE.read_text("utf-8"), report, name), "utf-8")
    if name in HEADLINES:
        draw_chart(Report(report.machine, headlines(report, name)), PAGE.with_name(f"{name}.png"))


if __name__ == "__main__":
    main()
