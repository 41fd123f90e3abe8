"""The first call of each kind tries the Triton kernels on a small case, and falls back if they fail."""

import threading
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import fastdil
from fastdil import backends, functional, trial
from fastdil.asformer import MyTransformer
from fastdil.kernels import backend
from fastdil.kernels.host import launch
from tests.kernels.precisions import tf32
from tests.kernels.recording import name_of, recorded_launches
from tests.support import AttentionCase, StageCase, assert_agree, attention_stack, whole_stage

ON_GPU = torch.cuda.is_available()
without_gpu = pytest.mark.skipif(ON_GPU, reason="it records launches, or runs the CPU kernels in their place")


@pytest.fixture
def device(monkeypatch, request):
    """Where Triton is the default and needs its trial, as on a GPU. No verdict has been reached."""
    if "triton_target" in request.fixturenames:
        request.getfixturevalue("triton_target")  # it switches the trial off, so it must come first
    device = "cuda" if ON_GPU else "cpu"
    monkeypatch.setitem(backends._DEFAULT_FOR_DEVICE, "cpu", "triton")
    backends.warn_once.cache_clear()
    with mock.patch.multiple(trial, DEVICE_TYPE=device, _passed=set(), _failures={}):
        yield device


@pytest.fixture
def quick_kernels(device, monkeypatch):
    """The CPU kernels under Triton's name, for tests of the trial's own logic."""
    cpu = backends.load("cpu")
    for name in ("allocate_saved", "stage_forward", "stage_backward", "window_forward", "window_backward"):
        monkeypatch.setattr(backend, name, getattr(cpu, name))
    return cpu


def attend(x):
    return functional.window_attention(x, x, x, 4)


def with_gradient(function, x):
    result = function(x := x.clone().requires_grad_())
    return {"result": result, "gradient": torch.autograd.grad(result.square().sum(), x)[0]}


def stage_of(form, device, **options):
    case = StageCase.steady(whole_stage(form, [1, 1][: 1 + (form != "residual")]), 1, 9, 8, padding="lengths")
    return case.fused(device, **options)


def attention_of(device, **options):
    spec = attention_stack("official", [2], 4, 4, project_in=True, project_out=True)
    return AttentionCase.steady(spec, 1, 9, 8, padding="lengths", decoder=True).fused(device, **options)


CALLS = {
    "residual": partial(stage_of, "residual"),
    "dual": partial(stage_of, "official"),
    "attention": attention_of,
    "inference": partial(attention_of, wanted=lambda name: False),
    "window": lambda device: with_gradient(attend, torch.randn(1, 8, 9).to(device)),
    "loss": lambda device: with_gradient(
        partial(functional.segmentation_loss, target=torch.ones(1, 9, dtype=torch.int64, device=device)),
        torch.randn(1, 3, 9).to(device),
    ),
}


def changed(name, **fields):
    """A fault: the kernel gets other values in these fields of its argument `name`."""

    def fault(arguments):
        value = arguments[name]
        return {
            name: value._replace(**{field: edit(getattr(value, field)) for field, edit in fields.items()})
        }

    return fault


# Each kernel still runs to its end, within its buffers, and gives finite values.
FAULTS = [
    ("residual", "layer_fwd_kernel", changed("layer", dilation_1=lambda d: d + 1)),
    ("residual", "layer_bwd_kernel", changed("above", dilation_1=lambda d: d + 1)),
    ("dual", "layer_weight_grad_kernel", changed("group", dilation_2=lambda ds: tuple(d + 1 for d in ds))),
    ("dual", "projection_weight_grad_kernel", changed("batch", lengths=lambda lengths: lengths - 5)),
    ("inference", "attend_fwd_kernel", lambda arguments: {"alpha": 0.8}),
    ("inference", "leave_kernel", changed("batch", lengths=lambda lengths: lengths - 1)),
    ("attention", "attend_bwd_kernel", changed("window", places=lambda places: places - 2)),
    ("window", "window_bwd_kernel", changed("window", places=lambda places: places - 2)),
    ("loss", "loss_total_kernel", lambda arguments: {"smoothing": 0.0}),
    ("loss", "loss_bwd_kernel", changed("args", limit=lambda limit: limit / 2)),
]


