"""The choices that only the C++ kernels make: by length, by width and by thread count."""

import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fastdil
from fastdil import functional
from fastdil.backends import cpu
from fastdil.spec import parameter_table
from tests.csrc.support import WINOGRAD, large_case
from tests.support import (
    FORMS,
    StageCase,
    assert_agree,
    assert_identical,
    assert_within_twice_eagers_error,
    fill_padding,
    stack,
    whole_stage,
    with_layout,
)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("method", "dilation", "options"),
    [
        ("f6_3", 1, {}),
        ("f4_3", 75, {}),
        ("f2_3", 2, {"causal": True}),
        ("f4_5", 1, {"kernel_size": 5}),
        ("direct", 250, {}),
    ],
)
def test_each_method_matches_the_reference(each_set, threads, paths, form, method, dilation, options):
    threads(3)
    case = large_case(whole_stage(form, [dilation] * 2, **options), 3, 300, 64, "float mask")
    assert_agree(case.fused("cpu"), case.plain())
    taken = paths()
    assert taken & {"direct", *WINOGRAD} == {method}
    assert ("folded" in taken) == (form == "official")


# From one that takes the largest tiles to one that leaves a single tap, with 300 frames.
DILATIONS = [1, 75, 150, 250, 300, 2]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("width", "padding", "options"),
    [
        (64, "float mask", {"softmax": True}),
        (75, "lengths", {"replicate": True}),
        (24, "lengths", {"kernel_size": 5}),
        (16, None, {"kernel_size": 9, "replicate": True}),
        (40, "bool mask", {"kernel_size": 4, "causal": True}),
        (40, "bool mask", {"kernel_size": 6, "causal": True}),
        (100, None, {}),
        (32, "lengths", {"kernel_size": 1}),
    ],
)
def test_every_option_matches_the_reference_on_several_threads(
    each_set, threads, form, width, padding, options
):
    threads(3)
    case = large_case(whole_stage(form, DILATIONS, **options), 3, 300, width, padding)
    assert_agree(case.fused("cpu"), case.plain())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("frames", "special"), [(3, {"unpacked"}), (14, set())])
def test_threads_divide_the_channels_of_a_short_sequence(each_set, threads, paths, form, frames, special):
    threads(3)
    case = large_case(whole_stage(form, [1, 2, 8, 1]), 1, frames, 150)
    assert_agree(case.fused("cpu"), case.plain())
    assert paths() - {"sparse"} == {"by_channels"} | special


@pytest.mark.parametrize("width", [12, 104])
@pytest.mark.parametrize(
    ("padding", "options"),
    [
        (None, {}),
        ("lengths", {"kernel_size": 5}),
        ("float mask", {"causal": True}),
        (None, {"kernel_size": 1}),
    ],
)
def test_the_near_convolution_of_a_folded_layer_takes_the_far_ones_anchor(
    each_set, paths, width, padding, options
):
    """On either side, the far one keeps some of its other taps or none."""
    dilations = [200, 3, 3, 200, 300, 4, 4, 300, 280, 290, 140, 1]
    case = large_case(whole_stage("official", dilations, **options), 3, 300, width, padding)
    assert_agree(case.fused("cpu"), case.plain())
    assert "shared_anchor" in paths()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [1, 7, 64])
@pytest.mark.parametrize(
    ("batch", "frames", "width"), [(1, 2500, 32), (150, 9, 48), (2, 40, 300), (1, 450, 130)]
)
def test_any_thread_count_matches_the_reference(best_set, threads, form, count, batch, frames, width):
    case = large_case(
        whole_stage(form, [2, 2, 1, 16]), batch, frames, width, "lengths" if batch > 1 else None
    )
    expected = case.plain()
    threads(count)
    assert_agree(case.fused("cpu"), expected)


def test_threads_with_few_frames_each_add_no_scratch(best_set, threads):
    case, largest = large_case(stack("residual", [1]), 1, 640, 128), {}
    for count in (4, 20, 64):
        threads(count)
        with mock.patch.object(cpu.extension, "_allocate", wraps=cpu.extension._allocate) as allocate:
            case.fused("cpu")
        largest[count] = allocate.call_args.args[0]  # of the backward pass
    assert largest[4] < largest[20] == largest[64]


