"""Knows networks with attention by their parts, and says what would speed them up more than `swap` can."""

from torch import nn

_ASFORMER_CONVS = {"feed_forward.layer.0", "conv_1x1"} | {
    f"att_layer.{name}" for name in ("query_conv", "key_conv", "value_conv", "conv_out")
}
_DIFFACT_CONVS = {"conv_block.0", "ffn_block.0", "ffn_block.2", *(f"att_linear_{one}" for one in "qkv")}
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d)
# Each official class, with its children apart from dropouts. The last holds the class that is named third.
_CLASSES = (
    ("asformer.Decoder", "conv_1x1 conv_out layers", "asformer.AttModule"),
    ("asformer.MyTransformer", "decoders encoder", "asformer.Encoder"),
    ("diffact.MixedConvAttModule", "layers", "layer"),
    ("diffact.MixedConvAttModuleV2", "layers", "layer V2"),
    ("diffact.EncoderModel", "conv_in conv_out encoder", "diffact.MixedConvAttModule"),
    ("diffact.DecoderModel", "time_in conv_in conv_out module", "diffact.MixedConvAttModuleV2"),
)


def advice(module: nn.Module) -> str | None:
    package, _, kind = (_official_class(module) or "").partition(".")
    if kind:
        return f"if this is the official {kind}, `from fastdil.{package} import {kind}` fuses all of it"
    words = {word for name, _ in module.named_children() for word in name.split("_")}
    if words >= {"q", "k", "v"} or words >= {"query", "key", "value"}:
        return "if it attends to nearby frames, call `fastdil.functional.window_attention` in it"
    return None


def _official_class(module: nn.Module) -> str | None:
    children = dict(module.named_children())
    if any(isinstance(child, nn.InstanceNorm1d) for child in children.values()):
        convs = {name: part for name, part in module.named_modules() if isinstance(part, nn.Conv1d)}
        if convs.keys() == _DIFFACT_CONVS:
            attends_across = convs["att_linear_q"].in_channels > convs["att_linear_v"].in_channels
            return "layer V2" if attends_across else "layer"
        return "asformer.AttModule" if convs.keys() == _ASFORMER_CONVS else None
    names = {name for name, child in children.items() if not isinstance(child, _DROPOUTS)} - {"time_proj"}
    for kind, parts, inner in _CLASSES:
        if names == set(parts.split()):
            last = children[parts.split()[-1]]
            if set(map(_official_class, last if isinstance(last, nn.ModuleList) else [last])) == {inner}:
                return "asformer.Encoder" if kind == "asformer.Decoder" and "dropout" in children else kind
    return None
