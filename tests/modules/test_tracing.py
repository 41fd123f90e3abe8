"""TorchScript, the older ONNX exporter and torch.fx record standard operators that hold for other input."""

import io

import pytest
import torch
from torch import nn

import fastdil
from fastdil.asformer import MyTransformer
from tests.support import relative_error

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "error::torch.jit.TracerWarning"
)

MODELS = {
    "ms-tcn": lambda: fastdil.MultiStageModel(2, 2, 8, 6, 5, pass_features=True, causal=True),
    "ms-tcn++": lambda: fastdil.MS_TCN2(2, 1, 2, 8, 6, 5, share_refinement=True),
    "stage": lambda: fastdil.SingleStageModel(2, 8, 6, 5),
    "layer": lambda: fastdil.DualDilatedLayer(2, 1, 6),
    "asformer": lambda: MyTransformer(1, 2, 2, 2, 8, 6, 5, 0.3),
}


@pytest.fixture(params=MODELS)
def model(request):
    model = MODELS[request.param]().eval()
    model(torch.randn(1, 6, 5))  # what it remembers of this call must not reach the graph
    return model


def inputs(batch, frames, padding):
    x = torch.randn(batch, 6, frames)
    return {"x": x} | {
        "mask": {"mask": (x > -1).float()},
        "lengths": {"lengths": frames - torch.arange(batch)},
    }.get(padding, {})


class ByPosition(nn.Module):
    """`torch.jit.trace` passes no keyword-only argument."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, lengths):
        return self.model(x, lengths=lengths)


@pytest.mark.parametrize("padding", [None, "mask", "lengths"])
def test_a_jit_trace_saves_and_serves_other_sizes(model, padding):
    file, example, other = io.BytesIO(), inputs(2, 10, padding), inputs(3, 21, padding)
    torch.jit.save(
        torch.jit.trace(ByPosition(model) if padding == "lengths" else model, (*example.values(),)), file
    )
    assert relative_error(torch.jit.load(io.BytesIO(file.getvalue()))(**other), model(**other)) < 1e-5


@pytest.mark.parametrize("padding", [None, "mask"])
def test_the_older_onnx_exporter_gives_the_same_logits_at_another_length(model, padding):
    runtime = pytest.importorskip("onnxruntime")
    file, example, other = io.BytesIO(), inputs(2, 10, padding), inputs(2, 21, padding)
    axes = {name: {2: "frames"} for name in example}
    torch.onnx.export(
        model, (*example.values(),), file, dynamo=False, input_names=list(example), dynamic_axes=axes
    )
    (logits,) = runtime.InferenceSession(file.getvalue()).run(None, {k: v.numpy() for k, v in other.items()})
    assert relative_error(torch.from_numpy(logits), model(**other)) < 1e-5


def test_one_fx_graph_calls_every_convolution_and_takes_any_padding(model):
    graph = torch.fx.symbolic_trace(model)
    called = {graph.get_submodule(node.target) for node in graph.graph.find_nodes(op="call_module")}
    assert called >= {module for module in model.modules() if isinstance(module, nn.Conv1d)}
    for padding in (None, "mask", "lengths"):
        other = inputs(3, 21, padding)
        assert relative_error(graph(**other), model(**other)) < 1e-5


def test_an_fx_graph_refuses_features_that_it_was_not_traced_to_return():
    graph = torch.fx.symbolic_trace(MODELS["stage"]())
    with pytest.raises(ValueError, match="traced with return_features=False"):
        graph(torch.randn(1, 6, 5), return_features=True)


def test_the_loss_is_traced_too():
    loss, example = (
        fastdil.SegmentationLoss(weight=torch.rand(5)),
        (torch.randn(2, 5, 9), torch.ones(2, 9).long()),
    )
    other = torch.randn(3, 5, 20), torch.randint(5, (3, 20))
    for graph in (torch.jit.trace(loss, example), torch.fx.symbolic_trace(loss)):
        assert relative_error(graph(*other), loss(*other)) < 1e-5


def test_scripting_names_what_works_instead(model):
    for module in (model, nn.Sequential(model)):
        with pytest.raises(RuntimeError, match=r"use torch\.jit\.trace or torch\.export"):
            torch.jit.script(module)
