"""What each private name of torch does, and what fastdil does without it.

If a test fails on a new release of torch, mend fastdil/torch_private.py.
"""

import ast
import ctypes
import re
import sys
from collections import OrderedDict
from pathlib import Path
from types import FunctionType, ModuleType

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import fastdil
import fastdil.kernels
from fastdil import torch_private
from fastdil.asformer import MyTransformer
from tests.support import assert_agree

SOURCE = Path(torch_private.__file__)
PRIVATE_NAMES = sorted(
    {
        node.attr
        for node in ast.walk(ast.parse(SOURCE.read_text()))
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
    }
    - {"_C", "_dynamo_marked_constant", "_slow_forward"}  # torch's core, and two that fastdil only offers
)


def without(names, monkeypatch):
    """Lets fastdil see a torch that has renamed them. Deleting them would break torch's own code."""

    class Rename(ast.NodeTransformer):
        def visit_Attribute(self, node):
            node.attr += "_renamed" * (node.attr in names)
            return self.generic_visit(node)

    module = ModuleType(torch_private.__name__)
    exec(compile(Rename().visit(ast.parse(SOURCE.read_text())), SOURCE, "exec"), vars(module))
    functions = {
        id(value): vars(module)[name]
        for name, value in vars(torch_private).items()
        if isinstance(value, FunctionType)
    }
    for name, user in list(sys.modules.items()):
        if name.startswith("fastdil."):
            for key, value in list(vars(user).items()):
                if id(value) in functions:
                    monkeypatch.setattr(user, key, functions[id(value)])


def seen_by(probe, run):
    """What `probe` returns inside a function that `run` is given."""
    seen = []
    run(lambda x: (seen.append(probe()), x * 2)[1])
    return seen[0]


def test_an_assertion_without_waiting_still_raises_on_the_cpu():
    torch_private.assert_without_waiting(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="the cause"):
        torch_private.assert_without_waiting(torch.tensor(False), "the cause")


def test_fake_tensors_and_their_dispatch_mode_are_recognised():
    assert torch_private.count_dispatch_modes() == 0
    with FakeTensorMode():
        assert torch_private.is_fake(torch.ones(1))
        assert torch_private.count_dispatch_modes() == 1


def test_torch_func_is_recognised():
    assert not torch_private.is_under_torch_func()
    assert seen_by(torch_private.is_under_torch_func, lambda f: torch.vmap(f)(torch.ones(2)))


@pytest.mark.parametrize("batched", [False, True])
def test_batched_gradients_and_the_backward_pass_are_recognised(batched):
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(
        lambda grad: seen.extend(
            [torch_private.is_batched_gradient(grad), torch_private.is_in_backward_pass()]
        )
    )
    torch.autograd.grad(y, x, torch.eye(2) if batched else torch.ones(2), is_grads_batched=batched)
    assert seen == [batched, True]
    assert not torch_private.is_in_backward_pass()


def test_export_is_told_from_compilation():
    class Probe(torch.nn.Module):
        def forward(self, x):
            return x + torch_private.is_exporting()

    x = torch.zeros(1)
    assert torch.export.export(Probe(), (x,)).module()(x) == 1
    assert torch.compile(Probe(), backend="eager", fullgraph=True)(x) == 0


