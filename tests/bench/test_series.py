"""The cases for other libraries' networks run, and agree with their plain forms."""

import pytest

from bench.cases.series import NETWORKS, UNTUNED
from bench.measure import measure
from tests.bench.support import SETTINGS


@pytest.mark.parametrize("mode", ["training", "inference"])
@pytest.mark.parametrize("network", [NETWORKS["tcn-25"], NETWORKS["gelu-blocks"], UNTUNED[7]])
def test_a_small_form_of_a_case_is_wholly_swapped_and_ranked(network, mode):
    case = network._replace(depth=2, batch=2, frames=40).case("small", mode, peers=())
    entries = measure(case, SETTINGS).entries
    expected = ["swapped"] if mode == "training" else ["frozen", "swapped"]
    assert {entry.contestant: entry.failure for entry in entries} == dict.fromkeys(expected)
    assert all(entry.ranked for entry in entries)
