import copy
import random

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode

import fastdil
from fastdil.backends import cpu
from fastdil.streaming import StreamStep
from tests.support import assert_agree, relative_error

MODELS = {
    "ms-tcn++": lambda: fastdil.MS_TCN2(5, 4, 2, 64, 70, 7, causal=True),
    "shared": lambda: fastdil.MS_TCN2(
        3, 3, 3, 20, 70, 7, causal=True, share_refinement=True, dual_form="paper"
    ),
    "features": lambda: fastdil.MultiStageModel(
        3, 4, 16, 70, 7, causal=True, pass_features=True, kernel_size=4
    ),
    "stage": lambda: fastdil.SingleStageModel(9, 110, 70, 7, causal=True, return_features=True),
    "layer": lambda: fastdil.DualDilatedLayer(3, 1, 70, causal=True, kernel_size=2),
    "pointwise": lambda: fastdil.SingleStageModel(2, 8, 70, 7, kernel_size=1),
}


def offline(model, x):
    with fastdil.use_backend("reference"):
        result = copy.deepcopy(model).eval().to("cpu", torch.float64)(x.to("cpu", torch.float64))
    result = result[0] if isinstance(result, tuple) else result
    return result[-1] if result.dim() == 4 else result


def streamed(stream, x, sizes=(1, 1, 2, 3, 7, 40, 250)):
    """In chunks of random sizes."""
    pick, results, start = random.Random(0).choice, [], 0
    while start < x.shape[2]:
        results.append(stream(x[..., start : start + pick(sizes)]))
        start += results[-1].shape[2]
    return torch.cat(results, 2)


@pytest.fixture
def model():
    return MODELS["ms-tcn++"]()


@pytest.fixture
def x():
    return torch.randn(2, 70, 30)


@pytest.mark.parametrize("instruction_set", cpu.instruction_sets(), ids="cpu-{}".format)
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_chunks_of_any_size_give_the_offline_result(name, batch, instruction_set):
    model, x = MODELS[name](), torch.randn(batch, 70, 1200)
    stream = fastdil.Stream(model)
    with cpu.use_instruction_set(instruction_set):
        assert_agree({"logits": streamed(stream, x)}, {"logits": offline(model, x)})
    assert {type(stage) for stage in stream._stages} == {cpu.ChunkedStage}


@pytest.mark.parametrize("name", MODELS)
def test_float64_streams_too(name):
    model, x = MODELS[name]().double(), torch.randn(2, 70, 700, dtype=torch.float64)
    assert relative_error(streamed(fastdil.Stream(model), x), offline(model, x)) < 1e-12


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_streams_too(triton_target, model):
    x = torch.randn(2, 70, 400)
    assert_agree({"logits": streamed(fastdil.Stream(model.cuda()), x.cuda())}, {"logits": offline(model, x)})


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_streams_too(model, x, autocast):
    expected = offline(model, x)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        actual = streamed(
            fastdil.Stream(model if autocast else model.bfloat16()), x if autocast else x.bfloat16()
        )
    assert actual.dtype == torch.bfloat16
    assert relative_error(actual, expected) < 2**-6


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_memory_does_not_grow_and_no_graph_is_kept(model, backend):
    stream, frame = fastdil.Stream(model), torch.randn(1, 70, 1, requires_grad=True)
    with fastdil.use_backend(backend), torch.profiler.profile(profile_memory=True) as profile:
        assert not stream(frame).requires_grad
        with torch.profiler.record_function("later"):
            for _ in range(5):
                stream(frame)
    assert [event.cpu_memory_usage for event in profile.events() if event.name == "later"] == [0]


