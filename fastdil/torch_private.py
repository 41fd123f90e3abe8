"""Every private name of torch that fastdil uses. tests/test_torch_private.py pins what each one does.

A name is looked up when it is used, so a release of torch that renames one breaks no import. Most functions
here then fall back on the public way, or on the answer that makes their callers run plain PyTorch.
"""

import ctypes
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.backends import cuda, cudnn
from torch.nn.modules import module as torch_module
from torch.utils.module_tracker import ModuleTracker

Function = TypeVar("Function", bound=Callable[..., Any])

torch_optimizer = import_module("torch.optim.optimizer")  # `torch.optim` deletes this attribute

# These have no public form. Only `TrainStep` and CUDA graphs need them.
_PATHS = {
    "pytree": "utils._pytree",
    "stop_allocating_to_pool": "_C._cuda_endAllocateToPool",
    "release_pool": "_C._cuda_releasePool",
}


def __getattr__(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return attrgetter(_PATHS[name])(torch)


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo and Triton."""
    function._dynamo_marked_constant = True
    return function


def _either(private: Function, fallback: Any) -> Function:
    """Calls `private`. If torch lacks a name in it, calls `fallback`, or returns it if it is a constant."""

    def guarded(*args: Any) -> Any:
        try:
            return private(*args)
        except AttributeError as error:
            result = fallback(*args) if callable(fallback) else fallback
            warnings.warn(f"fastdil runs slower with this torch: {error}", RuntimeWarning, stacklevel=1)
            return result

    return cast(Function, guarded)


def _or_else(fallback: Any) -> Callable[[Function], Function]:
    return lambda private: _either(private, fallback)


# What is tracing or transforming this thread's operations

count_dispatch_modes = _either(lambda: torch._C._len_torch_dispatch_stack(), 1)
is_under_torch_func = _either(lambda: torch._C._are_functorch_transforms_active(), True)
is_in_forward_mode = _either(lambda: forward_ad._current_level >= 0, True)
is_in_backward_pass = _either(lambda: torch._C._current_graph_task_id() != -1, lambda: ModuleTracker().is_bw)
is_under_make_fx = _either(
    lambda: torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None,
    lambda: import_module("torch.fx.experimental.proxy_tensor").get_proxy_mode() is not None,
)
is_exporting = _either(  # before 2.13, Dynamo may take the public function for True under torch.compile
    lambda: torch.compiler._is_exporting_flag or torch.jit.is_tracing(),
    lambda: torch.compiler.is_exporting() or torch.jit.is_tracing(),
)


@_or_else(False)
def is_counting_flops() -> bool:
    for index in range(torch._C._len_torch_dispatch_stack()):
        if type(torch._C._get_dispatch_stack_at(index)).__module__ == "torch.utils.flop_counter":
            return True
    return False


@_or_else(True)
def is_intercepted() -> bool:
    """Whether operations are being traced, transformed, checked or hooked. A default device is no matter."""
    modes = torch.overrides._get_current_function_mode_stack()
    return (
        any(type(mode).__module__ != "torch.utils._device" for mode in modes)
        or count_dispatch_modes() > 0
        or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        or torch.is_anomaly_enabled()
        or is_under_torch_func()
        or is_in_forward_mode()
        or is_in_backward_pass()
        or is_exporting()
    )


# Tensors

is_fake = _either(lambda x: isinstance(x, torch._subclasses.FakeTensor), lambda x: type(x) is not Tensor)
is_batched_gradient = _either(lambda x: torch._C._functorch.is_legacy_batchedtensor(x), False)
copy_each = _either(lambda *pair: torch._foreach_copy_(*pair), lambda *pair: list(map(Tensor.copy_, *pair)))
# An autograd function's `apply`, without its slow search of the arguments for torch.func's tensors.
direct_apply = _either(lambda function: super(torch.autograd.Function, function).apply, attrgetter("apply"))


def _has_data_pointer(tensor: Tensor) -> bool:
    try:
        return not tensor.is_neg() and tensor.data_ptr() != 0
    except RuntimeError:
        return False


@_or_else(_has_data_pointer)
def has_ordinary_memory(tensor: Tensor) -> bool:
    """Whether its address holds its values."""
    return not (tensor.is_neg() or tensor._is_zerotensor()) and torch._C._has_storage(tensor)


def _assert_after_waiting(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


@_or_else(_assert_after_waiting)
def assert_without_waiting(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def split_like(flat: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
    pieces = flat.split([one.numel() for one in like])
    return [piece.view_as(one) for piece, one in zip(pieces, like, strict=True)]


@_or_else(split_like)
def split_untracked(flat: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
    """`split_like`, but faster, because autograd does not track the pieces as views."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return torch._utils._unflatten_dense_tensors(flat, like)


@_or_else(lambda tensors: lambda *others: False)
def likeness_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test of whether other tensors have the same types, sizes, strides, dtypes and devices."""
    guards = cast(Any, torch._C._dynamo.guards)
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_tensor_function(value: Any) -> bool:
    """Whether it is one of torch's operations on tensors, in Python or in C++."""
    if isinstance(value, FunctionType):
        homes = ("torch.nn.functional", "torch.functional", "torch._jit_internal")
        return value.__globals__.get("__name__") in homes and value.__module__ in homes[:2]
    tables = [getattr(torch._C, name, None) for name in ("_VariableFunctions", "_nn")]
    return isinstance(value, BuiltinFunctionType) and any(
        getattr(table, value.__name__, None) is value for table in tables
    )


def parallel_for_address() -> int | None:
    """Of the parallel loop in torch's stable C interface. Its threads spare us a second OpenMP runtime."""
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value


# Modules, parameters and optimisers

# Keys of a module's `__dict__`, for code that is generated as text.
HOOK_TABLE_NAMES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
CHILD_TABLE_NAME = "_modules"
MEMBER_TABLE_NAMES = ("_parameters", "_buffers", CHILD_TABLE_NAME)  # in the order that getattr searches
REPLICATE_METHOD = "_replicate_for_data_parallel"
SOFTMAX_EXTRAS = {"_stacklevel": 3}  # keywords that nn.Softmax passes on, and that change no result

_BOOKKEEPING = frozenset(vars(nn.Module()))
_UNKNOWN_HOOKS = ({0: None},)  # a table that is not empty, so that the module is called


@_or_else(_UNKNOWN_HOOKS)
def global_hook_tables() -> tuple[dict[int, Any], ...]:
    return tuple([getattr(torch_module, "_global" + name) for name in HOOK_TABLE_NAMES])


def has_global_hooks() -> bool:
    return any(global_hook_tables())


@_or_else(_UNKNOWN_HOOKS)
def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """The hooks that run when it is called."""
    forward = module._forward_hooks, module._forward_pre_hooks
    return (*forward, module._backward_hooks, module._backward_pre_hooks)


@_or_else(lambda module: [one for one in vars(module).values() if isinstance(one, dict)])
def member_tables(module: nn.Module) -> Sequence[dict[str, Any]]:
    """Its own children, parameters and buffers."""
    return module._modules, module._parameters, module._buffers


def plain_attributes(module: nn.Module) -> list[Any]:
    """The values of those attributes that `nn.Module` did not put there."""
    return [value for name, value in vars(module).items() if name not in _BOOKKEEPING]


def call_methods(kind: type) -> tuple[str, ...]:
    """The methods that a call of such a module passes through."""
    names = ("__call__", "_call_impl", "forward") + ("_conv_forward",) * issubclass(kind, nn.Conv1d)
    return tuple([name for name in names if hasattr(kind, name)])


class ModuleWithTracedCall(nn.Module):
    """Lets a module rearrange its positional arguments, only while `torch.jit` traces it."""

    def traced_arguments(self, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return args, {}

    def _slow_forward(self, *args: Any, **kwargs: Any) -> Any:
        args, keywords = self.traced_arguments(args)
        return super()._slow_forward(*args, **keywords, **kwargs)


def metadata_of(state_dict: Any, prefix: str) -> dict[str, Any]:
    """The entry that a `state_dict` keeps, beside its keys, for the module whose keys start with `prefix`."""
    return getattr(state_dict, "_metadata", {}).get(prefix.removesuffix("."), {})


@_or_else(None)
def dict_versions(dicts: Sequence[dict[Any, Any]]) -> list[int] | None:
    """Numbers that change whenever a dict that is not empty does, or None where Python has no such thing."""
    version = cast(Any, torch._C._dynamo.guards).dict_version
    return list(map(version, dicts)) if _follows_attributes(version) else None


@cache
def _follows_attributes(version: Callable[[Any], int]) -> bool:
    """Some releases of Python set an object's attribute without telling those who watch its dict."""
    module, versions = nn.Module(), set()
    for change in ((setattr, 0), (setattr, 1), (delattr,)):
        versions.add(version(vars(module)))
        change[0](module, "rate", *change[1:])
        versions.add(version(vars(module)))
    return len(versions) == 4


@_or_else(True)
def has_gradient_hooks(parameters: Sequence[Tensor]) -> bool:
    return any(one._backward_hooks or one._post_accumulate_grad_hooks for one in parameters)


@_or_else(True)
def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """A `step` that was replaced on the object counts, unless a scheduler did that."""
    step = vars(optimizer).get("step")
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or torch_optimizer._global_optimizer_pre_hooks
        or torch_optimizer._global_optimizer_post_hooks
        or (step is not None and not hasattr(step, "_wrapped_by_lr_sched"))
    )


# CUDA. The public forms of these are slow enough to delay a launch

is_cudnn_enabled = _either(lambda: torch._C._get_cudnn_enabled(), lambda: cudnn.enabled)
float32_precision = _either(  # of the back end "cuda", for the operation "conv" or "matmul"
    lambda backend, operation: torch._C._get_fp32_precision_getter(backend, operation),
    lambda _, operation: getattr(cudnn if operation == "conv" else cuda, operation).fp32_precision,
)
_cudnn_choices = _either(
    lambda: (torch._C._get_cudnn_deterministic(), torch._C._get_cudnn_benchmark()),
    lambda: (cudnn.deterministic, cudnn.benchmark),
)
cuda_device_guard = _either(lambda index: torch.cuda._DeviceGuard(index), torch.cuda.device)
raw_cuda_stream = _either(
    lambda index: torch._C._cuda_getCurrentRawStream(index),
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)


def kernel_settings() -> tuple[Any, ...]:
    """The global settings by which torch chooses among CUDA kernels."""
    precisions = float32_precision("cuda", "conv"), float32_precision("cuda", "matmul")
    return *precisions, is_cudnn_enabled(), *_cudnn_choices(), torch.are_deterministic_algorithms_enabled()
