"""`conv_series` against its float64 reference."""

import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fastdil
from fastdil import reference
from fastdil.backends import cpu
from fastdil.backends.cpu.extension import take_paths
from fastdil.functional import SeriesConv, conv_series
from tests.programs.support import Kinks, SeriesCase, programs_run, with_masks_of
from tests.support import (
    FLOAT32_BOUND,
    assert_agree,
    assert_identical,
    assert_within_twice_eagers_error,
    relative_error,
)

ACTIVATIONS = [None, None, "relu", "leaky_relu", "gelu"]
GELU_BLOCK = (SeriesConv(2, before="gelu"), SeriesConv(2, before="gelu", residual=2))


def nothing(name):
    return False


def random_case(pick):
    batch, frames = pick([(1, 1), (5, 2), (3, 7), (1, 64), (2, 75), (1, 129), (2, 151), (1, 500)])
    spec, widths, taps, open_convs = [], [pick([1, 4, 16, 25, 70])], [], 0
    for _ in range(pick([1, 2, 3, 5])):
        open_convs += 1
        size, dilation = pick([1, 2, 3, 3, 4, 5, 7]), pick([1, 1, 2, 3, 8, 50, 200])
        residual = pick([0, pick(range(open_convs + 1))])
        shortcut = residual > 0 and pick([False, True])
        widths.append(widths[-residual] if residual and not shortcut else pick([3, 16, 25, 32, 70]))
        padding = pick(["same", "same", "causal", pick(range(dilation * (size - 1) + 1))])
        before, activation, after = (pick(ACTIVATIONS) for _ in range(3))
        dropout = pick([0.0, 0.0, 0.2, 0.5]), pick([False, False, True])
        spec.append(
            SeriesConv(
                dilation,
                padding,
                before,
                activation,
                *dropout,
                residual,
                shortcut,
                after,
                0.2,
                pick([0.0, 0.0, 0.1]),
            )
        )
        taps.append(size)
        open_convs *= not residual
    padding = pick([False, True]), pick(["contiguous", "transposed", "sliced", "strided"])
    return SeriesCase.random(spec, widths, taps, batch, frames, *padding, lambda: pick([True, True, False]))


def test_random_series_match_the_reference(each_set, threads):
    pick, compared = random.Random(0).choice, 0
    take_paths()
    for _ in range(70):
        case, left_out = (
            random_case(pick),
            pick(["no gradient", "no gradient", "x", "parameter 0", "parameter"]),
        )
        options = {"wanted": lambda name, left_out=left_out: not name.startswith(left_out)}
        threads(pick([1, 2, 3]))
        fused = case.fused(**options)
        with with_masks_of(case.call), Kinks() as kinks:
            exact = case.plain(**options)
        with with_masks_of(case.call):
            eager = case.plain(torch.float32, **options)
        # A ReLU at all but zero, or a sum that cancels, would defeat any float32 code.
        if kinks.margin > 3e-6 and all(relative_error(eager[n], exact[n]) < FLOAT32_BOUND / 5 for n in exact):
            assert_agree(fused, exact)
            compared += 1
    assert compared >= 50
    assert take_paths() >= {"direct", "f2_3", "f4_3", "f6_3", "f4_5"}


@pytest.mark.parametrize(("width", "frames"), [(40, 1134), (150, 200), (150, 4)])
def test_threads_share_a_large_series(each_set, threads, width, frames):
    spec = (SeriesConv(), *GELU_BLOCK, SeriesConv(16, "causal", activation="gelu", residual=1, shortcut=True))
    case = SeriesCase.random(spec, [5, width, width, width, 20], [1, 3, 5, 6], 3, frames, ragged=True)
    threads(3)
    assert_agree(fused := case.fused(), case.plain())
    assert_identical(case.fused(), fused)
    assert torch.equal(case.fused(wanted=nothing)["result"], fused["result"])


@pytest.mark.parametrize("widths", [[700, 33], [33, 700]])
def test_a_thin_convolution_is_direct(each_set, widths):
    case = SeriesCase.random([SeriesConv(2, activation="gelu")], widths, [3], 3, 151, ragged=True)
    take_paths()
    assert_agree(case.fused(), case.plain())
    assert take_paths() == {"direct"}