def test_make_fx_is_recognised():
    assert not torch_private.is_under_make_fx()
    assert seen_by(torch_private.is_under_make_fx, lambda f: make_fx(f)(torch.ones(2)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_only_a_traced_call_has_its_arguments_rearranged():
    class Shift(torch_private.ModuleWithTracedCall):
        def traced_arguments(self, args):
            return args, {"by": 2}

        def forward(self, x, by=1):
            return x + by

    x = torch.zeros(1)
    assert (Shift()(x), torch.jit.trace(torch.nn.Sequential(Shift()), x, check_trace=False)(x)) == (1, 2)


def test_forward_mode_is_recognised():
    assert not torch_private.is_in_forward_mode()
    with forward_ad.dual_level():
        assert torch_private.is_in_forward_mode()


def test_lazy_tensors_have_no_ordinary_memory():
    assert torch_private.has_ordinary_memory(torch.ones(2))
    for lazy in (torch.ones(2)._neg_view(), torch._efficientzerotensor(2), torch.ones(2).to_sparse()):
        assert not torch_private.has_ordinary_memory(lazy)


def test_a_constant_function_runs_only_while_it_is_compiled():
    calls = []

    @torch_private.constant_when_compiled
    def constant():
        calls.append(1)
        return 3

    compiled = torch.compile(lambda x: x + constant(), backend="eager", fullgraph=True)
    assert compiled(torch.zeros(1)) == compiled(torch.zeros(1)) == 3
    assert len(calls) == 1


def test_untracked_pieces_share_memory_but_are_no_views():
    flat = torch.arange(8.0)
    first, second = torch_private.split_untracked(flat, [torch.empty(2, 3), torch.empty(2)])
    assert (first.shape, second.tolist(), first.data_ptr()) == ((2, 3), [6, 7], flat.data_ptr())
    assert first._base is None


def test_the_parallel_loop_covers_its_range():
    body = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    loop = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, body, ctypes.c_void_p)
    covered = []
    loop(torch_private.parallel_for_address())(
        2, 9, 1, body(lambda a, b, _: covered.extend(range(a, b))), None
    )
    assert sorted(covered) == list(range(2, 9))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_each_kind_of_hook_is_found(kind):
    module = torch.nn.ReLU()
    assert not any(torch_private.hook_tables(module))
    getattr(module, f"register_{kind}_hook")(print)
    assert any(torch_private.hook_tables(module))
    assert not torch_private.has_global_hooks()
    with getattr(torch.nn.modules.module, f"register_module_{kind}_hook")(print):
        assert torch_private.has_global_hooks()
        assert any(torch_private.global_hook_tables())


def test_a_dicts_version_changes_with_it():
    tables = [{"a": 1}, OrderedDict(a=1)]
    seen = [torch_private.dict_versions(tables)]
    if seen == [None]:
        assert sys.version_info >= (3, 13)
        pytest.skip("this Python does not tell of changed attributes")
    assert torch_private.dict_versions(tables) == seen[0]
    for change in (
        lambda d: d.update(a=2),
        lambda d: d.setdefault("b"),
        lambda d: d.pop("a"),
        lambda d: d.clear(),
    ):
        list(map(change, tables))
        seen.append(torch_private.dict_versions(tables))
    assert [len(set(versions)) for versions in zip(*seen, strict=True)] == [5, 5]


def test_only_like_tensors_pass_a_likeness_check():
    x = torch.ones(2, 3)
    is_like = torch_private.likeness_check([x])
    assert is_like(x * 2)
    assert not any(map(is_like, (x[:1], x[0], x.half(), x.to("meta"), x.to_sparse(), x.mT.contiguous().mT)))


def test_a_modules_members_are_told_from_its_plain_attributes():
    module = torch.nn.Module()
    module.child, module.weight = torch.nn.ReLU(), torch.nn.Parameter(torch.ones(1))
    module.mean, module.rate = torch.nn.Buffer(torch.ones(1)), 0.5
    assert list(map(list, torch_private.member_tables(module))) == [["child"], ["weight"], ["mean"]]
    assert torch_private.plain_attributes(module) == [0.5]


@pytest.mark.parametrize("name", torch_private.call_methods(torch.nn.Conv1d))
def test_a_call_passes_through_each_method(name, monkeypatch):
    monkeypatch.setattr(torch.nn.Conv1d, name, lambda *_: "patched")
    assert torch.nn.Conv1d(1, 1, 1)(None) == "patched"


def test_the_names_of_tables_are_keys_of_a_module():
    module = torch.nn.Module()
    names = (*torch_private.HOOK_TABLE_NAMES, *torch_private.MEMBER_TABLE_NAMES)
    tables = (*torch_private.hook_tables(module), *torch_private.member_tables(module))
    assert {id(vars(module)[name]) for name in names} == set(map(id, tables))
    assert vars(module)[torch_private.CHILD_TABLE_NAME] is torch_private.member_tables(module)[0]


def test_data_parallel_asks_each_module_for_its_replica():
    assert callable(getattr(torch.nn.Module, torch_private.REPLICATE_METHOD))
    assert torch_private.REPLICATE_METHOD in torch.nn.parallel.replicate.__code__.co_names


def test_the_softmax_module_passes_on_only_known_extras(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "softmax", lambda x, dim, **extras: extras)
    assert torch.nn.Softmax(1)(None).keys() == torch_private.SOFTMAX_EXTRAS.keys()


def test_tensor_functions_are_told_from_others():
    functional = torch.nn.functional
    operations = torch.cat, torch.einsum, functional.relu, functional.gelu, functional.max_pool1d
    assert all(map(torch_private.is_tensor_function, operations))
    assert not any(map(torch_private.is_tensor_function, (torch.manual_seed, torch.set_num_threads, len)))


@pytest.mark.parametrize("on", [False, True])
def test_cudnns_settings_are_read(on):
    with torch.backends.cudnn.flags(enabled=on, allow_tf32=on):
        assert torch_private.is_cudnn_enabled() == on
        assert (torch_private.float32_precision("cuda", "conv") == "tf32") == on


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_guard_and_the_raw_stream_agree_with_the_public_calls():
    last = torch.cuda.device_count() - 1
    with torch.cuda.stream(stream := torch.cuda.Stream(last)), torch_private.cuda_device_guard(last):
        assert torch.cuda.current_device() == last
        assert torch_private.raw_cuda_stream(last) == stream.cuda_stream


def test_a_tree_of_containers_is_taken_apart_and_rebuilt():
    leaves, structure = torch_private.pytree.tree_flatten((1, [2.0, {"a": 3}]))
    assert torch_private.pytree.tree_unflatten(leaves[::-1], structure) == (3, [2.0, {"a": 1}])
    assert torch_private.pytree.tree_map_only(int, str, [1, 2.0]) == ["1", 2.0]


def test_a_state_dict_has_metadata_for_each_module():
    state = torch.nn.Sequential(torch.nn.BatchNorm1d(1)).state_dict()
    assert [torch_private.metadata_of(state, prefix)["version"] for prefix in ("", "0.")] == [1, 2]


def test_lists_of_tensors_are_copied_and_a_change_of_device_is_one_op():
    torch_private.copy_each(copies := [torch.zeros(2), torch.zeros(1)], [torch.ones(2), torch.ones(1)])
    assert torch.cat(copies).tolist() == [1, 1, 1]


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_parameters_hooks_are_found(register):
    parameter = torch.ones(1, requires_grad=True)
    with getattr(parameter, register)(print):
        assert torch_private.has_gradient_hooks([parameter])
    assert not torch_private.has_gradient_hooks([parameter])


def test_an_optimisers_hooks_are_told_from_a_schedulers_wrapper():
    optimizer = torch.optim.SGD([torch.ones(1)], 0.1)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    own = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
    for register in (*own, register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(print):
            assert torch_private.has_step_hooks(optimizer)
        assert not torch_private.has_step_hooks(optimizer)
    optimizer.step = print
    assert torch_private.has_step_hooks(optimizer)


@pytest.mark.parametrize(
    "context",
    [torch.overrides.BaseTorchFunctionMode, torch.autograd.graph.save_on_cpu, forward_ad.dual_level],
)
def test_interception_is_recognised(context):
    with context():
        assert torch_private.is_intercepted()
    with torch.device("cpu"):
        assert not torch_private.is_intercepted()


def test_each_setting_that_chooses_kernels_shows():
    settings = set()
    for name in ("none", "enabled", "benchmark", "deterministic", "allow_tf32"):
        with torch.backends.cudnn.flags(**{"allow_tf32": False} | ({} if name == "none" else {name: True})):
            settings.add(torch_private.kernel_settings())
    assert len(settings) == 5


@pytest.mark.skipif(torch.version.cuda is None, reason="only a CUDA build has these names")
def test_a_graphs_memory_pool_can_be_closed():
    assert callable(torch_private.stop_allocating_to_pool)
    assert callable(torch_private.release_pool)


def results_of_each_interface():
    torch.manual_seed(0)
    x, target, lengths = torch.randn(2, 6, 20), torch.randint(5, (2, 20)), [20, 9]
    causal = fastdil.MS_TCN2(2, 2, 1, 8, 6, 5, causal=True, dropout=0.0)
    results = {}
    for name, model in {
        "ms-tcn++": causal,
        "asformer": MyTransformer(1, 2, 2, 2, 8, 6, 5, 0, dropout=0.0),
    }.items():
        step = fastdil.TrainStep(model, fastdil.SegmentationLoss(), torch.optim.SGD(model.parameters(), 0.1))
        step(x, target, lengths=lengths)
        results[name] = fastdil.freeze(model)(x, lengths=lengths)
        results[f"{name} under vmap"] = torch.vmap(model)(x[None])
    causal.PG.conv_out.register_forward_hook(lambda _, __, logits: 2 * logits)
    return results | {"hooked": causal(x)}


@pytest.fixture(scope="module")
def usual_results():
    return results_of_each_interface()


@pytest.mark.filterwarnings("ignore:fastdil runs slower")
@pytest.mark.parametrize("name", [*PRIVATE_NAMES, "all of them"])
def test_models_give_the_same_results_without_a_name(name, usual_results, monkeypatch):
    without([name] if name in PRIVATE_NAMES else PRIVATE_NAMES, monkeypatch)
    assert_agree(results_of_each_interface(), usual_results)


@pytest.mark.parametrize(
    "name",
    [
        "_AutoDispatchBelowADInplaceOrView",
        "_dynamo",
        "_has_storage",
        "_is_exporting_flag",
        "_len_torch_dispatch_stack",
        "_modules",
    ],
)
def test_the_kernels_still_run_without_a_name_that_only_buys_speed(name, native, monkeypatch):
    without([name], monkeypatch)
    model = fastdil.SingleStageModel(2, 8, 6, 5).to(native.device)
    with pytest.warns(RuntimeWarning, match="fastdil runs slower"):
        model(torch.randn(1, 6, 9, device=native.device)).sum().backward()


@pytest.mark.parametrize(
    "test",
    [
        test_an_assertion_without_waiting_still_raises_on_the_cpu,
        test_make_fx_is_recognised,
        test_lazy_tensors_have_no_ordinary_memory,
        test_lists_of_tensors_are_copied_and_a_change_of_device_is_one_op,
        test_each_setting_that_chooses_kernels_shows,
        lambda: test_cudnns_settings_are_read(True),
        lambda: test_cudnns_settings_are_read(False),
    ],
)
def test_the_public_way_gives_the_same_answers(test, monkeypatch):
    without(PRIVATE_NAMES, monkeypatch)
    with pytest.warns(RuntimeWarning, match="fastdil runs slower"):
        test()


def test_no_other_file_uses_a_private_name_of_torch():
    package = SOURCE.parent
    files = {*package.rglob("*.py"), *Path(fastdil.kernels.__path__[0]).rglob("*.py")} - {SOURCE}
    private = re.compile(r"(?<![\w\"])torch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import .*\b_[a-zA-Z]")
    assert not [file.name for file in files if private.search(file.read_text())]
