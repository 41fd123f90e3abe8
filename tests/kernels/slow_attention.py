"""The attention kernels compile for each supported chip, in each dtype, narrow and wide."""

import pytest

pytest.importorskip("triton")

from tests.kernels.ahead_of_time import ATTENTION_SCENARIOS, CHIPS
from tests.kernels.support import assert_fit


@pytest.mark.parametrize("scenario", ATTENTION_SCENARIOS)
@pytest.mark.parametrize("architecture", CHIPS)
def test_attention_kernels_fit_the_chip(architecture, scenario):
    assert_fit(architecture, scenario)
