"""Weights that are packed once, in whichever layouts the lengths call for."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastdil
from fastdil import reference
from fastdil.backends import cpu
from fastdil.frozen_stages import FrozenStage
from tests.csrc.support import large_case
from tests.support import (
    FORMS,
    AttentionCase,
    assert_agree,
    stack,
    whole_attention_stage,
    whole_stage,
    with_layout,
)

LENGTHS = [300, 1, 7, 40, 151, 700, 2, 299]


def assert_serves(frozen, frames, layout="contiguous"):
    x = with_layout(torch.randn(1, frozen.parameters[0].shape[1], frames), layout)
    exact = reference.stage(frozen.spec, x.double(), [p.double() for p in frozen.parameters])
    assert_agree({"logits": frozen(x, None, None).logits}, {"logits": exact.logits})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("width", "options"),
    [(64, {}), (21, {"kernel_size": 5, "softmax": True}), (16, {"causal": True}), (110, {})],
)
def test_each_length_gets_weights_that_fit_it(each_set, threads, paths, form, width, options):
    threads(3)
    case = large_case(whole_stage(form, [1, 150, 75, 2, 8, 8], **options), 1, 1, width, inputs=150)
    frozen = FrozenStage(case.spec, case.parameters)
    for frames in LENGTHS:
        assert_serves(frozen, frames, "transposed" if frames % 2 else "contiguous")
    paths()
    assert_serves(frozen, 700)
    assert paths() & {"kept", "folded"} == {"kept"}


@pytest.mark.parametrize(("count", "path"), [(4, "kept"), (5, "by_channels")])
def test_few_frames_of_a_wide_layer_are_divided_by_channels_only_among_many_threads(
    best_set, threads, paths, count, path
):
    threads(count)
    case = large_case(stack("official", [1, 2]), 1, 1, 130)
    frozen, x = FrozenStage(case.spec, case.parameters), torch.randn(1, 130, 7)
    for _ in range(2):
        result = frozen(x, None, None).features
    assert paths() & {"kept", "by_channels"} == {path}
    exact = reference.stage(case.spec, x.double(), [p.double() for p in frozen.parameters])
    assert_agree({"features": result}, {"features": exact.features})


def test_kept_weights_are_not_read_again(each_set):
    spec = whole_attention_stage("official", [1, 2, 16])
    for case in (
        large_case(whole_stage("official", [1, 2]), 1, 99, 32),
        AttentionCase.random(spec, 1, 99, 32),
    ):
        frozen = FrozenStage(case.spec, case.parameters)
        before = frozen(case.x, None, None).logits
        for weight in frozen.parameters[:-2:2]:
            if weight.shape[2] == 3 or weight is frozen.parameters[0] or case.spec is spec:
                weight.zero_()
        assert torch.equal(frozen(case.x, None, None).logits, before)


def test_each_instruction_set_keeps_its_own(best_set):
    case = large_case(whole_stage("residual", [1, 2]), 1, 1, 48)
    frozen = FrozenStage(case.spec, case.parameters)
    for name in cpu.instruction_sets() * 2:
        with cpu.use_instruction_set(name):
            assert_serves(frozen, 100)


def test_threads_may_prepare_the_same_weights_at_once(best_set):
    case = large_case(whole_stage("official", [1, 150, 75, 2]), 1, 1, 64)

    def serve(frozen, frames):
        with fastdil.use_backend("cpu"):
            assert_serves(frozen, frames)

    with ThreadPoolExecutor(4) as pool:
        for frozen in (FrozenStage(case.spec, case.parameters) for _ in range(3)):
            list(pool.map(serve, [frozen] * 8, [300] * 4 + LENGTHS[2:6]))
