"""Gives pytest one test for each contestant in each case that `--bench` selects."""

import shlex

import pytest

from bench.case import Case
from bench.cases import select
from bench.contestants import contestants
from bench.options import build_parser, settings_from


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--bench", default="--suite quick", help="options of python -m bench, in one string")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    settings = settings_from(build_parser().parse_args(shlex.split(metafunc.config.getoption("bench"))))
    runs = [
        pytest.param(settings, case, contestant, id=f"{label}/{contestant.name}")
        for label, case in select(settings).items()
        if isinstance(case, Case) and not case.environment  # that would take a process of its own
        for contestant in contestants(case, settings)
    ]
    metafunc.parametrize(("settings", "case", "contestant"), runs)
