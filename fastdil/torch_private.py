"""Every private name of torch that fastdil uses. tests/test_torch_private.py pins what each one does."""

import ctypes
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor as FakeTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree as pytree  # noqa: F401
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_guards: Any = torch._C._dynamo.guards

assert_without_waiting = torch._assert_async
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_under_torch_func = torch._C._are_functorch_transforms_active
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_exporting() -> bool:
    """Before 2.13, Dynamo may take the public function for True under plain torch.compile."""
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()


def is_under_make_fx() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def has_ordinary_memory(tensor: Tensor) -> bool:
    """Whether its address holds its values."""
    return not (tensor.is_neg() or tensor._is_zerotensor()) and torch._C._has_storage(tensor)


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, less its import of Dynamo and Triton."""
    function._dynamo_marked_constant = True
    return function


def direct_apply(function: Any) -> Any:
    return super(torch.autograd.Function, function).apply


def split_like(flat: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
    pieces = flat.split([one.numel() for one in like])
    return [piece.view_as(one) for piece, one in zip(pieces, like, strict=True)]


def split_untracked(flat: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
    """Pieces of `flat` with the shapes of `like`. Autograd does not track them as views, which is slow."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return torch._utils._unflatten_dense_tensors(flat, like)


def parallel_for_address() -> int | None:
    """Of torch's parallel loop in C. Its threads spare us a second OpenMP runtime."""
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value


GLOBAL_HOOK_TABLES = (
    torch_module._global_forward_hooks,
    torch_module._global_forward_pre_hooks,
    torch_module._global_backward_hooks,
    torch_module._global_backward_pre_hooks,
)
_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """The hooks that run when it is called."""
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )


def member_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Its own children, parameters and buffers."""
    return module._modules, module._parameters, module._buffers


def dict_versions(dicts: Sequence[dict[Any, Any]]) -> list[int] | None:
    """Numbers that change whenever a dict that is not empty does, or None where Python has no such thing."""
    return list(map(_guards.dict_version, dicts)) if _versions_follow_attributes() else None


@cache
def _versions_follow_attributes() -> bool:
    """Some releases of Python set an object's attribute without telling those who watch its dict."""
    module, versions = torch.nn.Module(), set()
    for change in ((setattr, 0), (setattr, 1), (delattr,)) if hasattr(_guards, "dict_version") else ():
        versions.add(_guards.dict_version(vars(module)))
        change[0](module, "rate", *change[1:])
        versions.add(_guards.dict_version(vars(module)))
    return len(versions) == 4


def plain_attributes(module: torch.nn.Module) -> list[Any]:
    """The values of those that `nn.Module` did not put there."""
    return [value for name, value in vars(module).items() if name not in _BOOKKEEPING]


class ModuleWithTracedCall(torch.nn.Module):
    """Lets a module rearrange its positional arguments, only while `torch.jit` traces it."""

    def traced_arguments(self, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return args, {}

    def _slow_forward(self, *args: Any, **kwargs: Any) -> Any:
        args, keywords = self.traced_arguments(args)
        return super()._slow_forward(*args, **keywords, **kwargs)


def call_methods(kind: type) -> tuple[str, ...]:
    """The methods that a call of such a module passes through."""
    return ("__call__", "_call_impl", "forward") + ("_conv_forward",) * issubclass(kind, torch.nn.Conv1d)


# Keys of a module's `__dict__`, for code that is generated as text.
HOOK_TABLE_NAMES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
CHILD_TABLE_NAME = "_modules"
MEMBER_TABLE_NAMES = ("_parameters", "_buffers", CHILD_TABLE_NAME)  # in the order that getattr searches
REPLICATE_METHOD = "_replicate_for_data_parallel"
SOFTMAX_EXTRAS = {"_stacklevel": 3}  # keywords that nn.Softmax passes on, and that change no result


def is_tensor_function(value: Any) -> bool:
    """Whether it is one of torch's operations on tensors, in Python or in C++."""
    if isinstance(value, FunctionType):
        homes = ("torch.nn.functional", "torch.functional", "torch._jit_internal")
        return value.__globals__.get("__name__") in homes and value.__module__ in homes[:2]
    tables = (torch._C._VariableFunctions, torch._C._nn)
    return isinstance(value, BuiltinFunctionType) and any(
        getattr(table, value.__name__, None) is value for table in tables
    )


is_cudnn_enabled = torch._C._get_cudnn_enabled
float32_precision = torch._C._get_fp32_precision_getter  # of a back end and an operation
CudaDeviceGuard = torch.cuda._DeviceGuard  # `torch.cuda.device`, less its parsing


def raw_cuda_stream(device_index: int) -> int:
    """The current stream's handle. Only a CUDA build has this name."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def metadata_of(state_dict: Any, prefix: str) -> dict[str, Any]:
    """The entry that a `state_dict` keeps, beside its keys, for the module whose keys start with `prefix`."""
    return getattr(state_dict, "_metadata", {}).get(prefix.removesuffix("."), {})


copy_each = torch._foreach_copy_
device_copy_op = torch.ops.aten._to_copy.default
_gradient_hooks, _accumulation_hooks = (
    attrgetter("_backward_hooks"),
    attrgetter("_post_accumulate_grad_hooks"),
)


def has_gradient_hooks(parameters: Sequence[Tensor]) -> bool:
    return any(map(_gradient_hooks, parameters)) or any(map(_accumulation_hooks, parameters))


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """A `step` that was replaced on the object counts, unless a scheduler did that."""
    step = vars(optimizer).get("step")
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or (step is not None and not hasattr(step, "_wrapped_by_lr_sched"))
    )


def is_intercepted() -> bool:
    """Whether this thread's operations are being traced, transformed, checked or hooked.

    A default device does not count.
    """
    return (
        any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack())
        or count_dispatch_modes() > 0
        or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        or torch.is_anomaly_enabled()
        or is_under_torch_func()
        or is_in_forward_mode()
        or is_in_backward_pass()
        or is_exporting()
    )


def kernel_settings() -> tuple[Any, ...]:
    """The global settings by which torch chooses among CUDA kernels. Their public names are slow."""
    return (
        float32_precision("cuda", "conv"),
        float32_precision("cuda", "matmul"),
        is_cudnn_enabled(),
        torch._C._get_cudnn_deterministic(),
        torch._C._get_cudnn_benchmark(),
        torch._C._get_deterministic_algorithms(),
    )


def stop_allocating_to_pool(device_index: int, pool: Any) -> None:
    """Only a CUDA build has this name."""
    torch._C._cuda_endAllocateToPool(device_index, pool)
