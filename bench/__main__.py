"""`python -m bench`: runs the chosen cases, saving each result as it arrives."""

import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from bench.cases import matches, select
from bench.chart import draw_chart
from bench.machine import describe_machine
from bench.options import build_parser, settings_from
from bench.results import SAVED, Report
from bench.table import print_report, summary
from bench.workers import compile_all, measure_all


def present(report: Report, json_path: Path) -> int:
    """Returns the exit status: 1 if fastdil failed or disagreed anywhere."""
    print_report(report)
    draw_chart(report, json_path.with_suffix(".png"))
    print(f"Results: {json_path}, {json_path.with_suffix('.png')}")
    return 0 if all(result.sound for result in report.results) else 1


def show(paths: Sequence[Path], patterns: tuple[str, ...]) -> int:
    """Prints earlier runs and draws their charts. With no path, prints the saved ones."""
    status = 0
    for path in paths or sorted(SAVED.glob("*.json")):
        report = Report.load(path)
        report.results = [result for result in report.results if matches(result.label, patterns)]
        if paths:
            status |= present(report, path)
        else:
            print_report(report)
            print()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    start = time.perf_counter()

    def progress(line: str) -> None:
        print(f"[{time.perf_counter() - start:4.0f} s] {line}", file=sys.stderr, flush=True)

    parser = build_parser()
    arguments = parser.parse_args(argv)
    for path in (*(arguments.show or ()), *arguments.checkpoint):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    if arguments.resume and not arguments.out:
        parser.error("--resume needs --out, the JSON to go on with")
    if arguments.out and arguments.out.suffix != ".json":
        parser.error(f"--out must name a .json file, got {arguments.out}")
    settings = settings_from(arguments)
    try:
        if arguments.show is not None:
            return show(arguments.show, settings.patterns)
        cases = select(settings)
        earlier = Report.load(arguments.out) if arguments.out and arguments.out.exists() else Report({})
    except ValueError as error:
        parser.error(str(error))
    if not cases:
        parser.error("no case matches: --list without --case shows a suite's cases")
    if arguments.list:
        print(*cases, sep="\n")
        return 0
    if settings.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")

    out = arguments.out or Path(
        "results", f"{'+'.join(settings.suites)}-{time.strftime('%Y%m%d-%H%M%S')}.json"
    )
    stored = earlier.continued_on(describe_machine(settings))
    done = [one for one in stored.results if one.label in cases and one.sound and not one.measured_with]
    report = Report(stored.machine, done if arguments.resume else [])
    pending = [case for case in cases.values() if all(case.label != one.label for one in report.results)]

    jobs = arguments.jobs
    if jobs is None:
        jobs = min(12, os.cpu_count() or 1) if settings.device == "cuda" else 0
    if jobs or arguments.compile_only:
        for line in compile_all(pending, settings, max(jobs, 1)):
            progress(line)
    if arguments.compile_only:
        return 0

    out.parent.mkdir(parents=True, exist_ok=True)
    for count, result in enumerate(measure_all(pending, settings), 1):
        report.put(result)
        stored.put(result)
        stored.save(out)
        progress(summary(result))
        if time.perf_counter() - start > arguments.limit and count < len(pending):
            progress(f"out of time with {len(pending) - count} cases left: --resume runs them")
            break
    return present(report, out)


if __name__ == "__main__":
    sys.exit(main())
