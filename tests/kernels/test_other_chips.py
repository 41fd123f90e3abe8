"""The tiles chosen for other GPUs give the same values on whatever runs here."""

from unittest import mock

import pytest

from fastdil.kernels.host import chip
from tests.support import FORMS, StageCase, assert_agree, whole_stage


@pytest.mark.parametrize("form", FORMS)
def test_amperes_tiles_match_the_reference(triton_target, form):
    case = StageCase.draw(whole_stage(form, [1, 40], softmax=True), 2, 45, 64, padding="lengths")
    with mock.patch.object(chip, "of", return_value=chip.Chip(84, 101376, hopper=False)):
        assert_agree(case.fused(triton_target.device), case.plain())
