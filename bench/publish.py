"""`python -m bench.publish cpu`: rewrites a device's tables and chart in docs/ from its saved results."""

import argparse
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from bench.case import MODES
from bench.chart import draw_chart
from bench.results import SAVED, Entry, Report, Result
from bench.table import figures_of, milliseconds, share, text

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


def time_of(contestant: str) -> Callable[[Result], str]:
    return lambda result: milliseconds(entry) if (entry := result.entry(contestant)) else ""


def best_peer(graphed: bool) -> Callable[[Result], str]:
    def cell(result: Result) -> str:
        entry = result.best_peer(graphed)
        return f"{entry.contestant.removesuffix('+graph')} {milliseconds(entry)}" if entry else ""

    return cell


def own(result: Result) -> Entry:
    """The documented way to run the case."""
    return result.entry("freeze") or result.entries[0]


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
        **{
            name: time_of(name)
            for name in ("fastdil", "freeze", "eager", "compile", "onnxruntime", "openvino")
        },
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


def rewritten(page: str, report: Report, device: str) -> str:
    """Fills each `<!-- DEVICE PART -->` up to the next `<!-- end -->`."""
    races = [result for result in report.results if result.entries and speedups(result, device)[0]]
    races.sort(key=lambda result: min(filter(None, speedups(result, device))))
    probes = [result for result in report.results if result.figures]
    figures = [[name_of(one), "; ".join(figures_of(one))] for one in probes]
    parts = {
        "headlines": table(headlines(report, device), device),
        "least": table(races[:LEAST_ROWS], device),
        "figures": markdown([["Case", "Figures"], ["---", "---"], *figures], probes),
    }
    pattern = rf"(<!-- {device} (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda found: f"{found[1]}{parts[found[2]]}\n{found[3]}", page, flags=re.DOTALL)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.publish", description=__doc__)
    parser.add_argument("device", choices=HEADLINES)
    device = parser.parse_args().device
    report = Report.load(SAVED / f"{device}.json")
    PAGE.write_text(rewritten(PAGE.read_text("utf-8"), report, device), "utf-8")
    draw_chart(Report(report.machine, headlines(report, device)), PAGE.with_name(f"{device}.png"))


if __name__ == "__main__":
    main()
