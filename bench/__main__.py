"""Measures fastdil beside its peers: prints a table, and writes JSON and a chart."""

import argparse
import math
import os
import pickle
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from bench.case import DTYPES, MODES, PEERS, SUITES, Settings
from bench.cases import select
from bench.chart import draw_chart
from bench.machine import describe_machine
from bench.results import Report
from bench.table import print_report, summary
from bench.workers import compile_all, measure_all


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument_group("what to run").add_argument
    add("--suite", nargs="+", choices=SUITES, default=["default"])
    add("--case", nargs="+", default=[], metavar="GLOB", help="names, or labels such as 'ms-tcn++/*/6000'")
    add("--mode", nargs="+", choices=MODES, default=MODES)
    add("--peer", nargs="*", choices=PEERS, default=PEERS, help="with no name, fastdil runs alone")
    add(
        "--checkpoint", nargs="+", type=Path, default=[], metavar="FILE", help="adds cases with these weights"
    )
    add("--list", action="store_true", help="prints the cases' labels and stops")
    add = parser.add_argument_group("how to run it").add_argument
    add("--device", choices=("cpu", "cuda"), help="default: cuda for the gpu suite, otherwise cpu")
    add("--backend", choices=("cpu", "triton", "reference"), help="default: the device's kernels")
    add("--dtype", choices=DTYPES, default="float32", help="the others run under autocast")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--compile-mode", choices=("default", "max-autotune-no-cudagraphs"), default="default")
    add("--time-wrong", action="store_true", help="for tuning: times wrong values too, but never ranks them")
    add = parser.add_argument_group("time").add_argument
    add("--budget", type=float, default=1.5, metavar="SECONDS", help="of timing for each case")
    add("--limit", type=float, default=math.inf, metavar="SECONDS", help="no case starts after this")
    add("--jobs", type=int, metavar="N", help="compiles ahead in N processes; default: 0 on the CPU")
    add("--compile-only", action="store_true", help="fills the compilers' caches and times nothing")
    add = parser.add_argument_group("results").add_argument
    add(
        "--out",
        type=Path,
        metavar="FILE",
        help="the JSON, with the chart beside it; default: build/bench/SUITE.json",
    )
    add("--resume", action="store_true", help="keeps the cases that the JSON already holds")
    add("--show", type=Path, metavar="FILE", help="prints an earlier run's JSON, and draws its chart again")
    return parser


def settings_from(arguments: argparse.Namespace) -> Settings:
    device = arguments.device or ("cuda" if "gpu" in arguments.suite else "cpu")
    return Settings(
        suites=tuple(arguments.suite),
        device=device,
        backend=arguments.backend or ("triton" if device == "cuda" else "cpu"),
        dtype=arguments.dtype,
        threads=arguments.threads,
        budget=arguments.budget,
        patterns=tuple(arguments.case),
        modes=tuple(arguments.mode),
        peers=tuple(arguments.peer),
        checkpoints=tuple(arguments.checkpoint),
        compile_mode=arguments.compile_mode,
        time_wrong=arguments.time_wrong,
    )


def present(report: Report, json_path: Path) -> int:
    """Returns the exit status: 1 if fastdil failed or disagreed anywhere."""
    print_report(report)
    draw_chart(report, json_path.with_suffix(".png"))
    print(f"Results: {json_path}, {json_path.with_suffix('.png')}")
    return 0 if all(result.sound for result in report.results) else 1


def main(argv: Sequence[str] | None = None) -> int:
    start = time.perf_counter()

    def progress(line: str) -> None:
        print(f"[{time.perf_counter() - start:4.0f} s] {line}", file=sys.stderr, flush=True)

    parser = build_parser()
    arguments = parser.parse_args(argv)
    for path in filter(None, [arguments.show, *arguments.checkpoint]):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    if arguments.show:
        return present(Report.load(arguments.show), arguments.show)
    settings = settings_from(arguments)
    try:
        cases = select(settings)
    except (ValueError, pickle.UnpicklingError) as error:
        parser.error(str(error))
    if not cases:
        parser.error("no case matches: --list without --case shows a suite's cases")
    if arguments.list:
        print(*cases, sep="\n")
        return 0
    if settings.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")

    out = arguments.out or Path("build", "bench", f"{'+'.join(settings.suites)}.json")
    report = Report(describe_machine(settings))
    if arguments.resume and out.exists():
        earlier = Report.load(out)
        if earlier.machine != report.machine:
            parser.error(f"{out} was measured with other hardware, versions or settings")
        report.results = [result for result in earlier.results if result.sound or result.label not in cases]
    done = {result.label for result in report.results}
    pending = [case for label, case in cases.items() if label not in done]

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
        report.results.append(result)
        report.save(out)
        progress(summary(result))
        if time.perf_counter() - start > arguments.limit and count < len(pending):
            progress(f"out of time with {len(pending) - count} cases left: --resume runs them")
            break
    return present(report, out)


if __name__ == "__main__":
    sys.exit(main())
