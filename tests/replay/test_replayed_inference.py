"""A frozen model replays graphs, and still returns what the model did."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import fastdil
from fastdil.replay import graphs
from fastdil.replay.capture import Uncapturable
from fastdil.replay.rehearsal import DeviceOnly
from tests.replay.support import small_model, video


def padding_of(kind, x):
    frames = x.shape[2]
    mask = (torch.arange(frames, device=x.device) < frames - 3).expand(len(x), 1, -1).float()
    return {
        "none": ((), {}),
        "features": ((None,), {"return_features": True}),
        "lengths": ((), {"lengths": [frames, 2]}),
        "mask": ((mask,), {}),
        "named mask": ((), {"mask": mask}),
    }[kind]


@pytest.mark.parametrize(
    ("kind", "replays"), [("none", 4), ("features", 4), ("lengths", 4), ("mask", 2), ("named mask", 2)]
)
def test_results_are_the_models_and_stay_valid(device, kind, replays):
    model = small_model().to(device).eval()
    frozen, results, expected = fastdil.freeze(model), [], []
    for index, frames in enumerate([300, 20, 31, 300, 20, 290]):
        x = video(frames, 2, device)[0] + index
        args, kwargs = padding_of(kind, x)
        with torch.inference_mode(index % 2 == 0):
            results.append(frozen(x, *args, **kwargs))
        expected.append(model(x, *args, **kwargs))
    torch.testing.assert_close(results, expected)
    assert frozen.replays == replays


def test_a_nan_spoils_only_its_own_call(device):
    model = small_model().to(device).eval()
    frozen = fastdil.freeze(model)
    for frames in (40, 30, 20):
        assert frozen(video(frames + 1, device=device)[0] * torch.nan).isnan().all()
        x = video(frames, device=device)[0]
        torch.testing.assert_close(frozen(x), model(x))
    assert frozen.replays == 4


def test_an_input_that_needs_a_gradient_gets_one(device):
    frozen, x = fastdil.freeze(small_model().to(device)), video(20, device=device)[0].requires_grad_()
    for _ in range(3):
        frozen(x).sum().backward()
    assert x.grad.abs().sum() > 0
    assert frozen.replays == 0


def test_threads_and_pickled_copies_get_their_own_results(device):
    model = small_model().to(device).eval()
    frozen, inputs = fastdil.freeze(model), [video(frames, device=device)[0] for frames in range(10, 34)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(frozen, inputs))
    assert frozen.replays == len(inputs) - 1
    torch.testing.assert_close(results, [model(x) for x in inputs])
    torch.testing.assert_close(pickle.loads(pickle.dumps(frozen))(inputs[0]), results[0])


def test_each_thread_runs_plainly_before_its_first_capture(device):
    frozen = fastdil.freeze(small_model().to(device))
    short, long = (video(frames, device=device)[0] for frames in (20, 300))
    with mock.patch.object(graphs, "checked_capture", wraps=graphs.checked_capture) as checked:
        for x in (long, long, short):
            frozen(x)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(frozen, short).result()
    assert (checked.call_count, frozen.replays) == (2, 2)


def test_freeing_one_models_graphs_leaves_anothers_valid(device):
    model, x = torch.nn.Linear(300, 64).to(device), video(300, device=device)[0]
    first, second = fastdil.freeze(model), fastdil.freeze(model)
    for _ in range(2):
        first(x), second(x)
    del first
    gc.collect()
    torch.cuda.empty_cache()
    torch.testing.assert_close(second(x), model(x))
    assert second.replays == 2


def test_another_stream_waits_for_the_last_one(device):
    frozen, x = fastdil.freeze(small_model().to(device)), video(20, device=device)[0]
    expected, first, second = frozen(x), torch.cuda.current_stream(x.device), mock.Mock()
    frozen(x)
    with (
        mock.patch.object(torch.cuda, "current_stream", return_value=second),
        mock.patch.object(torch.Tensor, "record_stream"),
    ):
        torch.testing.assert_close(frozen(x), expected)
    second.wait_stream.assert_called_once_with(first)


@pytest.mark.parametrize(
    ("operation", "is_allowed"),
    [
        (lambda x: x * 2 + torch.ones(3, device="meta"), True),
        (lambda x: x[x.long()] * torch.full((), 2.0), True),
        (lambda x: x + torch.ones(3).to("meta"), False),
        (lambda x: x + torch.ones(()).to("meta"), False),
        (lambda x: x * torch.rand(()), False),
        (lambda x: x.nonzero(), False),
    ],
)
def test_the_hosts_part_in_a_function_is_found(operation, is_allowed):
    x = torch.ones(3, device="meta")
    with DeviceOnly(x.device), nullcontext() if is_allowed else pytest.raises(Uncapturable):
        assert operation(x).is_meta
