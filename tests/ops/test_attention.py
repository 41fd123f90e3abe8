"""The attention stage and windowed attention against the float64 reference."""

import math

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from fastdil.spec import WINDOW_FORMS, Window, table_of
from tests.support import (
    AttentionCase,
    WindowCase,
    assert_agree,
    assert_agree_under_dropout,
    assert_identical,
    assert_within_twice_eagers_error,
    attention_stack,
    whole_attention_stage,
)

PADDINGS = [None, "lengths", "bool mask", "float mask"]
LAYOUTS = ["contiguous", "transposed", "sliced", "strided"]
SIZES = [1, 2, 3, 4, 7, 16, 32, 50, 64, 128, 512]


def check_examples(target, check, count):
    """Triton compiles or interprets each case for seconds, so it takes one in ten."""

    @settings(
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=count // 10 if target.backend == "triton" else count,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True))
    def run(random):
        torch.manual_seed(random.getrandbits(32))
        check(random.choice)

    run()


def nothing(name):
    return False


def assert_matches(case, target, **options):
    assert_agree(case.fused(target.device, **options), case.plain(**options))


@pytest.mark.parametrize("form", WINDOW_FORMS)
def test_random_windows_match_the_reference(target, form):
    def check(pick):
        batch, frames = pick([(5, 7), (2, 33), (1, 64), (1, 129), (2, 75), (1, 151)])
        widths = pick([3, 16, 17, 32, 32, 64]), pick([1, 5, 16, 32, 32, 48])
        window = Window(pick(SIZES), form)
        assert_matches(
            WindowCase.random(window, batch, frames, *widths, pick(PADDINGS), pick(LAYOUTS)), target
        )

    check_examples(target, check, 29)


@pytest.mark.parametrize("form", WINDOW_FORMS)
@pytest.mark.parametrize(
    ("size", "padding"), [(6, "float mask"), (64, "lengths"), (100, None), (128, "bool mask")]
)
def test_windows_over_many_blocks_match_the_reference(target, form, size, padding):
    batch, frames = (1, 270) if target.interpreted else (2, 1134)
    assert_matches(WindowCase.random(Window(size, form), batch, frames, 8, 8, padding), target)


@pytest.mark.parametrize(("key_width", "value_width"), [(130, 20), (20, 130)])
def test_wide_heads_match_the_reference(target, key_width, value_width):
    assert_matches(WindowCase.random(Window(8, "official"), 1, 40, key_width, value_width), target)


@pytest.mark.parametrize("form", WINDOW_FORMS)
def test_a_long_window_serves_one_frame(target, form):
    case = WindowCase.random(Window(512, form), 3, 1, 4, 4)
    fused, plain = case.fused(target.device), case.plain()
    assert_agree(*({"all": torch.cat(list(results.values()), 1)} for results in (fused, plain)))


@pytest.mark.parametrize("form", ["official", "paper", "block"])
def test_the_reference_takes_a_window_far_longer_than_the_sequence(native, form):
    """Its square would not fit any memory."""
    assert_matches(WindowCase.random(Window(2**17, form), 1, 5, 2, 2), native)


@pytest.mark.parametrize("form", ["official", "block"])
def test_excluded_places_stay_in_the_denominator(target, form):
    """Every real score is near -14, so that the places outside the sequence weigh as much as the keys."""
    case = WindowCase.random(Window(16, form), 1, 21, 4, 4)
    case.inputs["query"][:, 0], case.inputs["key"][:, 0] = 4, -7
    assert_matches(case, target)


def test_an_excluded_key_with_a_high_score_takes_its_share(target):
    case = WindowCase.random(Window(4, "official"), 1, 20, 4, 4, "bool mask")
    case.inputs["query"][:, 0], case.inputs["key"][:, 0], case.inputs["key"][:, 0, 5::4] = 4, 0, 7
    assert_matches(case, target)


@pytest.mark.parametrize("form", WINDOW_FORMS)
@pytest.mark.parametrize("offset", [-300, 300])
def test_extreme_scores_do_not_overflow(target, form, offset):
    case = WindowCase.random(Window(8, form), 1, 70, 4, 4)
    case.inputs["query"][:, 0], case.inputs["key"][:, 0] = 2, offset
    fused, plain = case.fused(target.device), case.plain()
    assert all(result.isfinite().all() for result in fused.values())
    # A float32 score of 300 is itself rounded by up to 2^-16.
    assert_agree(
        *({name: results[name] for name in ("result", "value")} for results in (fused, plain)), 2**-14
    )


@pytest.mark.parametrize("form", WINDOW_FORMS)
def test_a_query_that_sees_only_masked_keys_gets_zeros(target, form):
    case = WindowCase.random(Window(4, form), 2, 30, 4, 4, "bool mask")
    case.mask[0], case.mask[1, 8:24] = False, False
    fused = case.fused(target.device)
    assert not fused["result"][0].any()
    assert_agree(fused, case.plain())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_windows_in_half_precision_are_within_twice_eagers_error(target, dtype):
    case = WindowCase.random(Window(16, "official"), 2, 70, 32, 32, "lengths")
    fused = case.fused(target.device, dtype)
    assert {result.dtype for result in fused.values()} == {dtype}
    assert_within_twice_eagers_error(fused, case.plain(target.device, dtype), case.plain())


@pytest.mark.parametrize("form", WINDOW_FORMS)
def test_random_stages_match_the_reference(target, form):
    def random_case(pick):
        project_in = pick([True, True, False])
        spec = attention_stack(
            form,
            [pick(SIZES) for _ in range(pick([1, 2, 3]))],
            key_width=pick([1, 8, 17, 32, 32]),
            value_width=pick([1, 8, 24, 32, 32]),
            alpha=pick([1.0, 1.0, math.exp(-3), -0.7]),
            softmax=project_in and pick([False, True]),
            project_in=project_in,
            project_out=pick([True, False]),
            return_features=pick([True, False]),
        )
        return AttentionCase.random(
            spec,
            *pick([(1, 2), (3, 7), (2, 33), (1, 64), (1, 65), (1, 129)]),
            width=pick([3, 16, 17, 32, 48, 64, 64]),
            inputs=pick([2, 7, 19, 70]),
            classes=pick([1, 11, 19]),
            padding=pick(PADDINGS),
            layout=pick(LAYOUTS),
            decoder=pick([False, True]),
        )

    def check(pick):
        cases = (random_case(pick) for _ in range(100))
        assert_matches(next(case for case in cases if case.is_well_conditioned()), target)

    check_examples(target, check, 16)


@pytest.mark.parametrize(
    ("form", "padding", "decoder"), [("official", "float mask", True), ("paper", "lengths", False)]
)
def test_long_deep_stages_match_the_reference(target, form, padding, decoder):
    dilations = [1, 2, 64, 4, 128] if target.interpreted else [1, 4, 32, 128, 256, 512]
    spec = whole_attention_stage(form, dilations, softmax=decoder)
    frames = 70 if target.interpreted else 600
    assert_matches(
        AttentionCase.draw(spec, 1 + (padding == "lengths"), frames, 12, padding=padding, decoder=decoder),
        target,
    )


@pytest.mark.parametrize(
    ("width", "key_width", "value_width", "decoder"),
    [(128, 64, 64, True), (65, 70, 9, False), (20, 9, 70, True)],
)
def test_wide_stages_match_the_reference(target, width, key_width, value_width, decoder):
    spec = attention_stack(
        "official", [4] if target.interpreted and width > 64 else [2, 4], key_width, value_width
    )
    assert_matches(AttentionCase.draw(spec, 1, 11, width, decoder=decoder), target)


@pytest.mark.parametrize("form", WINDOW_FORMS)
def test_one_frame_has_a_norm_of_zero(target, form):
    assert_matches(AttentionCase.random(attention_stack(form, [4]), 2, 1, 16), target)


def test_the_norm_is_summed_stably(target):
    """With a mean 300 times the deviation, float32 sums of squares would be off by a percent."""
    case = AttentionCase.random(attention_stack("paper", [2]), 1, 200 if target.interpreted else 5000, 16)
    case.parameters[table_of(case.spec, case.parameters).convs[0].bias].fill_(300)
    plain = case.plain(wanted=nothing)["features"]
    fused = case.fused(target.device, wanted=nothing)["features"].cpu().double()
    assert (fused - plain).norm() < 2e-4 * (plain - plain.mean(2, keepdim=True)).norm()


def test_a_window_of_one_gives_queries_and_keys_no_gradient(target):
    case = AttentionCase.draw(attention_stack("official", [1]), 1, 20, 16, padding="float mask")
    fused = case.fused(target.device)
    assert not any(fused[name].any() for name in ("query 0", "key 0"))
    assert_agree(fused, case.plain())


@pytest.mark.parametrize("decoder", [False, True])
def test_a_forward_pass_that_saves_nothing_matches_the_reference(target, decoder):
    spec = whole_attention_stage("official", [1, 2, 4])
    assert_matches(
        AttentionCase.draw(spec, 2, 40, 16, padding="lengths", decoder=decoder), target, wanted=nothing
    )


@pytest.mark.parametrize(
    "name", ["x", "context", "parameter 0", "parameter 3", "parameter 16", "parameter 32", "parameter 39"]
)
def test_one_gradient_alone_is_right(target, name):
    case = AttentionCase.draw(whole_attention_stage("official", [2, 4, 8]), 1, 20, 16, decoder=True)
    assert_matches(case, target, wanted=name.__eq__, used=["logits"])


@pytest.mark.parametrize("used", ["logits", "features"])
def test_either_output_may_go_unused(target, used):
    case = AttentionCase.draw(whole_attention_stage("official", [2]), 1, 20, 16, padding="float mask")
    assert_matches(case, target, used=[used])


@pytest.mark.parametrize("decoder", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_stages_in_half_precision_are_within_twice_eagers_error(target, dtype, decoder):
    spec = attention_stack("official", [4, 32], 32, 32)
    case = AttentionCase.steady(spec, 1, 60, 64, decoder=decoder).rounded_to(dtype)
    fused = case.fused(target.device, dtype)
    assert {result.dtype for result in fused.values()} == {dtype}
    assert_within_twice_eagers_error(fused, case.plain(target.device, dtype), case.plain())


@pytest.mark.parametrize(("width", "padding"), [(16, "lengths"), (70, "float mask")])
def test_backward_uses_the_dropout_masks_of_forward(target, width, padding):
    case = AttentionCase.steady(attention_stack("paper", [2, 4, 8]), 1, 37, width, padding=padding)
    case.mask = None if case.mask is None else case.mask.clamp(min=0.5)
    case.spec = case.spec._replace(dropout=[0.5, 0.0, 0.2])
    assert_agree_under_dropout(case, target.device)


def test_the_same_seed_gives_identical_bits(target):
    spec = attention_stack("official", [4, 64], dropout=0.3)
    case, runs = AttentionCase.random(spec, 1, 70 if target.interpreted else 700, 16), []
    for _ in range(2):
        torch.manual_seed(5)
        runs.append(case.fused(target.device))
    assert_identical(*runs)


@pytest.mark.parametrize("place", ["x", "context", 0, 2, 4, 6, 8, 11])
def test_a_nan_is_never_hidden(target, place):
    case = AttentionCase.random(attention_stack("official", [4]), 1, 30, 16, decoder=True)
    poisoned = getattr(case, place) if isinstance(place, str) else case.parameters[place]
    poisoned.view(-1)[poisoned.numel() // 2 + 1] = math.nan
    fused, plain = (run(target.device, wanted=nothing)["features"].cpu() for run in (case.fused, case.plain))
    assert plain.isnan().any()
    assert fused.isnan()[plain.isnan()].all()