def test_many_1x1_convolutions_in_a_row(each_set):
    case = SeriesCase.random([SeriesConv(activation="gelu", residual=1)] * 11, [6] * 12, [1] * 11, 2, 30)
    assert_agree(case.fused(), case.plain())


@pytest.mark.filterwarnings("ignore:Using padding=.same.")
@pytest.mark.parametrize("size", [2, 4])
def test_the_reference_pads_as_torch_does(size):
    x, weight = torch.randn(2, 3, 20), torch.randn(4, 3, size)
    same = F.conv1d(x, weight, padding="same", dilation=3 if size == 2 else 2)
    assert torch.allclose(
        reference.conv_series([SeriesConv(3 if size == 2 else 2)], x, [weight, None]), same, atol=1e-6
    )
    cropped = F.conv1d(x, weight, padding=3 * (size - 1), dilation=3)[..., :20]
    assert torch.allclose(
        reference.conv_series([SeriesConv(3, "causal")], x, [weight, None]), cropped, atol=1e-6
    )


def test_gelu_is_exact_to_rounding_over_its_range(each_set):
    x = torch.linspace(-12, 12, 4001)[None, None]
    case = SeriesCase((SeriesConv(activation="gelu"),), x, [torch.ones(1, 1, 1), None])
    fused, exact = case.fused(), case.plain()
    assert ((fused["result"] - exact["result"]).abs() <= 4e-7 * x.abs()).all()
    assert (fused["x"] - exact["x"]).abs().max() < 2e-6


@pytest.mark.parametrize("channels", [False, True])
def test_dropout_has_its_rate_and_follows_the_seed(channels):
    def dropped(rate):
        spec = [SeriesConv(dropout=rate, channel_dropout=channels)]
        return conv_series(torch.ones(200, 1, 9), spec, [torch.ones(70, 1, 1), None])

    torch.manual_seed(1)
    first, second = dropped(0.3), dropped(0.3)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert (first == 0).float().mean() == pytest.approx(0.3, abs=0.015)
    assert (first == first[..., :1]).all() == channels
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    assert torch.equal(dropped(0.3), first)
    assert not dropped(1.0).any()


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e9, -1e9])
@pytest.mark.parametrize("inputs", [2, 32])
def test_an_extreme_frame_reaches_only_what_it_does_in_torch(each_set, value, inputs):
    """The GELU hides -1e9 from the first convolution, and the shortcut hands it to the later ones."""
    spec = (SeriesConv(before="gelu", residual=1, shortcut=True), SeriesConv(3), SeriesConv(2))
    case = SeriesCase.random(spec, [inputs, 32, 32, 32], [3, 3, 5], 2, 300)
    clean = case.plain(wanted=nothing)["result"]
    case.x[0, :, 100] = value
    fused, exact = case.fused(wanted=nothing)["result"], case.plain(wanted=nothing)["result"]
    spared = exact == clean
    assert not spared.all()
    assert torch.equal(fused.isfinite(), exact.isfinite())
    assert relative_error(fused[spared], exact[spared]) < FLOAT32_BOUND


def test_a_huge_gradient_stays_where_it_belongs(each_set):
    case = SeriesCase.random(GELU_BLOCK, [32] * 3, [3, 3], 1, 300)
    direction, grads = torch.randn(1, 32, 300), []
    direction[..., 20] = 1e9
    for dtype in (torch.float32, torch.float64):
        x = case.x.to(dtype, copy=True).requires_grad_()
        with fastdil.use_backend("cpu" if dtype == torch.float32 else "reference"):
            conv_series(x, case.spec, [p.to(dtype) for p in case.parameters]).backward(direction.to(dtype))
        grads.append(x.grad[..., 25:])
    assert relative_error(*grads) < FLOAT32_BOUND


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6, 7])
def test_a_causal_series_is_exactly_causal(each_set, size):
    spec = [SeriesConv(d, "causal", activation="relu", residual=1) for d in (1, 2, 4)]
    case = SeriesCase.random(spec, [32] * 4, [size] * 3, 1, 301)
    before = case.fused(wanted=nothing)["result"]
    case.x[..., 155:] = math.nan
    assert torch.equal(case.fused(wanted=nothing)["result"][..., :155], before[..., :155])