@contextmanager
def planted(kernel, fault):
    hits = []

    def spoilt(one, inputs):
        if name_of(one) != kernel:
            return one
        hits.append(kernel)
        arguments = dict(zip(one.kernel.arg_names, one.given(inputs).args, strict=True))
        kept = dict(zip(arguments, one.args, strict=True))
        return one._replace(args=tuple((kept | fault(arguments)).values()))

    def run(script, device, inputs, real=launch.Script.run):
        faulty = launch.Script()
        faulty.launches = [spoilt(one, inputs) for one in script.launches]
        real(faulty, device, inputs)

    with mock.patch.object(launch.Script, "run", run):
        yield
    assert hits


def on(name, call, device):
    torch.manual_seed(0)
    with fastdil.use_backend(name):
        return CALLS[call](device)


@pytest.mark.parametrize(("call", "kernel", "fault"), FAULTS, ids=[kernel for _, kernel, _ in FAULTS])
def test_a_planted_fault_is_caught_and_the_result_is_still_right(triton_target, device, call, kernel, fault):
    with planted(kernel, fault), pytest.warns(RuntimeWarning, match="plain PyTorch.* kernels is wrong"):
        assert_agree(on("auto", call, device), on("reference", call, device))
    with pytest.raises(RuntimeError, match=r"cannot serve this call: .* is wrong"):
        on("triton", call, device)


@pytest.mark.parametrize("call", CALLS)
def test_sound_kernels_pass_and_draw_no_random_number_of_torchs(triton_target, device, call):
    expected, state = on("reference", call, device), torch.get_rng_state()
    assert_agree(on("triton", call, device), expected, 1e-4)
    assert (len(trial._passed), trial._failures) == (1, {})
    assert torch.equal(torch.get_rng_state(), state)


@without_gpu
@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_sound_kernels_pass_in_low_precision(triton_target, device, precision):
    with tf32() if precision == "tf32" else torch.autocast(device, torch.bfloat16):
        stage_of("residual", device)
    assert len(trial._passed) == 1


def train(model, **padding):
    logits = model(torch.empty(3, 70, 50), **padding)
    fastdil.SegmentationLoss()(logits, torch.zeros(3, 50, dtype=torch.int64), **padding).backward()


def train_in_bfloat16():
    with torch.autocast("cpu"):
        train(fastdil.MultiStageModel(2, 3, 80, 70, 5), mask=torch.ones(3, 50))


def use_one_output_transposed():
    stage = fastdil.SingleStageModel(2, 8, 70, 5, return_features=True)
    stage.conv_1x1.requires_grad_(False)
    stage(torch.empty(1, 50, 70).mT)[0].backward(torch.empty(1, 50, 5).mT)


PROGRAMS = {
    "ms-tcn++": lambda: train(fastdil.MS_TCN2(3, 2, 2, 16, 70, 5), lengths=[50, 9, 1]),
    "autocast": train_in_bfloat16,
    "asformer": lambda: train(MyTransformer(2, 8, 2, 2, 8, 70, 5, 0.3)),
    "frozen": lambda: fastdil.freeze(fastdil.MS_TCN2(3, 2, 2, 16, 70, 5))(torch.empty(1, 70, 9)),
    "lone layer": lambda: fastdil.DilatedResidualLayer(512, 8, 8)(torch.empty(1, 8, 9)).sum().backward(),
    "one output": use_one_output_transposed,
    "window": lambda: attend(torch.empty(1, 9, 8, requires_grad=True).mT).backward(torch.empty(1, 9, 8).mT),
}


@without_gpu
@pytest.mark.parametrize("program", PROGRAMS)
def test_it_runs_exactly_the_kernels_that_the_call_does(device, program):
    tried = []

    def errors(*args, real=trial._errors):
        before = len(launches)
        real(*args)
        tried.extend(launches[before:])
        del launches[before:]
        return {}

    with recorded_launches() as launches, mock.patch.object(trial, "_errors", errors):
        PROGRAMS[program]()
        assert {one.key() for one in tried} == {one.key() for one in launches} != set()
        tried.clear()
        PROGRAMS[program]()
    assert not tried, "a pass is remembered"


