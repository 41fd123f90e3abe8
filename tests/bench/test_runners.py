from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import fastdil
from bench.accuracy import FLOAT32_BOUNDS, disagreement, errors
from bench.cases.layers import layer_case
from bench.contestants import Contestant, contestants
from bench.measure import measure
from bench.runners import eager, runtimes
from bench.runners.compiled import SwitchableDropout
from bench.trial import Trial
from fastdil.replay import replayer
from tests.bench.support import SETTINGS, SMALL, SMALL_ASFORMER, SMALL_ASRF, by_name
from tests.replay.recorded_graphs import recorded_graphs


def test_switchable_dropout_has_the_rate_and_scale_of_dropout_and_turns_off():
    torch.manual_seed(0)
    dropout, x = SwitchableDropout(0.25), torch.ones(40_000)
    assert dropout(x).unique().tolist() == pytest.approx([0, 4 / 3])
    assert (dropout(x) == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert torch.equal(dropout.eval()(x), x)


def test_switchable_channel_dropout_drops_whole_channels():
    kept = SwitchableDropout(0.5, whole_channels=True)(torch.ones(1, 64, 9))
    assert kept.sum(2).unique().tolist() == [0, 18]


def test_one_compiled_graph_serves_the_check_and_every_length(monkeypatch):
    graphs, real_compile = [], torch.compile

    def count(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch,
        "compile",
        lambda module, dynamic, options: real_compile(module, dynamic=dynamic, backend=count),
    )
    monkeypatch.setattr("bench.runners.compiled.keep_backward_dynamic", lambda: None)
    torch.compiler.reset()
    case = layer_case("residual-layer", "training", (400, 517, 433), peers=("compile",))
    assert by_name(measure(replace(case, fused={"plain": lambda peer: peer}), SETTINGS))["compile"].ranked
    assert len(graphs) == 1


@pytest.mark.parametrize("peer", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("workload", [SMALL, SMALL_ASFORMER], ids=lambda workload: workload.model)
def test_runtimes_agree_in_float32_at_a_changing_length(peer, workload):
    case = replace(workload, batch=2, padding="lengths").case("small", "inference", (30, 21), peers=(peer,))
    if Contestant(peer) not in contestants(case, SETTINGS):
        pytest.skip(f"{peer} is not installed")
    entry = by_name(measure(case, SETTINGS))[peer]
    assert entry.ranked, entry.failure


def test_an_export_is_reused_only_for_the_same_model_and_shapes():
    pytest.importorskip("onnx")
    paper = replace(SMALL, options={"dual_form": "paper"})
    for workload, frames in [(SMALL, 9), (SMALL, 9), (SMALL, 8), (paper, 9)]:
        runtimes.export(Trial(workload.case("small", "inference", (frames,)), SETTINGS))
    assert len(list(runtimes.EXPORTS.iterdir())) == 3


@pytest.mark.parametrize("workload", [SMALL, SMALL_ASFORMER, SMALL_ASRF], ids=lambda workload: workload.model)
@pytest.mark.parametrize("mode", ["training", "inference"])
def test_a_peer_that_is_padded_to_a_bucket_keeps_its_values(workload, mode, monkeypatch):
    monkeypatch.setattr(eager, "_captured", lambda step, clear_gradients: step)
    trial = Trial(workload.case("small", mode, (17, 30)), SETTINGS)
    runner = Contestant("eager", graphed=True).runner(trial)
    assert runner.checked[0].shape[2] > 17
    assert disagreement(errors(runner.values(), eager.true_values(trial)), FLOAT32_BOUNDS) is None


@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
@pytest.mark.parametrize(("mode", "kind"), [("training", "TrainStep"), ("inference", "freeze")])
def test_where_there_are_graphs_only_replays_are_timed(mode, kind, monkeypatch):
    case = SMALL.case("small", mode, (17, 300), train_step=True, peers=())
    with recorded_graphs():
        entry = by_name(measure(case, SETTINGS))[kind]
        assert entry.ranked, entry.failure
        monkeypatch.setattr(replayer, "MAX_FRAMES", 100)
        assert "did not replay" in by_name(measure(case, SETTINGS))[kind].failure


def test_the_check_of_train_step_sees_the_gradient_that_the_optimiser_got(monkeypatch):
    monkeypatch.setattr(fastdil, "TrainStep", partial(fastdil.TrainStep, max_grad_norm=1e-3))
    result = measure(SMALL.case("small", "training", (17,), train_step=True, peers=()), SETTINGS)
    assert "gradients are off" in by_name(result)["TrainStep"].failure


def test_a_graph_is_captured_after_a_warm_up_on_its_stream_with_no_gradients(monkeypatch):
    trial = Trial(layer_case("residual-layer", "training", (9,)), SETTINGS)
    runner, events = Contestant("eager", graphed=True).runner(trial), []
    runner.module.register_forward_hook(lambda *_: events.append("forward"))
    runner.optimizer.register_step_post_hook(lambda *_: events.append("adam"))
    side = SimpleNamespace(wait_stream=lambda _: events.append("side waits"))
    main = SimpleNamespace(wait_stream=lambda _: events.append("main waits"))

    @contextmanager
    def capture(graph, stream):
        assert stream is side
        assert all(leaf.grad is None for leaf in (*runner.parameters, *runner.input_leaves))
        events.append("begin")
        yield
        events.append("end")

    graph = SimpleNamespace(replay=lambda: events.append("replay"))
    fakes = {"Stream": lambda: side, "current_stream": lambda: main, "stream": nullcontext}
    for name, fake in (fakes | {"CUDAGraph": lambda: graph, "graph": capture}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    runner.steps()[0]()

    step = ["forward", "adam"]
    assert events == ["side waits", *step * 3, "main waits", "begin", *step, "end", "replay"]
    assert runner.optimizer.defaults["capturable"]


def test_cudnn_is_tuned_only_at_a_fixed_length_and_left_as_found():
    cudnn = torch.backends.cudnn
    for kind, frames, expected in [("eager", (9,), (True, False)), ("deterministic", (9, 5), (False, True))]:
        with (
            Contestant(kind)
            .runner(Trial(layer_case("dual-layer", "inference", frames), SETTINGS))
            .configured()
        ):
            assert (cudnn.benchmark, cudnn.deterministic) == expected
        assert (cudnn.benchmark, cudnn.deterministic) == (False, False)