@pytest.mark.parametrize("size", [4, 5, 7, 8])
def test_a_causal_filter_uses_winograd_on_its_whole_groups_of_taps(each_set, size):
    spec, kept = [SeriesConv(dilation, "causal") for dilation in (1, 3)], {}
    case = SeriesCase.random(spec, [25, 32, 17], [size, size], 3, 301, ragged=True)
    take_paths()
    assert_agree(case.fused(), case.plain())
    assert take_paths() == {"f2_3"}
    for frames in (301, 3 * size - 4):  # which puts the first tap out of reach
        short = replace(case, x=torch.randn(40, 25, frames), lengths=None)
        result = conv_series(short.x, spec, case.parameters, kept=kept)
        assert_agree({"result": result}, short.plain(wanted=nothing))


def test_kept_weights_serve_every_length_and_instruction_set():
    case, kept = SeriesCase.random(GELU_BLOCK, [32] * 3, [3, 5], 1, 400), {}
    for _ in range(2):
        take_paths()
        for name in cpu.instruction_sets():
            for frames in (400, 1, 3, 30):
                with cpu.use_instruction_set(name):
                    result = conv_series(case.x[..., :frames], case.spec, case.parameters, kept=kept)
                exact = replace(case, x=case.x[..., :frames]).plain(wanted=nothing)
                assert_agree({"result": result}, exact)
    assert "kept" in take_paths()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spec", [GELU_BLOCK, (SeriesConv(), SeriesConv(before="gelu", residual=1))])
def test_low_precision_keeps_eagers_dtypes_and_accuracy(dtype, spec):
    case = SeriesCase.random(spec, [32] * 3, [3, 3], 2, 90, ragged=True)
    exact = case.plain()
    with torch.autocast("cpu", dtype):
        fused, eager = case.fused(), case.plain(torch.float32)
    assert [one.dtype for one in fused.values()] == [one.dtype for one in eager.values()]
    assert_within_twice_eagers_error(fused, eager, exact)
    assert_within_twice_eagers_error(case.fused(dtype), case.plain(dtype), exact)


@pytest.mark.parametrize("width", [25, 64])
def test_bfloat16_products_keep_eagers_accuracy_and_halve_what_is_saved(width):
    spec = (SeriesConv(activation="gelu"), *GELU_BLOCK, SeriesConv(4, "causal", residual=1, shortcut=True))
    case, sizes = SeriesCase.random(spec, [3, width, width, width, 17], [1, 3, 5, 3], 2, 151, ragged=True), []
    exact = case.plain()
    take_paths()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.nbytes), x)[1], lambda x: x):
        case.fused()
        full, sizes[:] = max(sizes), []
        with torch.autocast("cpu", torch.bfloat16), cpu.use_instruction_set("emulated_bf16"):
            fused = case.fused()
    assert "bfloat16" in take_paths()
    assert max(sizes) == pytest.approx(full / 2, abs=64)
    with torch.autocast("cpu", torch.bfloat16):
        assert_within_twice_eagers_error(fused, case.plain(torch.float32), exact)


def test_a_hook_that_rounds_saved_floats_leaves_the_saved_bits_alone():
    case = SeriesCase.random([SeriesConv(activation="relu")] * 2, [64] * 3, [3, 3], 2, 40)
    case.parameters = [one.bfloat16().float() for one in case.parameters]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.bfloat16() if x.dtype == torch.float32 else x,
        lambda x: x.float() if x.dtype == torch.bfloat16 else x,
    ):
        hooked = case.fused()
    assert_identical(hooked, case.fused())


def test_computed_weights_get_their_gradients_and_the_result_may_be_edited():
    conv = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(8, 8, 3, padding=2, dilation=2))
    x = torch.randn(2, 8, 30)
    results = conv_series(x, [SeriesConv(2)], [conv.weight, conv.bias]), conv(x)
    grads = [torch.autograd.grad(one.mul_(x).sum(), list(conv.parameters())) for one in results]
    assert_agree(*(dict(enumerate(one)) for one in grads))