@pytest.mark.parametrize("index", range(16))
@pytest.mark.parametrize("form", ["official", "paper"])
@pytest.mark.parametrize(("frames", "width"), [(200, 16), (200, 64), (40, 130)])
def test_one_gradient_alone_is_right_in_a_dual_stage(best_set, form, frames, width, index):
    case, wanted = large_case(whole_stage(form, [1, 4, 2, 2]), 1, frames, width), f"parameter {index}".__eq__
    assert_agree(case.fused("cpu", wanted=wanted), case.plain(wanted=wanted))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("padding", "options"),
    [
        ("float mask", {}),
        ("lengths", {"kernel_size": 5}),
        (None, {"kernel_size": 4, "causal": True}),
        (None, {"replicate": True}),
    ],
)
def test_wide_filters_are_right_chunk_by_chunk(each_set, threads, paths, form, padding, options):
    threads(3)
    case = large_case(whole_stage(form, [1, 15, 30, 60], **options), 2, 60, 203, padding)
    if padding == "lengths":
        case.lengths = case.lengths.clamp(min=20)  # enough frames to transform
        case.x = fill_padding(case.x.nan_to_num(), case.lengths)
    assert_agree(case.fused("cpu"), case.plain())
    assert paths() & {"by_channels", "wide"} == {"by_channels"} | (
        set() if "replicate" in options else {"wide"}
    )


# 1,024 frames put the channels 4 KB apart, so that they are copied rather than read in place.
@pytest.mark.parametrize(("batch", "frames"), [(1, 1024), (1, 1100), (9, 70)])
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "sliced", "strided"])
def test_many_features_are_projected_from_any_layout(each_set, threads, paths, layout, batch, frames):
    threads(2)
    case = large_case(whole_stage("residual", [1]), batch, frames, 20, "lengths" if batch > 1 else None, 301)
    case.layout = layout
    case.fused("cpu", wanted=lambda name: False)
    is_copied = layout == "strided" or (frames == 1024 and layout != "transposed")
    assert ("in_place" in paths()) != is_copied
    assert_agree(case.fused("cpu"), case.plain())


@pytest.mark.parametrize("step", [2, 3, 17])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_nth_frame_gives_the_bits_of_a_dense_copy(each_set, dtype, step):
    case = large_case(whole_stage("residual", [1]), 2, 100 * step + 1, 16)
    x, parameters = case.x.to(dtype)[..., ::step], [parameter.to(dtype) for parameter in case.parameters]
    strided, dense = (functional.stage(one, case.spec, parameters).logits for one in (x, x.contiguous()))
    assert torch.equal(strided, dense)


@pytest.mark.parametrize("frames", [5, 300])
def test_a_layer_that_is_run_again_for_the_backward_pass_repeats_its_dropout(best_set, frames):
    case = large_case(whole_stage("residual", [1, 2, 4], dropout=0.5), 1, frames, 32)
    first, last = case.parameters[:2], case.parameters[-2:]
    weight = case.parameters[-4].requires_grad_()  # the last mix, which meets the rebuilt input

    torch.manual_seed(1)
    whole = functional.stage(case.x, case.spec, case.parameters).logits
    torch.manual_seed(1)
    layers = functional.stage(
        F.conv1d(case.x, *first), stack("residual", [1, 2, 4], 0.5), case.parameters[2:-2]
    )
    in_parts = F.conv1d(layers.features, *last)

    actual, expected = (torch.autograd.grad(logits.square().sum(), weight)[0] for logits in (whole, in_parts))
    assert_agree({"weight": actual}, {"weight": expected})


@pytest.mark.parametrize("form", FORMS)
def test_threads_that_help_each_other_leave_the_bits_alone(best_set, threads, form):
    threads(4)
    case = large_case(whole_stage(form, [1, 64], dropout=0.5), 3, 2000, 64, "lengths")
    runs = []
    for _ in range(4):
        torch.manual_seed(1)
        runs.append(case.fused("cpu"))
    for run in runs[1:]:
        assert_identical(run, runs[0])


def test_dropout_depends_on_neither_threads_nor_instruction_set(each_set, threads):
    case = large_case(stack("residual", [1, 8], dropout=0.3), 2, 500, 80)
    torch.manual_seed(1)
    with cpu.use_instruction_set(cpu.instruction_sets()[0]):
        expected = case.fused("cpu")
    threads(5)
    torch.manual_seed(1)
    assert_agree(case.fused("cpu"), expected)


