"""The launches of an attention stage's layers. All else is as in forward.py and backward.py.

Backward takes the layers in pairs. Only the even one's input was saved, so that layer runs again first:

    output_bwd                       the even layer again, which gives the odd one's input
    output_bwd                       the odd layer again, and beside that its gradient down to attention
    attend_bwd, norm_bwd, heads_bwd  on to the output of its dilated convolution
    output_bwd                       through that convolution, and the even layer down to attention
    attend_bwd, norm_bwd, heads_bwd
    attention_weight_grad            of both
"""

from typing import Any

import torch
from torch import Tensor

from fastdil.kernels.device import attention_layers, attention_weights, norm
from fastdil.kernels.device.attention_grads import attend_bwd_kernel, heads_bwd_kernel, output_bwd_kernel
from fastdil.kernels.device.layers import LayerArgs
from fastdil.kernels.host.arguments import ABSENT, view_of
from fastdil.kernels.host.attention_shapes import AttentionShape, Buffers, sequence_tiles
from fastdil.kernels.host.backward import Backward
from fastdil.kernels.host.chip import Chip
from fastdil.kernels.host.forward import Forward
from fastdil.kernels.host.launch import AT, Tuning
from fastdil.kernels.host.schedule import NO_BIAS, Schedule
from fastdil.kernels.host.shapes import Tiles
from fastdil.kernels.host.windows import ATTENTION_OPTIONS, check_frames, is_aligned, window_args
from fastdil.spec import StageCall, Window


