"""What the modules need for TorchScript, the older ONNX exporter and torch.fx."""

from inspect import signature
from typing import Any, NoReturn

import torch

from fastdil import torch_private


class TraceableModule(torch_private.ModuleWithTracedCall):
    def traced_arguments(self, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`torch.onnx.export(dynamo=False)` passes even the keyword-only arguments by position."""
        parameters = signature(self.forward).parameters.values()
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
            return args, {}
        pairs = zip(parameters, args, strict=False)
        keywords = {one.name: value for one, value in pairs if one.kind is one.KEYWORD_ONLY}
        return args[: len(args) - len(keywords)], keywords

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"torch.jit.script cannot compile fastdil's {type(self).__name__}, which chooses its kernels in "
            "Python: use torch.jit.trace or torch.export, whose graphs hold only standard operators"
        )


def wants_features(asked: Any, default: bool) -> bool:
    """A call's `return_features`. torch.fx cannot branch on it, so its graph takes the default."""
    if isinstance(asked, torch.fx.Proxy):
        _check_same_choice(asked, default)
        return default
    return default if asked is None else asked


@torch.fx.wrap
def _check_same_choice(asked: Any, traced: bool) -> None:
    if asked not in (None, traced):
        raise ValueError(f"this graph was traced with return_features={traced}: trace with concrete_args")
