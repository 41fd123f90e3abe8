"""The structs of csrc/api.h, which describes their fields, and how tensors go into them."""

from ctypes import Structure, c_bool, c_char_p, c_double, c_int, c_int64, c_uint64, c_void_p
from typing import Any

import torch

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
FORMS = {"residual": 0, "official": 1, "paper": 2, "attention": 3}
WINDOW_FORMS = {"official": 0, "paper": 1, "block": 2, "whole": 3}
STEP_KINDS = (
"read", "write", "convolve", "convolve_back", "add", "narrow", "widen", "signs", "rectify",
"rectify_gradient", "gelu", "gelu_gradient", "draw", "draw_channels", "drop", "statistics", "means",
"normalise", "normalise_gradient", "dots", "softmax", "softmax_gradient", "blend", "spread",
)  # fmt: skip
HOMES = ("block", "rows", "sequences", "saved_rows", "saved_sequences", "nowhere")
PATHS = (
"direct", "f2_3", "f4_3", "f6_3", "f4_5",
"by_channels", "wide", "folded", "shared_anchor", "sparse", "sparse_backward", "unpacked", "in_place", "kept",
"bfloat16",
)  # fmt: skip


def _struct(*groups: tuple[Any, str]) -> Any:
    """Each group is a type and the names of the fields that have it. A `c_char_p` takes an array as bytes."""
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Struct", (Structure,), {"_fields_": fields, "__slots__": ("original",)})


Tensor = _struct(
    (c_void_p, "data"), (c_int, "dtype"), (c_int64, "stage_stride batch_stride channel_stride frame_stride")
)
Batch = _struct((c_int64, "size frames"), (c_void_p, "lengths mask"), (c_int64, "rows longest"))
Threads = _struct((c_void_p, "parallel_for"), (c_int64, "count"))
Saved = _struct(
    (c_void_p, "was_direct activations"),
    (c_int, "dtype"),
    (c_int64, "first count"),
    (c_void_p, "gates attended statistics normalisers"),
)
Past = _struct((c_void_p, "rows"), (c_int64, "frames"))
TableRow = _struct((c_int64, "outputs inputs taps weight bias offset"))
ParameterTable = _struct((c_char_p, "input dilated mix output query key value merge"))
AttentionFields = _struct(
    (c_int, "form"),
    (c_int64, "key_width value_width"),
    (c_double, "alpha"),
    (Tensor, "context context_gradient"),
)
StageCall = _struct(
    (c_bool, "is_backward is_direct"),
    (c_int, "form"),
    (c_int64, "depth kernel_size anchor"),
    (c_bool, "causal replicate softmax project_in project_out"),
    (c_int64, "inputs width classes"),
    (c_char_p, "dilations dropout"),
    (c_uint64, "seed"),
    (ParameterTable, "table"),
    (c_char_p, "parameters"),
    (c_int, "parameter_dtype"),
    (Batch, "batch"),
    (Tensor, "x logits features"),
    (Saved, "saved"),
    (Past, "past"),
    (c_void_p, "kept flat_gradient"),
    (c_char_p, "wanted"),
    (Tensor, "x_gradient"),
    (AttentionFields, "attention"),
    (Threads, "threads"),
)
WindowCall = _struct(
    (c_bool, "is_backward"),
    (c_int, "form"),
    (c_int64, "size reach key_width value_width"),
    (Batch, "batch"),
    (Tensor, "query key value result"),
    (c_void_p, "normalisers"),
    (Tensor, "incoming query_gradient key_gradient value_gradient"),
    (Threads, "threads"),
)
LossCall = _struct(
    (c_bool, "is_backward"),
    (c_double, "smoothing tau"),
    (c_bool, "kl detach_previous"),
    (c_int64, "ignore_index stages classes"),
    (Batch, "batch"),
    (Tensor, "logits"),
    (c_void_p, "target weight scales loss"),
    (Tensor, "gradient"),
    (Threads, "threads"),
)
Place = _struct((c_int, "home"), (c_int64, "width stride offset"))
Step = _struct(
    (c_int, "kind"),
    (c_bool, "starts_pass"),
    (Place, "result"),
    (Place * 4, "sources"),
    (c_int64, "number tensor bias first_input all_inputs taps dilation padding"),
    (c_double, "factor"),
)
ProgramCall = _struct(
    (c_bool, "is_backward"),
    (c_int64, "count"),
    (c_char_p, "steps"),
    (c_int64 * 5, "strides"),
    (c_uint64, "seed"),
    (c_char_p, "parameters gradients"),
    (c_int, "parameter_dtype"),
    (Batch, "batch"),
    (c_char_p, "inputs outputs"),
    (c_void_p, "saved kept"),
    (Threads, "threads"),
)
_ABSENT = Tensor()
LONGEST_WINDOW = 2**60  # and dilation: beyond any sequence, yet far from overflow


def from_fields(struct: Any, source: Any, **more: Any) -> Any:
    """A struct with those fields of the NamedTuple `source` that it has too."""
    shared = {name: value for name, value in source._asdict().items() if hasattr(struct, name)}
    return struct(**shared | more)


def copy_of(struct: Any) -> Any:
    copy = type(struct).from_buffer_copy(struct)
    copy.original = struct  # owns the arrays that both point to
    return copy


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def strided(tensor: torch.Tensor | None) -> Any:
    if tensor is None:
        return _ABSENT
    return Tensor(tensor.data_ptr(), DTYPES[tensor.dtype], *(0, *tensor.stride())[-4:])


def batch_of(x: torch.Tensor, lengths: torch.Tensor | None, mask: torch.Tensor | None) -> Any:
    shape = x.shape
    return Batch(shape[-3], shape[-1], address(lengths), address(mask))