@without_gpu
def test_each_gradient_of_a_stage_is_checked_by_itself(quick_kernels, monkeypatch):
    stage = fastdil.Prediction_Generation(3, 8, 7, 5)
    sizes = [parameter.numel() for parameter in stage.parameters()]

    def backward(call, saved, incoming, grads):
        quick_kernels.stage_backward(call, saved, incoming, grads)
        grads.parameters.split([one.numel() for one in call.parameters])[spoilt].mul_(1.01)

    monkeypatch.setattr(backend, "stage_backward", backward)
    for spoilt in range(len(sizes)):
        trial._failures.clear()
        with fastdil.use_backend("triton"), pytest.raises(RuntimeError, match=f"of parameter {spoilt} of"):
            stage(torch.randn(1, 7, 9))


@without_gpu
@pytest.mark.parametrize("name", ["layer", "asformer", "window"])
def test_a_compiled_call_is_tried_while_it_is_traced(quick_kernels, name):
    function = {
        "layer": fastdil.DilatedResidualLayer(2, 8, 8, dropout=0.0),
        "asformer": MyTransformer(0, 2, 2, 2, 8, 8, 5, 0.0, dropout=0.0),
        "window": attend,
    }[name]
    x = torch.randn(2, 8, 9)
    result = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)(x)
    assert len(trial._passed) == 1
    assert torch.equal(result, function(x))
    assert len(trial._passed) == 1


@pytest.mark.parametrize("way", ["module", "frozen", "compiled"])
def test_kernels_that_do_not_compile_fall_back_with_a_notice(device, way):
    model, x = fastdil.MultiStageModel(1, 2, 8, 6, 5).to(device).eval(), torch.randn(1, 6, 9, device=device)
    compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=True)
    run = {"module": model, "frozen": fastdil.freeze(model, graphs=False), "compiled": compiled}[way]
    with (
        mock.patch.object(launch.Script, "run", side_effect=RuntimeError("ptxas failed")) as launcher,
        pytest.warns(RuntimeWarning, match=r"plain PyTorch.*RuntimeError: ptxas failed"),
    ):
        results = [run(x) for _ in range(2)]
    assert launcher.call_count == 1
    with fastdil.use_backend("reference"):
        assert torch.equal(results[1], model(x))


@without_gpu
def test_its_backward_pass_stays_on_its_own_thread(quick_kernels, monkeypatch):
    """Checkpointing may start a trial on autograd's thread, which then cannot serve that trial."""
    seen = []

    def backward(*args):
        seen.append(
            (threading.current_thread() is threading.main_thread(), torch._C._is_multithreading_enabled())
        )
        quick_kernels.window_backward(*args)

    monkeypatch.setattr(backend, "window_backward", backward)
    attend(torch.randn(1, 8, 9, requires_grad=True))
    assert seen == [(False, False)]


@without_gpu
def test_a_capture_runs_no_trial_and_reaches_no_verdict(device):
    x = torch.randn(1, 8, 9)
    capturing = mock.patch.multiple(
        torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
    )
    with mock.patch.object(trial, "_failure", return_value=None) as tried, recorded_launches() as launches:
        with (
            capturing,
            fastdil.use_backend("auto"),
            pytest.warns(RuntimeWarning, match="before a CUDA graph"),
        ):
            attend(x)
        assert (tried.call_count, len(launches)) == (0, 0)
        attend(x)
        with capturing:
            attend(x)
    assert (tried.call_count, len(launches)) == (1, 4)


def test_running_out_of_memory_is_no_verdict(device):
    with (
        mock.patch.object(launch.Script, "run", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        attend(torch.randn(1, 8, 9, device=device))
    assert (trial._passed, trial._failures) == (set(), {})


@pytest.mark.parametrize(("mode", "set_to"), [(0, []), (2, [0, 2])])
def test_the_sync_debug_mode_is_set_only_if_it_is_on_because_that_warns(monkeypatch, mode, set_to):
    calls = []
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: mode)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", calls.append)
    monkeypatch.setattr(trial, "_errors", lambda device, kind: {})
    assert trial._failure(torch.device("cuda"), (None, "tf32")) is None
    assert calls == set_to