def test_backward_may_run_on_another_instruction_set(each_set):
    case = large_case(whole_stage("official", [1, 2]), 1, 200, 20)
    x = case.x.clone().requires_grad_()
    logits = functional.stage(x, case.spec, case.parameters).logits
    (expected,) = torch.autograd.grad(logits.sum(), x, retain_graph=True)
    with cpu.use_instruction_set(cpu.instruction_sets()[0]):
        assert_agree({"x": torch.autograd.grad(logits.sum(), x)[0]}, {"x": expected})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("kernel_size", "frames", "width"), [(3, 600, 16), (5, 600, 16), (3, 600, 64), (3, 80, 160)]
)
def test_long_causal_stages_give_later_frames_no_gradient_and_no_say(
    each_set, form, kernel_size, frames, width
):
    case = large_case(stack(form, [1, 3, 2, 8], causal=True, kernel_size=kernel_size), 1, frames, width)
    cut = frames // 2 + 1

    def run(x):
        x = x.clone().requires_grad_()
        early = functional.stage(x, case.spec, case.parameters).features[..., :cut]
        return early, torch.autograd.grad(early.sum(), x)[0]

    early, gradient = run(case.x)
    assert gradient[..., :cut].all()
    assert not gradient[..., cut:].any()
    assert torch.equal(run(fill_padding(case.x, torch.tensor([cut])))[0], early)


def test_python_threads_may_call_at_once(best_set):
    cases = [large_case(whole_stage(form, [1, 2]), 1, 1500, 32) for form in FORMS * 2]
    count = torch.get_num_threads()

    def run(case):
        torch.set_num_threads(count)
        with fastdil.use_backend("cpu"):
            return case.fused("cpu")

    with ThreadPoolExecutor(len(cases)) as pool:
        for actual, case in zip(pool.map(run, cases), cases, strict=True):
            assert_identical(actual, case.fused("cpu"))


def test_the_callers_threads_keep_their_denormals(each_set, threads):
    threads(2)
    large_case(whole_stage("residual", [1]), 1, 2000, 32).fused("cpu")
    assert (torch.full((200_000,), 1e-30) * 1e-10).view(torch.int32).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_every_half_precision_sum_rounds_as_in_torch(each_set, dtype, layout):
    """With zero weights a layer adds its last bias, which here is of many sizes."""
    x = torch.arange(2**16).to(torch.int16).view(dtype)
    x = x[(x == 0) | (x.abs() > 1e-30) & (x.abs() < 1e30)].repeat(1, 8, 1)
    bias = torch.tensor([0, 2**-24, -(2**-14), 3e-3, 0.5, -1, 16, 65504], dtype=dtype)
    spec = stack("residual", [1], kernel_size=1)
    zeros = [torch.zeros(shape, dtype=dtype) for shape in parameter_table(spec, 8, 8, 8).shapes[:3]]
    features = functional.stage(with_layout(x, layout), spec, [*zeros, bias]).features
    assert torch.equal(features, (x.float() + bias.float()[:, None]).to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_half_precision_hides_neither_infinity_nor_nan(each_set, dtype, value):
    case = large_case(stack("residual", [1]), 1, 20, 8)
    case.x[0, 2, 5] = value
    assert not case.fused("cpu", dtype, wanted=lambda name: False)["features"][0, 2, 5].isfinite()


@pytest.mark.parametrize("form", FORMS)
def test_activations_are_saved_in_bfloat16_under_autocast(each_set, form):
    case, sizes = StageCase.steady(whole_stage(form, [1, 2] * 4), 2, 200, 64, 70, padding="lengths"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.nbytes), x)[1], lambda x: x):
        case.fused("cpu")
        in_float32, sizes[:] = max(sizes), []
        with torch.autocast("cpu", torch.bfloat16):
            fused = case.fused("cpu")
    assert max(sizes) == pytest.approx(in_float32 / 2, rel=1e-3)
    with torch.autocast("cpu", torch.bfloat16):
        eager = case.plain(dtype=torch.float32)
    assert_within_twice_eagers_error(fused, eager, case.plain())


def test_a_hook_that_rounds_floats_leaves_saved_bfloat16_alone(best_set):
    case = StageCase.steady(whole_stage("residual", [1, 2, 4]), 1, 99, 16).rounded_to(torch.bfloat16)

    def rounded(x):
        return x.bfloat16().float() if x.dtype == torch.float32 else x

    with torch.autocast("cpu", torch.bfloat16):
        expected = case.fused("cpu")
        with torch.autograd.graph.saved_tensors_hooks(rounded, lambda x: x):
            assert_identical(case.fused("cpu"), expected)
