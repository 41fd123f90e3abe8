"""Gives a module its fused `forward`, in a way that its copies, pickles and replicas inherit.

The methods are set on the instance, so that neither the class nor `type(module)` changes.
"""

from collections.abc import Callable, Sequence
from functools import update_wrapper
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from fastdil.swapping.marker import is_swapped
from fastdil.swapping.variants import Dispatcher, Variant
from fastdil.torch_private import REPLICATE_METHOD, hook_tables


def attach(module: nn.Module, variant: Variant | None = None, frozen: Sequence[Tensor] = ()) -> None:
    dispatcher = Dispatcher(module, frozen)
    if variant is not None:
        dispatcher.keep(variant)

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return dispatcher(self, args, kwargs)

    # torch.compile limits recompilations for each code object, so each module has its own.
    # TorchScript compiles the wrapped source, and looks its names up in the wrapper's globals.
    written: Any = type(module).forward
    own = FunctionType(forward.__code__.replace(), written.__globals__, closure=forward.__closure__)
    update_wrapper(own, written)
    own.swapped = own  # type: ignore[attr-defined]
    _bind(module, own)


def keep_weights(model: nn.Module) -> None:
    """For a model that nobody else holds. If it is swapped, it computes and packs its weights only once."""
    if is_swapped(model) and type(model).__call__ is nn.Module.__call__ and not any(hook_tables(model)):
        attach(model, frozen=[tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_cpu])


def _bind(module: nn.Module, forward: Callable[..., Any]) -> None:
    methods: dict[str, Any] = {"forward": forward, "__reduce_ex__": _reduce, REPLICATE_METHOD: _replicate}
    vars(module).update({name: MethodType(method, module) for name, method in methods.items()})


def _replicate(module: Any) -> nn.Module:
    """A replica lasts for one call, so it shares the module's variants."""
    replica = getattr(type(module), REPLICATE_METHOD)(module)
    if is_swapped(module):
        _bind(replica, module.forward.__func__)
    return replica


def _reduce(module: Any, protocol: int) -> Any:
    """Serves `pickle`, `copy.copy` and `copy.deepcopy`. The copy makes its own variants."""
    kind: Any = type(module)
    create, arguments, *rest = kind.__reduce_ex__(module, protocol)
    swapped = is_swapped(module)
    if rest and isinstance(rest[0], dict):
        attached = ("__reduce_ex__", REPLICATE_METHOD, *(["forward"] if swapped else []))
        rest[0] = {name: value for name, value in rest[0].items() if name not in attached}
    return (restore, (create, arguments), *rest) if swapped else (create, arguments, *rest)


def restore(create: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    """Pickles name this function."""
    module = create(*arguments)
    attach(module)
    return module
