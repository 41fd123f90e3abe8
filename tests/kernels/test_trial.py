"""The first call of each kind tries the attention kernels on a small case, and falls back if they fail."""

import warnings
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import fastdil
from fastdil import backends, functional
from fastdil.frozen_stages import FrozenStage
from fastdil.kernels.host import attention_stage, trial, windows
from tests.kernels.recording import recorded_launches
from tests.support import AttentionCase, assert_agree, attention_stack


@pytest.fixture
def device(monkeypatch):
    """Where Triton is the default and needs its trial, as on a GPU. No verdict has been reached."""
    monkeypatch.setitem(backends._DEFAULT_FOR_DEVICE, "cpu", "triton")
    monkeypatch.setattr(trial, "verdicts", {})
    backends.warn_once.cache_clear()
    if torch.cuda.is_available():
        return "cuda"
    monkeypatch.setattr(trial, "is_needed", lambda device: True)
    monkeypatch.setattr(trial, "is_capturing", lambda device: False)
    return "cpu"


def attend(x):
    return functional.window_attention(x, x, x, 4)


def spoilt(module, name, spoil):
    """The real function, after which `spoil` gets its last argument."""
    real = getattr(module, name)
    return mock.patch.object(module, name, lambda *args: (real(*args), spoil(args[-1]))[0])


def test_sound_kernels_pass_once_and_leave_no_trace(triton_target, device):
    case = AttentionCase.draw(
        attention_stack("official", [2], 4, 4), 1, 9, 8, padding="lengths", decoder=True
    )
    states = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
    with mock.patch.object(trial, "_failure", wraps=trial._failure) as tried:
        with torch.inference_mode():
            case.fused(device, wanted=lambda name: False)
        assert_agree(case.fused(device), case.plain())
    assert tried.call_count == 1
    assert all(map(torch.equal, states, [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_passes_under_autocast(triton_target, device, dtype):
    with torch.autocast(device, dtype):
        attend(torch.randn(1, 8, 9, device=device))
    assert [(kind.dtype, verdict) for (kind, _), verdict in trial.verdicts.items()] == [(dtype, None)]


def test_a_wrong_gradient_of_attention_falls_back_with_a_notice(triton_target, device):
    x = torch.randn(1, 8, 9, device=device)
    with (
        spoilt(windows, "backward", lambda grads: grads[1].mul_(1.1)),
        fastdil.use_backend("auto"),
        pytest.warns(RuntimeWarning, match=r"plain PyTorch.* key gradient .* off by 0.1"),
    ):
        result = attend(x)
    with fastdil.use_backend("reference"):
        assert torch.equal(result, attend(x))
    with pytest.raises(RuntimeError, match=r"cannot serve this call: .* key gradient"):
        attend(x)
    functional.truncated_mse_loss(x)  # the other kernels still serve


def test_one_wrong_convolution_of_a_stage_is_seen(triton_target, device):
    case = AttentionCase.random(attention_stack("official", [2], 4, 4), 1, 9, 8)
    query = slice(8 * 25, 8 * 25 + 4 * 8)
    with (
        spoilt(attention_stage, "backward", lambda grads: grads.parameters[query].neg_()),
        pytest.raises(RuntimeError, match="query gradient"),
    ):
        case.fused(device)
    functional.truncated_mse_loss(case.x.to(device))


@pytest.mark.parametrize("way", ["function", "frozen", "compiled"])
def test_kernels_that_do_not_compile_fall_back_with_a_notice(device, way):
    case = AttentionCase.random(attention_stack("official", [2], 4, 4), 1, 9, 8)
    x, parameters = case.x.to(device), [parameter.to(device) for parameter in case.parameters]

    def function(x, *padding):
        return functional.stage(x, case.spec, parameters)

    compiled = torch.compile(function, backend="eager", fullgraph=True, dynamic=True)
    run = {"function": function, "frozen": FrozenStage(case.spec, parameters), "compiled": compiled}[way]
    with (
        mock.patch.object(attention_stage, "forward", side_effect=RuntimeError("ptxas failed")) as forward,
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        pytest.warns(RuntimeWarning, match=r"plain PyTorch.*RuntimeError: ptxas failed"),
    ):
        results = [run(x, None, None).features for _ in range(2)]
    assert forward.call_count == 1
    assert_agree({"features": results[1]}, case.plain(wanted=lambda name: False))


def test_a_compiled_call_is_tried_while_it_is_traced(triton_target, device):
    x = torch.randn(1, 8, 9, device=device)
    result = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)(x)
    assert list(trial.verdicts.values()) == [None]
    assert torch.equal(result, attend(x))


def test_a_capture_runs_no_trial_and_reaches_no_verdict(device):
    x = torch.randn(1, 8, 9, device=device)
    with mock.patch.object(trial, "_failure", return_value=None) as tried, recorded_launches() as launches:
        capturing = mock.patch.object(trial, "is_capturing", return_value=True)
        with (
            capturing,
            fastdil.use_backend("auto"),
            pytest.warns(RuntimeWarning, match="before a CUDA graph"),
        ):
            attend(x)
        assert (tried.call_count, len(launches)) == (0, 0)
        attend(x)
        with capturing, warnings.catch_warnings():
            warnings.simplefilter("error")
            attend(x)
    assert (tried.call_count, len(launches)) == (1, 4)


def test_running_out_of_memory_is_no_verdict(device):
    with (
        mock.patch.object(windows, "forward", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        attend(torch.randn(1, 8, 9, device=device))
    assert not trial.verdicts


@pytest.mark.parametrize(("mode", "set_to"), [(0, []), (2, [0, 2])])
def test_the_sync_debug_mode_is_set_only_if_it_is_on_because_that_warns(monkeypatch, mode, set_to):
    calls = []
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: mode)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", calls.append)
    monkeypatch.setattr(trial, "_first_difference", lambda kind: None)
    assert trial._failure(mock.Mock(device=torch.device("cuda"))) is None
    assert calls == set_to
