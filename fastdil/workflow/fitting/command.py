"""Turns one command into its runs, one for each split and seed, and sums up their scores."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastdil.workflow import runs
from fastdil.workflow.data.folder import (
    ALL_SPLITS,
    NO_SPLIT,
    DataFolder,
    split_folder,
    split_number,
    splits_in,
)
from fastdil.workflow.files import PathLike, write_json
from fastdil.workflow.fitting.plans import Outcome, Plan, Request
from fastdil.workflow.fitting.resources import share_machine
from fastdil.workflow.fitting.team import Team, joined_team, using_threads
from fastdil.workflow.metrics import Scores, deviations, mean_scores
from fastdil.workflow.reporting import InputError
from fastdil.workflow.runs import starting
from fastdil.workflow.runs.settings import AdamSettings

TEST = "test"  # the row of a single run's scores

Table = dict[str, Scores]  # by the name of the row


class Command(NamedTuple):
    """`train` or `refine`, for one split or all and for one seed or several."""

    prepare: Callable[[Request], Plan]
    execute: Callable[[Plan, Team], Outcome]
    source: Path | None = None  # the runs that it builds on, whose seeds are the default

    def one_split(self, data: PathLike, out: PathLike, **options: Any) -> Scores:
        """The test scores, or their mean if there are several."""
        return _overall(self.run(data, out, **options)[0])

    def run(
        self,
        data: PathLike,
        out: PathLike,
        *,
        split: int | str | Sequence[int | str] | None = None,
        seed: int | Sequence[int] | None = None,
        resume: bool = False,
        background: Sequence[str] | None = None,
        device: str = "auto",
        backend: str = "auto",
        graphs: bool = True,
        jobs: int | None = None,
        **options: Any,
    ) -> tuple[Table, Table]:
        """Checks every run before it trains any. Returns their scores, and those of their backbones."""
        with joined_team(device, backend) as team, ExitStack() as locks:
            with team.together():
                request = Request(DataFolder(data), Path(out), options, None, resume, background)
                groups = self._for_each_seed(request, seed)
                requests = [one for group in groups for one in _for_each_split(group, split)]
                started = [one.out for one in requests if resume and runs.is_run(one.out)]
                for folder in started if team.leads else []:  # before anything in them is read
                    locks.enter_context(starting.locked(folder))
                plans = self._prepare_all(requests)
                if late := [plan.folder for plan in plans if plan.resumed and plan.folder not in started]:
                    raise InputError(
                        f"{late[0]}: another run has started here meanwhile; choose another --out"
                    )
                plans, team = share_machine(
                    plans, team._replace(graphs=graphs), jobs, any_gpu=device in ("auto", "cuda")
                )
                # Every folder exists from now on, which is how --resume knows every seed.
                for plan in plans if team.leads else []:
                    if plan.folder not in started:
                        locks.enter_context(starting.locked(plan.folder))
            titles = ["" if len(plans) == 1 else plan.folder.relative_to(out).as_posix() for plan in plans]
            tasks = (partial(_execute_with_threads, self.execute, plan) for plan in plans)
            results = team.share(dict(zip(titles, tasks, strict=True)))
            seeds, folders = [group.out for group in groups], [plan.folder for plan in plans]
            tables, of_backbones = (
                _tables(request.out, seeds, dict(zip(folders, scores, strict=True)))
                for scores in zip(*results, strict=True)
            )
            for folder, rows in tables.items():
                if team.leads and TEST not in rows:
                    write_json(folder / runs.SCORES, rows)
            return tables[request.out], of_backbones[request.out]

    def _for_each_seed(self, request: Request, given: int | Sequence[int] | None) -> list[Request]:
        """Several seeds get a folder each. Resuming takes in those that have one."""
        out, seeds = request.out, [] if given is None else np.atleast_1d(given).tolist()
        for seed in seeds:
            AdamSettings(seed=seed)  # checks it
        if len(set(seeds)) < len(seeds):
            raise InputError("--seed repeats a value, which would repeat a run")
        if (started := runs.seeds_in(out)) and not request.resume:
            raise InputError(
                f"{out}: holds several seeds; continue them with --resume, or choose another --out"
            )
        seeds = sorted(
            {*started, *(seeds or (runs.seeds_in(self.source) if self.source and not started else []))}
        )
        if len(seeds) < 2:
            return [replace(request, seed=seeds[0] if seeds else None)]
        folders = {seed: runs.seed_folder(out, seed) for seed in seeds}
        _check_group(out, folders.values(), "seed")
        return [replace(request, out=folder, seed=seed) for seed, folder in folders.items()]

    def _prepare_all(self, requests: Sequence[Request]) -> list[Plan]:
        """Runs that have not started follow the settings of those that have."""
        plans: dict[Path, Plan] = {}
        for request in sorted(requests, key=lambda one: not runs.is_run(one.out)):
            if plans:
                first = next(iter(plans.values())).run
                split = first.split if request.split is None else request.split
                options = dict(vars(first.refiner or first.settings))
                request = replace(request, options=options, split=split, background=first.background)
            if request.seed is not None:
                request = replace(request, options=request.options | {"seed": request.seed})
            plans[request.out] = self.prepare(request)
        return [plans[request.out] for request in requests]


def _for_each_split(request: Request, given: Any) -> list[Request]:
    """Several splits get a folder each. Resuming takes in those that have one."""
    named = list(given) if np.ndim(given) else [given]
    splits: list[Any] = request.data.splits() if named == [ALL_SPLITS] else []
    if not splits:
        splits = [NO_SPLIT if one == ALL_SPLITS else split_number(one) for one in named or [None]]
        if len(splits) == 1:
            return [replace(request, split=splits[0])]
        if NO_SPLIT in splits or len(set(splits)) < len(splits):
            raise InputError("--split may be repeated only with different numbers")
    splits += [one for one in splits_in(request.out) if runs.is_run(split_folder(request.out, one))]
    folders = {split: split_folder(request.out, split) for split in sorted(splits)}
    _check_group(request.out, folders.values(), "split")
    return [replace(request, out=folder, split=split) for split, folder in folders.items()]


def _check_group(out: Path, members: Collection[Path], kind: str) -> None:
    if runs.is_run(out):
        raise InputError(f"{out}: holds the run of a single {kind}; choose another --out")
    if not any(runs.is_run(member) or any(map(runs.is_run, member.glob("split_*"))) for member in members):
        starting.check_free(out, *(member.name for member in members))


def _execute_with_threads(execute: Callable[[Plan, Team], Outcome], plan: Plan, team: Team) -> Outcome:
    with using_threads(plan.run.threads):
        return execute(plan, team)


def _tables(out: Path, seeds: Sequence[Path], scores: Mapping[Path, Scores]) -> dict[Path, Table]:
    """The rows of scores for each seed's folder and for `out`, given each run's."""
    tables = {}
    for seed in seeds:
        rows = {folder.name: one for folder, one in scores.items() if folder.parent == seed}
        tables[seed] = {TEST: scores[seed]} if seed in scores else _with_summary(rows)
    if len(seeds) > 1:
        tables[out] = _with_summary({seed.name: _overall(tables[seed]) for seed in seeds})
    return tables


def _with_summary(rows: Table) -> Table:
    spread = {runs.DEVIATION: deviations(rows.values())} if len(rows) > 1 else {}
    return rows | {runs.MEAN: mean_scores(rows.values())} | spread


def _overall(rows: Table) -> Scores:
    return rows[TEST if TEST in rows else runs.MEAN]