def test_one_compiled_graph_serves_every_length():
    spec = (SeriesConv(2, activation="relu", dropout=0.25, residual=1, shortcut=True), *GELU_BLOCK)
    case = SeriesCase.random(spec, [3, 16, 16, 16], [3, 3, 3], 2, 60)
    parameters = [one.requires_grad_() for one in case.parameters]

    def run(x, lengths):
        return conv_series(x, spec, parameters, lengths=lengths)

    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    for frames in (60, 41):
        x, lengths, results = torch.randn(2, 3, frames), torch.tensor([frames, 7]), []
        for function in (compiled, run):
            torch.manual_seed(0)
            with (
                torch.compiler.set_stance("default" if frames == 60 else "fail_on_recompile"),
                programs_run() as calls,
            ):
                result = function(x, lengths)
            assert len(calls) == 1
            results.append(dict(enumerate([result, *torch.autograd.grad(result.sum(), parameters)])))
        assert_identical(*results)


def test_the_operators_pass_opcheck():
    case = SeriesCase.random(GELU_BLOCK, [16] * 3, [3, 3], 1, 16)
    case.fused()
    program, inputs, parameters, *rest = case.call
    arguments = [x.detach() for x in inputs], [one.detach() for one in parameters], *rest, *program
    torch.library.opcheck(torch.ops.fastdil.program_forward, (*arguments, []))
    wanted = [True] * 5
    saved = torch.ops.fastdil.program_forward(*arguments, wanted)[-1]
    torch.library.opcheck(torch.ops.fastdil.program_backward, (*arguments, wanted, saved))


def test_other_back_ends_run_the_reference_or_say_why_not():
    case = SeriesCase.random(GELU_BLOCK, [4] * 3, [3, 3], 1, 9)
    with programs_run() as calls:
        result = conv_series(case.x.double(), case.spec, [one.double() for one in case.parameters])
    assert not calls
    assert torch.equal(result, case.plain()["result"])
    with fastdil.use_backend("triton"), pytest.raises(RuntimeError, match="cannot serve"):
        conv_series(case.x, case.spec, case.parameters)


@pytest.mark.parametrize(
    ("spec", "shapes", "message"),
    [
        ([SeriesConv()], [(4, 5, 3), (4,)], r"parameters\[0\] must have shape \(any,3,any\)"),
        ([SeriesConv()], [(4, 3, 3), (3,)], r"parameters\[1\] must be None or have shape \(4,\)"),
        ([SeriesConv()], [(4, 3, 3)], "at least 2 entries"),
        ([SeriesConv()], [(4, 3, 3), None] * 2, "must hold 2 entries"),
        ([SeriesConv(0)], [(4, 3, 3), None], "dilation must be"),
        ([SeriesConv(2**61)], [(4, 3, 3), None], "at most 2"),
        ([SeriesConv(padding=3)], [(4, 3, 3), None], "padding must be from 0"),
        ([SeriesConv(padding="valid")], [(4, 3, 3), None], "padding must be one of"),
        ([SeriesConv(after="tanh")], [(4, 3, 3), None], "after must be one of"),
        ([SeriesConv(dropout=1.5)], [(4, 3, 3), None], "between 0 and 1"),
        ([SeriesConv(residual=1)], [(4, 3, 3), None], "needs shortcut=True"),
        ([SeriesConv(shortcut=True)], [(4, 3, 3), None], "residual must be"),
        ([SeriesConv(residual=1), SeriesConv(residual=2)], [(3, 3, 3), None] * 2, "another residual"),
        ([SeriesConv(residual=1, shortcut=True)], [(4, 3, 3), None] * 2, r"shape \(4,3,1\)"),
    ],
)
def test_a_wrong_call_is_refused(spec, shapes, message):
    with pytest.raises(ValueError, match=message):
        conv_series(torch.ones(1, 3, 9), spec, [shape and torch.ones(shape) for shape in shapes])


def test_parameters_of_another_dtype_are_refused():
    with pytest.raises(TypeError, match="dtype"):
        conv_series(torch.ones(1, 3, 9), [SeriesConv()], [torch.ones(4, 3, 3).double(), None])
