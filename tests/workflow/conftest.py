from typing import NamedTuple

import pytest

from fastdil.cli import main
from fastdil.workflow.training import train
from tests.workflow.support import TINY, write_data


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def assert_refused(self, *phrases):
        """A non-zero exit, with one message that holds every phrase."""
        assert self.status == 1
        (message,) = [line for line in self.err.splitlines() if line.startswith("error: ")]
        for phrase in phrases:
            assert str(phrase) in message

    @property
    def notes(self):
        return [line for line in self.err.splitlines() if line.startswith("note: ")]


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def clean_run(tmp_path_factory):
    """Trained on the unchanged data folder. Read only."""
    folder = tmp_path_factory.mktemp("clean")
    train(write_data(folder / "data"), folder / "run", **TINY)
    return folder / "run"
