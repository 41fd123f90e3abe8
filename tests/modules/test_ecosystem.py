"""fastdil's own modules and swapped ones, with the rest of PyTorch."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastdil
from bench import plain
from tests.modules.support import KINDS, batch, build, gradients
from tests.processes import assert_clean_exit, torchrun
from tests.support import assert_agree, assert_identical, model_results, relative_error


@pytest.fixture(params=KINDS)
def model(request):
    return build(request.param)


def exact_results(model, x):
    with fastdil.use_backend("reference"):
        return model_results(copy.deepcopy(model).double(), x.double())


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastdil":
            self.calls[op] = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        return op(*args, **(kwargs or {}))


def test_every_operator_passes_opcheck(native, model, monkeypatch):
    x, labels = (tensor.to(native.device) for tensor in batch())
    with OperatorCalls() as seen:
        fastdil.SegmentationLoss()(model.to(x).train()(x), labels).backward()
    assert len(seen.calls) == 4
    # opcheck compares whole buffers, and the saved ones have places that are never written.
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    for op, args in seen.calls.items():
        torch.library.opcheck(op, args)


@pytest.mark.parametrize("training", [False, True])
def test_one_compiled_graph_serves_every_length(native, model, training):
    torch.compiler.reset()
    model, loss = model.to(native.device).train(training), fastdil.SegmentationLoss()

    def step(x, labels):
        return loss(model(x), labels)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for frames in (33, 70, 500):
        results = []
        for function in (compiled, step):
            torch.manual_seed(frames)
            with torch._dynamo.config.patch(error_on_recompile=True):
                value = function(*(tensor.to(native.device) for tensor in batch(frames)))
            results.append(dict(enumerate((value, *torch.autograd.grad(value, list(model.parameters()))))))
        assert_identical(*results)


def test_inductor_keeps_the_values(native, model):
    torch.compiler.reset()
    model, x = model.to(native.device), batch()[0].to(native.device)
    expected = model_results(model, x.mT.contiguous().mT)
    model.forward = torch.compile(model.forward, fullgraph=True, dynamic=True)
    assert_agree(model_results(model, x.mT.contiguous().mT), expected)


def test_compiled_models_take_lengths(native):
    torch.compiler.reset()
    model, x = build("own").to(native.device), batch()[0].to(native.device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    lengths = torch.tensor([33, 5, 1, 20])
    assert torch.equal(compiled(x, lengths=lengths), model(x, lengths=lengths))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_gives_eagers_dtypes_within_twice_its_error(native, model, dtype):
    model, x = model.to(native.device), batch(200)[0].to(native.device)
    exact = exact_results(model, x)["output"]
    with torch.autocast(native.device, dtype):
        output = model(x)
        with fastdil.use_backend("reference"):
            eager = model(x)
    assert output.dtype == eager.dtype == dtype
    assert relative_error(output, exact) <= 2 * relative_error(eager, exact)
    output.float().square().mean().backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(native, model, reentrant):
    model, x = model.to(native.device).train(), batch()[0].to(native.device).requires_grad_()
    runs = []
    for forward in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(3)
        model.zero_grad()
        forward(x).square().sum().backward()
        runs.append({name: parameter.grad for name, parameter in model.named_parameters()})
    assert_identical(*runs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_returns_to_the_back_end_of_the_forward_pass(model, reentrant):
    x, grads = batch()[0].requires_grad_(), []
    for forward in (model.train(), lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(3)
        x.grad = None
        with fastdil.use_backend("reference"):
            loss = forward(x).square().sum()
        loss.backward()
        grads.append(x.grad)
    assert torch.equal(*grads)


def test_a_float32_mask_promotes_logits_under_autocast_as_in_plain_code(native):
    x = batch()[0].to(native.device)
    with torch.autocast(native.device, torch.bfloat16):
        fused, eager = (
            kind.MultiStageModel(2, 2, 16, 6, 5).to(x)(x, torch.ones_like(x)) for kind in (fastdil, plain)
        )
    assert fused.dtype == eager.dtype == torch.float32


def test_inference_mode_gives_the_same_logits(native, model):
    model, x = model.to(native.device), batch()[0].to(native.device)
    with torch.inference_mode():
        logits = model(x.clone())
    assert relative_error(logits, model(x)) < 1e-6


def test_two_processes_give_the_gradients_of_one(tmp_path):
    assert_clean_exit(torchrun(tmp_path / "grads.pt", program=("-m", "tests.modules.data_parallel")))
    for kind, distributed in torch.load(tmp_path / "grads.pt").items():
        assert_agree(distributed, gradients(build(kind), *batch()))


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_standard_operators_and_a_dynamic_length(model, strict):
    shapes = ({2: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(model, (batch()[0],), dynamic_shapes=shapes, strict=strict)
    assert not [node for node in program.graph.nodes if "fastdil" in str(node.target)]
    x, _ = batch(70)
    assert relative_error(program.module()(x), model(x)) < 1e-5


def test_onnx_runtime_gives_the_same_logits_at_another_length(model):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    runtime.disable_telemetry_events()
    program = torch.onnx.export(model, (batch()[0],), dynamic_shapes=({2: "frames"},), verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session, (x, _) = runtime.InferenceSession(program.model_proto.SerializeToString()), batch(70)
    (logits,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert relative_error(torch.from_numpy(logits), model(x)) < 1e-5


def gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)[0]


def test_second_order_gradients_name_the_way_out(model):
    x, _ = batch()
    with pytest.raises(RuntimeError, match=r'use_backend\("reference"\)'):
        gradient_penalty(model, x)
    with fastdil.use_backend("reference"):
        assert relative_error(gradient_penalty(model, x), gradient_penalty(model.double(), x.double())) < 1e-4


def test_batched_gradients_name_the_way_out(model):
    with pytest.raises(RuntimeError, match=r'use_backend\("reference"\)'):
        torch.autograd.functional.jacobian(model, batch(3)[0], vectorize=True)


def test_torch_func_gives_the_right_answers(model):
    (x, labels), loss = batch(), fastdil.SegmentationLoss()

    def one_loss(x, labels):
        return loss(model(x[None]), labels[None])

    per_sequence = torch.func.vmap(torch.func.grad(one_loss))(x, labels)
    first = x[0].clone().requires_grad_()
    (expected,) = torch.autograd.grad(one_loss(first, labels[0]), first)
    assert relative_error(per_sequence[0], expected) < 1e-5

    _, slope = torch.func.jvp(lambda x: one_loss(x, labels[0]), (x[0],), (expected,))
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        dual = one_loss(torch.autograd.forward_ad.make_dual(x[0].clone(), expected), labels[0])
        for tangent in (slope, torch.autograd.forward_ad.unpack_dual(dual).tangent):
            assert relative_error(tangent, expected.square().sum()) < 1e-4
