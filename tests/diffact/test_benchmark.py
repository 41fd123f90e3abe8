import pytest

from bench.case import EAGER, MODES
from bench.cases.diffact import DiffAct
from bench.measure import measure
from tests.bench.support import SETTINGS

SMALL = DiffAct((2, 8, 6, 3, 5, 0.5, 0.5, 0.5, (0, 1)), (16, 3, 2, 8, 8, 3, 0.1), batch=2)


@pytest.mark.parametrize("mode", MODES)
def test_both_sides_of_the_benchmark_compute_the_same(mode):
    entries = measure(SMALL.case("small", mode, 17, peers=EAGER), SETTINGS).entries
    assert [(entry.failure, entry.ranked) for entry in entries] == [(None, True)] * 2