class _Attending(Schedule):
    shape: AttentionShape

    def __init__(self, shape: AttentionShape, tiles: Tiles, chip: Chip, *options: Any) -> None:
        self.cut, self.decoder = shape.layer(tiles, chip.hopper), shape.decoder
        super().__init__(shape, tiles, chip, *options)

    def workspace(self, call: StageCall, slots: Tensor, columns: int, parts: int) -> dict[str, Any]:
        """`parts` is how many pairs of sums each tile leaves for the norm."""
        check_frames(call.x)
        (_, rows, padded), tiles = slots.shape, sequence_tiles(call.x, self.cut.head)
        return {
            "sequence_tiles": tiles,
            "working": slots.new_empty(rows * columns),
            "tile_sums": slots.new_empty((tiles, parts, 2, padded), dtype=torch.float32),
            "context_view": view_of(call.context),
            "context": slots.new_empty((rows, padded)) if self.decoder else None,
        }

    def add(self, kernel: Any, grid_y: int = 1, options: Tuning | None = None, **given: Any) -> None:
        options = options or Tuning(8 if self.cut.tiles.rows == self.cut.tiles.columns == 64 else 4, 3)
        if options.num_warps == 4 and not self.chip.hopper:
            options = options._replace(maxnreg=255)
        grid = (AT.sequence_tiles, grid_y, 1)
        self.script.add(kernel, options, grid, LAYER=self.cut, alpha=self.shape.stage.alpha, **given)

    def add_attention(self, kernel: Any, grid_y: int, layer: LayerArgs, **given: Any) -> None:
        stage, head = self.shape.stage, self.cut.head
        window = window_args(Window(stage.dilations[layer.index], stage.form))
        aligned = is_aligned(window, head)
        self.add(kernel, grid_y, ATTENTION_OPTIONS, layer=layer, window=window, ALIGNED=aligned, **given)

    def add_norm(self, kernel: Any, **given: Any) -> None:
        grid = (AT.sequences, self.shape.width.padded // norm.COLUMNS.value, 1)
        self.script.add(kernel, Tuning(4), grid, TILES=self.cut.tiles, **given)

    def enter_context(self) -> None:
        if self.decoder:
            views = {"projected": ABSENT, "direct": AT.context_view}
            self.enter(None, **views, slots_ptr=AT.context, start=0, bias=NO_BIAS, SOFTMAX=False)


class AttentionForward(_Attending, Forward):
    def own_inputs(self, call: StageCall, buffers: Buffers, grad_context: Tensor | None) -> dict[str, Any]:
        slots, is_one_step = self.cut.slots, self.cut.tiles.step == self.shape.width.padded
        return self.workspace(
            call, buffers.activations, slots.normed if is_one_step else slots.update_grad, 1
        )

    def packer(self) -> tuple[Any, int, dict[str, Any]]:
        own = {"LAYER": self.cut, "layer_rows": self.shape.layer_rows}
        return attention_weights.attention_pack_kernel, self.cut.blocks, own

    def run_layer(self, layer: LayerArgs, save: bool) -> None:
        if layer.index == 0:
            self.enter_context()
        self.add(attention_layers.convolve_fwd_kernel, self.shape.width.blocks, layer=layer)
        self.add_norm(norm.norm_fwd_kernel, layer=layer.hidden)
        self.add(attention_layers.heads_fwd_kernel, layer=layer)
        self.add_attention(attention_layers.attend_fwd_kernel, 1, layer, SAVE=save)


class AttentionBackward(_Attending, Backward):
    def own_inputs(self, call: StageCall, buffers: Buffers, grad_context: Tensor | None) -> dict[str, Any]:
        slots, columns = buffers.activations, min(self.shape.depth, 2) * self.cut.slots.end
        return self.workspace(call, slots, columns, self.parts) | {
            "grad_context_view": view_of(grad_context),
            "grad_context": None if grad_context is None else slots.new_empty(slots.shape[1:]),
            "means": torch.empty_like(buffers.statistics[0]),
            "deltas": torch.empty_like(buffers.normalisers[0]),
        }

    @property
    def parts(self) -> int:
        return 2 if self.decoder else 3

    @property
    def group_size(self) -> int:
        return 2

    def weight_grad_jobs(self) -> int:
        return self.cut.grad_jobs

    def placed_layers(self) -> list[LayerArgs]:
        """Scratch slots 1 and 2 take the even and the odd layer's gradients, and 3 the odd one's input."""
        depth, placed = self.shape.depth, []
        self.scratch_slots = 4 if depth > 1 else 2
        for i in range(depth):
            source = ~3 if i % 2 else i // 2
            placed.append(self.layer(i, source, ~3 if i + 1 < depth else source, hidden=i, grads=1 + i % 2))
        return placed

    def run_layers(self, to_the_input: bool) -> None:
        placed, top = self.layers, self.shape.depth - 1
        wanted = [self.wants(convs) for convs in self.shape.table.layers]
        lowest = 0 if to_the_input or self.context_wanted else wanted.index(True)
        above = nothing = placed[0]._replace(index=-1)
        self.enter_context()
        for index in range(top, lowest - 1, -1):
            layer = placed[index]._replace(start=placed[index].start + self.shape.transposes_start)
            if index % 2:
                self.add(
                    output_bwd_kernel, 1, above=nothing, below=nothing, again=placed[index - 1], first_role=1
                )
            roles = 2 if index % 2 or index == top else 1
            self.add(output_bwd_kernel, roles, above=above, below=layer, again=placed[index], first_role=0)
            self.add_attention(attend_bwd_kernel, 3, layer, DECODER=self.decoder)
            self.add_norm(norm.norm_bwd_kernel, parts=self.parts)
            blocks = self.shape.width.blocks * (1 + self.context_wanted)
            self.add(heads_bwd_kernel, blocks, layer=layer, top=top, DECODER=self.decoder)
            if index % 2 == 0 or index == lowest:
                self.layer_weight_grads([one for one in placed[index : (index | 1) + 1] if wanted[one.index]])
            above = layer
        if to_the_input:
            self.add(output_bwd_kernel, 1, above=above, below=nothing, again=nothing, first_role=0)
        if self.context_wanted:
            views = {"projected": ABSENT, "direct": AT.grad_context_view, "logits": ABSENT}
            self.leave(None, False, **views, slots_ptr=AT.grad_context, source=0, start=0, bias=NO_BIAS)

    def layer_weight_grads(self, members: list[LayerArgs]) -> None:
        if members:
            self.script.add(
                attention_weights.attention_weight_grad_kernel,
                Tuning(4, 3),
                (self.cut.grad_jobs, len(members), AT.layer_splits),
                first=members[0],
                last=members[-1],
                region=AT.layer_region,
                LAYER=self.cut,
            )
