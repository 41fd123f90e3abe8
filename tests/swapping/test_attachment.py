"""A swapped model is still the user's model: its class, parameters, checkpoints and copies."""

import copy
import inspect
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastdil
from tests.swapping.support import WIDTH, Layer, Net, Twins, frame_mask, frames, fused_calls


def test_class_parameters_and_keys_stay_the_same():
    model = Net()
    before = list(model.parameters()), list(model.state_dict()), repr(model), inspect.signature(model.forward)
    fastdil.swap(model)
    assert type(model) is Net
    assert all(a is b for a, b in zip(model.parameters(), before[0], strict=True))
    assert (list(model.state_dict()), repr(model), inspect.signature(model.forward)) == before[1:]


def test_other_instances_of_the_class_are_left_alone():
    twins = Twins(Net())
    with fused_calls() as specs:
        twins.plain(frames())
    assert not specs


def test_an_earlier_optimiser_trains_it_and_checkpoints_go_both_ways():
    model, x = Net(), frames()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    twins = Twins(model)
    before = model(x)
    before.square().mean().backward()
    optimiser.step()
    assert not torch.allclose(model(x), before)
    twins.plain.load_state_dict(model.state_dict())
    assert twins.compare(x) == [3]
    twins.change(lambda one: one.load_state_dict(Net().state_dict(), assign=True))
    assert twins.compare(x) == [3]


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, copy.copy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_fused_and_runs_its_own_parts(duplicate):
    twins = Twins(Net())
    original, twins.swapped = twins.swapped, duplicate(duplicate(twins.swapped))
    original._modules = {}
    assert twins.compare(frames()) == [3]


def test_a_model_that_version_0_2_swapped_and_pickled_is_still_fused():
    stored = torch.load(Path(__file__).with_name("stored") / "swapped-0.2.pt", weights_only=False)
    with fused_calls() as specs:
        torch.testing.assert_close(stored["model"](stored["x"]), stored["output"])
    assert [spec.depth for spec in specs] == [3]


def test_a_data_parallel_replica_runs_its_own_weights():
    """Builds replicas as `torch.nn.parallel.replicate` does, which itself needs several GPUs."""

    def replicate(module):
        replica = module._replicate_for_data_parallel()
        for name, child in module.named_children():
            setattr(replica, name, replicate(child))
        for name, parameter in module.named_parameters(recurse=False):
            setattr(replica, name, parameter * 2)
        return replica

    twins, x = Twins(Net()), frames()
    with fused_calls() as specs:
        torch.testing.assert_close(replicate(twins.swapped)(x), replicate(twins.plain)(x))
    assert [spec.depth for spec in specs] == [3]


def test_a_model_wrapped_in_data_parallel_is_found():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    twins = Twins(nn.DataParallel(Net().double().to(device)))
    assert twins.report.fused_layers == 3
    assert set(twins.compare(frames().double().to(device))) == {3}


def test_a_layer_called_alone_is_fused_and_its_other_methods_run_as_written():
    twins, x = Twins(Net()), frames(WIDTH)
    with fused_calls() as specs:
        torch.testing.assert_close(twins.swapped.layers[0](x), twins.plain.layers[0](x))
        assert torch.equal(twins.swapped.layers[0].update(x), twins.plain.layers[0].update(x))
    assert len(specs) == 1


def test_a_second_swap_changes_nothing():
    twins = Twins(Net())
    assert fastdil.swap(twins.swapped) == twins.report
    assert twins.compare(frames()) == [3]


class Scriptable(Layer):
    def forward(self, x):
        return x + self.mix(F.relu(self.wide(x)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", [torch.fx.symbolic_trace, torch.jit.script])
def test_torchs_other_tracers_see_the_written_code(convert):
    twins, x = Twins(nn.Sequential(Scriptable(), Scriptable())), frames(WIDTH)
    assert torch.equal(convert(twins.swapped)(x), twins.plain(x))
    assert twins.compare(x) == [2]


def test_a_compiled_model_stays_fused_and_follows_edits(native):
    def backend(graph, _inputs):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    torch.compiler.reset()
    twins, graphs = Twins(Net().to(native.device)), []
    compiled = torch.compile(twins.swapped, backend=backend, fullgraph=True, dynamic=True)
    x, mask = frames().to(native.device), frame_mask().to(native.device)
    torch.testing.assert_close(compiled(x, mask=mask), twins.plain(x, mask))
    twins.change(lambda model: setattr(model.layers[2], "drop", nn.Tanh()))
    torch.testing.assert_close(compiled(x, mask=mask), twins.plain(x, mask))
    assert ["fastdil.stage_forward" in graph for graph in graphs] == [True, True]


def test_a_shared_layer_counts_once():
    layer = Layer()
    twins = Twins(nn.Sequential(layer, layer, layer))
    assert twins.report.fused_layers == 1
    assert twins.compare(frames(WIDTH)) == [3]
