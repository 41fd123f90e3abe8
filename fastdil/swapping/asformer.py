"""Knows the official ASFormer code by its parts. `swap` cannot fuse it, but fastdil has its classes."""

from torch import nn

_PROJECTIONS = ("query_conv", "key_conv", "value_conv", "conv_out")
_LAYER_CONVS = {"feed_forward.layer.0", "conv_1x1", *(f"att_layer.{name}" for name in _PROJECTIONS)}


def class_to_import(module: nn.Module) -> str | None:
    """The class of `fastdil.asformer` that has the same parts."""
    children = dict(module.named_children())
    if isinstance(children.get("instance_norm"), nn.InstanceNorm1d):
        convs = {name for name, part in module.named_modules() if isinstance(part, nn.Conv1d)}
        return "AttModule" if convs == _LAYER_CONVS else None
    if children.keys() - {"dropout"} == {"conv_1x1", "layers", "conv_out"}:
        is_stage = set(map(class_to_import, children["layers"].children())) == {"AttModule"}
        return None if not is_stage else "Encoder" if "dropout" in children else "Decoder"
    if children.keys() == {"encoder", "decoders"} and class_to_import(children["encoder"]) == "Encoder":
        return "MyTransformer"
    return None


def reason_for(kind: str) -> str:
    return (
        "it is in an ASFormer layer, and swap does not fuse a norm or attention. "
        f"For the official code, `from fastdil.asformer import {kind}` gives the same model on the kernels"
    )
