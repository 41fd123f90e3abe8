"""A frozen model replays graphs, and still returns what the model did."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch

import fastdil
from bench.memory import allocated_by
from fastdil.replay import graphs, replayer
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
    assert frozen.replays == 5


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


class Doubled(torch.nn.Module):
    def forward(self, x):
        return 2 * x


@pytest.mark.parametrize(("graphs", "replays"), [(None, 0), (True, 2), (False, 0)])
def test_a_users_model_is_replayed_only_on_request_and_so_is_its_copy(device, graphs, replays):
    frozen = pickle.loads(pickle.dumps(fastdil.freeze(Doubled(), graphs=graphs)))
    x = video(9, device=device)[0]
    with pytest.warns(match="Doubled is not .* graphs=True") if graphs is None else nullcontext():
        assert all(torch.equal(frozen(x + shift), 2 * (x + shift)) for shift in range(3))
    assert frozen.replays == replays


def test_torchs_recurrent_layers_count_as_its_own(device):
    model, x = torch.nn.GRU(9, 4).to(device).eval(), video(9, device=device)[0]
    frozen = fastdil.freeze(model)
    for shift in range(3):
        torch.testing.assert_close(frozen(x + shift), model(x + shift))
    assert frozen.replays == 2


def test_the_first_calls_make_one_copy_of_the_input(device):
    model, x = fastdil.SingleStageModel(1, 4, 512, 3).to(device), torch.randn(1, 512, 1000)
    frozen = fastdil.freeze(model)
    fastdil.freeze(model, graphs=False)(x.to(device), lengths=[9])  # so that the kernels have had their trial
    for copies in (1, 0, 0):  # a plain run, the capture with its check, and a replay
        assert (
            allocated_by(partial(frozen, x.to(device)), torch.device(device)).peak < (copies + 0.3) * x.nbytes
        )
    assert frozen.replays == 2


def test_an_input_whose_copy_does_not_fit_takes_a_plain_run(device):
    model, x = small_model().to(device).eval(), video(20, device=device)[0]
    frozen = fastdil.freeze(model)
    with (
        mock.patch.object(graphs.Graphs, "_inputs", side_effect=torch.OutOfMemoryError),
        pytest.warns(match="do not fit in memory"),
    ):
        torch.testing.assert_close(frozen(x), model(x))
    for _ in range(replayer._PAUSE + 2):
        frozen(x)
    assert frozen.replays == 1, "graphs are tried again after a pause"


def test_a_model_that_overwrites_its_input_passes_the_check_of_its_capture(device):
    frozen, x = fastdil.freeze(torch.nn.ELU(inplace=True)), video(9, device=device)[0]
    for _ in range(3):
        torch.testing.assert_close(frozen(x), torch.nn.functional.elu(x))
    assert frozen.replays == 2
