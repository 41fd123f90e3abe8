"""The command line."""

import argparse
import math
from pathlib import Path

import torch

from bench.case import DTYPES, MODES, PEERS, SUITES, Settings

DESCRIPTION = "Measures fastdil beside its peers: prints a table, and writes JSON and a chart."


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=DESCRIPTION)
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
    add("--budget", type=float, default=Settings.budget, metavar="SECONDS", help="of timing for each case")
    add("--rounds", type=int, default=Settings.rounds, metavar="N", help="the least, whatever the budget")
    add("--limit", type=float, default=math.inf, metavar="SECONDS", help="no case starts after this")
    add("--jobs", type=int, metavar="N", help="compiles ahead in N processes; default: 0, up to 12 on a GPU")
    add("--compile-only", action="store_true", help="fills the compilers' caches and times nothing")
    add = parser.add_argument_group("results").add_argument
    add(
        "--out",
        type=Path,
        metavar="FILE",
        help="the JSON, which keeps the cases that are not run; default: results/SUITE-TIME.json",
    )
    add("--resume", action="store_true", help="skips the cases that --out already holds")
    add("--show", nargs="*", type=Path, metavar="FILE", help="prints earlier runs; default: bench/saved/")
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
        rounds=max(1, arguments.rounds),
        patterns=tuple(arguments.case),
        modes=tuple(arguments.mode),
        peers=tuple(arguments.peer),
        checkpoints=tuple(arguments.checkpoint),
        compile_mode=arguments.compile_mode,
        time_wrong=arguments.time_wrong,
    )
