"""What can be known of a model or a criterion without running it."""

from collections.abc import Iterator
from functools import partial
from inspect import isfunction, signature
from numbers import Number
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from fastdil import torch_private
from fastdil.frozen_stages import FrozenChain
from fastdil.modules.fusion import FusedModule

_LIBRARIES = ("fastdil.", "torch.nn.")
_NEVER_REPLAYED = ("torch.nn.parallel.", "torch.distributed.", "torch._dynamo.", "torch.jit.")
_VALUES = (type(None), Number, str, Tensor, torch.dtype, torch.device, FrozenChain, ref)  # an RNN has refs
_POINTWISE = (nn.ModuleList, nn.Dropout, nn.Dropout1d, nn.Dropout2d)


def obstacle(module: nn.Module, trusts_users_code: bool) -> str | None:
    """Why no graph may stand in for this module, apart from its submodules."""
    name = type(module).__name__
    if type(module).__module__.startswith(_NEVER_REPLAYED) or isinstance(module, nn.SyncBatchNorm):
        return f"a {name} is not replayed"
    if any(torch_private.hook_tables(module)) or torch_private.has_global_hooks():
        return f"a hook on a {name} must run at every call"
    if not trusts_users_code and (part := users_part(module)) is not None:
        return (
            f"{getattr(part, '__qualname__', type(part).__name__)} is not fastdil's or torch's own. "
            "If the Python values that it reads never change, pass graphs=True"
        )
    return None


def users_part(module: nn.Module) -> Any:
    """A class, method or attribute of this module that is not fastdil's or torch's own, or else None."""
    kind = type(module)
    methods = [getattr(kind, name) for name in torch_private.call_methods(kind)]
    parts = [*kind.__mro__, *methods, *attributes(module)]
    return next((part for part in parts if not _is_known(part)), None)


def attributes(module: nn.Module) -> Iterator[Any]:
    """The values of its plain attributes, with every container unpacked."""
    for leaf in torch_private.pytree.tree_leaves(torch_private.plain_attributes(module)):
        yield from (leaf.func, *leaf.args, *leaf.keywords.values()) if type(leaf) is partial else (leaf,)


def _is_known(part: Any) -> bool:
    if isinstance(part, type):
        return f"{part.__module__}.".startswith((*_LIBRARIES, "abc.", "builtins.", "typing."))
    if isinstance(part, _VALUES) or torch_private.is_tensor_function(part):
        return True
    # A decorator may give a function another's `__module__`, but not its globals.
    return isfunction(part) and all(
        str(home).startswith(_LIBRARIES) for home in (part.__module__, part.__globals__.get("__name__"))
    )


def honours_lengths(root: Any) -> bool:
    """Whether a model or criterion takes `lengths`, and then gives the same result with any padding."""
    if isinstance(root, nn.Module):
        return _ignores_padding(root) and "lengths" in signature(root.forward).parameters
    function = root.func if type(root) is partial and "lengths" not in root.keywords else root
    return getattr(root, "ignores_padding", False) or (
        _is_known(function) and function.__module__ == "fastdil.functional"
    )


def _ignores_padding(module: nn.Module) -> bool:
    if getattr(module, "ignores_padding", False):
        return True
    _, *below = modules = list(module.modules())
    if isinstance(module, FusedModule) and not any(isinstance(one, FusedModule) for one in below):
        return all(users_part(one) is None for one in modules) and module.read() is not None
    is_pointwise = type(module) in _POINTWISE or (type(module) is nn.Conv1d and module.kernel_size == (1,))
    is_ours = type(module).__module__.startswith("fastdil.")
    return (
        (is_pointwise or is_ours)
        and users_part(module) is None
        and all(map(_ignores_padding, module.children()))
    )
