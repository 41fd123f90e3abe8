import pytest

from tests.workflow.recordings.support import Lab


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path / "lab")