def test_reset_starts_afresh_with_any_batch_size(model, x):
    stream = fastdil.Stream(model)
    stream(torch.full((5, 70, 9), torch.nan))
    stream.reset()
    assert_agree({"logits": streamed(stream, x)}, {"logits": offline(model, x)})


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", ["ms-tcn++", "features", "pointwise"])
def test_one_sequence_starts_afresh_while_the_others_go_on(name, backend):
    model, x = MODELS[name](), torch.randn(3, 70, 90)
    stream, before = fastdil.Stream(model), x[..., :37].clone()
    before[1, :, -1] = torch.nan
    stream.reset(1)
    with fastdil.use_backend(backend), torch.inference_mode():
        stream(before)
    stream.reset(1)
    later = streamed(stream, x[..., 37:])
    assert relative_error(later[[1]], offline(model, x[[1], :, 37:])) < 1e-5
    assert relative_error(later[[0, 2]], offline(model, x[[0, 2]])[..., 37:]) < 1e-5
    with pytest.raises(IndexError, match="from 0 to 2, got 3"):
        stream.reset(3)


def test_a_frame_costs_the_same_whatever_the_reach_where_no_ring_kernel_runs():
    class Written(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            self.elements += 0 if op.is_view else result.numel()
            return result

    costs, frame = [], torch.randn(1, 8, 1, dtype=torch.float64)
    for dilation in (2, 4096):
        stream = fastdil.Stream(fastdil.DualDilatedLayer(dilation, 1, 8, causal=True).double())
        stream(frame)
        with Written() as written:
            stream(frame)
        costs.append(written.elements)
    assert 0 < costs[0] == costs[1]


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = fastdil.DilatedResidualLayer(2, 70, 70, causal=True)
        self.stream = fastdil.Stream(self.model)

    def forward(self, x):
        return self.stream(x + 1) * 2


RECORDERS = {
    "export": lambda module, x: torch.export.export(module, (x,)),
    "strict export": lambda module, x: torch.export.export(module, (x,), strict=True),
    "jit": torch.jit.trace,
    "fx": lambda module, _: torch.fx.symbolic_trace(module),
    "make_fx": lambda module, x: make_fx(module)(x),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("recorder", RECORDERS)
def test_exporting_a_module_that_holds_a_stream_raises_and_loses_nothing(x, recorder):
    holder = Holder()
    holder(x[..., :10])
    with pytest.raises(Exception, match="a Stream cannot be exported"):
        RECORDERS[recorder](holder, x)
    assert relative_error(holder(x[..., 10:]), 2 * offline(holder.model, x + 1)[..., 10:]) < 1e-5


def test_a_compiled_module_keeps_its_streams_state(x):
    holder = Holder()
    compiled = torch.compile(holder, backend="eager")
    assert relative_error(streamed(compiled, x, sizes=[3]), 2 * offline(holder.model, x + 1)) < 1e-5


def stepping(step, state):
    def feed(chunk):
        result, state[:] = step(chunk, list(state))
        return result

    return feed


@pytest.mark.parametrize("name", MODELS)
def test_the_pure_step_gives_the_offline_result(name):
    model, x = MODELS[name](), torch.randn(2, 70, 120)
    step = StreamStep(model)
    zeros = step.initial_state(2)
    assert relative_error(streamed(stepping(step, list(zeros)), x), offline(model, x)) < 1e-5
    assert not any(tensor.any() for tensor in zeros)


def test_the_pure_step_exports_with_a_free_batch_and_chunk_length(x):
    model = fastdil.MS_TCN2(2, 1, 2, 8, 70, 7, causal=True, share_refinement=True)
    step, free = StreamStep(model), torch.export.Dim.DYNAMIC
    state = step.initial_state(3)
    shapes = {0: free, 2: free}, [{0: free}] * len(state)
    program = torch.export.export(step, (torch.randn(3, 70, 5), state), dynamic_shapes=shapes)
    actual = streamed(stepping(program.module(), step.initial_state(2)), x, sizes=(1, 2, 7))
    assert relative_error(actual, offline(model, x)) < 1e-5


def test_a_lazily_negated_chunk_is_read_negated(model, x):
    assert torch.equal(fastdil.Stream(model)(torch.complex(x, x).conj().imag), fastdil.Stream(model)(-x))


def test_a_copy_goes_on_alone(model, x):
    stream = fastdil.Stream(model)
    expected = offline(model, x)[..., 10:]
    stream(x[..., :10])
    other = copy.deepcopy(stream)
    stream(x[..., 20:])
    model.Rs[-1].conv_out.bias.data += 1
    assert_agree({"logits": other(x[..., 10:])}, {"logits": expected})


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("edit", ["in place", "data", "parameter", "module"])
def test_new_weights_take_effect_at_the_next_chunk(model, x, edit, backend):
    stream, last = fastdil.Stream(model), model.Rs[-1]
    with fastdil.use_backend(backend):
        stream(x[..., :10])
        if edit == "in place":
            last.conv_out.weight.data.mul_(3)
        elif edit == "data":
            last.conv_out.weight.data = last.conv_out.weight.data * 3
        elif edit == "parameter":
            last.conv_out.weight = nn.Parameter(last.conv_out.weight * 3)
        else:
            last.conv_out = nn.Conv1d(64, 7, 1)
        assert_agree({"logits": stream(x[..., 10:])}, {"logits": offline(model, x)[..., 10:]})


def test_a_model_that_changes_dtype_needs_a_reset(model, x):
    stream = fastdil.Stream(model)
    stream(x)
    model.half()
    with pytest.raises(RuntimeError, match=r"reset\(\)"):
        stream(x)
    stream.reset()
    assert stream(x.half()).dtype == torch.float16


@pytest.mark.parametrize(
    "wrong", [lambda x: x[:1], lambda x: x[:, 1:], lambda x: x[0], lambda x: x[..., :0], torch.Tensor.half]
)
def test_a_wrong_chunk_is_refused_and_loses_nothing(model, x, wrong):
    stream = fastdil.Stream(model)
    stream(x[..., :10])
    with pytest.raises(ValueError, match="chunk must have"):
        stream(wrong(x))
    assert_agree({"logits": stream(x[..., 10:])}, {"logits": offline(model, x)[..., 10:]})


def test_a_first_chunk_must_suit_the_model(model, x):
    with pytest.raises(ValueError, match=r"\(B,70,T\)"):
        fastdil.Stream(model)(x[:, 1:])
    with pytest.raises(TypeError, match="dtype"):
        fastdil.Stream(model)(x.half())


def test_an_interrupted_chunk_is_not_built_on(model, x, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    stream = fastdil.Stream(model)
    with monkeypatch.context() as patch:
        patch.setattr(cpu.extension, "run", interrupt)
        with pytest.raises(KeyboardInterrupt):
            stream(x)
    with pytest.raises(RuntimeError, match="did not finish"):
        stream(x)


def test_a_model_that_reads_later_frames_is_refused(model):
    model.Rs[1] = fastdil.Refinement(2, 8, 7, 7)
    for refused in (model, fastdil.MultiStageModel(2, 2, 8, 4, 3)):
        with pytest.raises(ValueError, match="causal=True"):
            fastdil.Stream(refused)
    with pytest.raises(TypeError, match="got Conv1d"):
        fastdil.Stream(nn.Conv1d(1, 1, 1))


@pytest.mark.parametrize(
    "alter",
    [
        lambda model: model.register_forward_pre_hook(lambda *args: None),
        lambda model: model.Rs[0].layers[1].register_forward_hook(lambda *args: None),
        lambda model: prune.l1_unstructured(model.PG.conv_fusion[0], "weight", 0.5),
        lambda model: nn.utils.parametrizations.weight_norm(model.PG.conv_out),
        lambda model: setattr(model.PG.conv_out, "bias", None),
        lambda model: setattr(model.PG.conv_out, "forward", torch.relu),
    ],
)
def test_a_hook_is_refused_and_never_bypassed(model, x, alter):
    stream = fastdil.Stream(model)
    stream(x)
    alter(model)
    for attempt in (lambda: stream(x), lambda: fastdil.Stream(model)):
        with pytest.raises(ValueError, match="hooked, pruned"):
            attempt()
