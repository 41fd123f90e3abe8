"""The launches of an attention stage's layers. All else is as in forward.py and backward.py.

Backward takes the layers in pairs. Only the even one's input was saved, so that layer runs again first:

    output_bwd                       the even layer again, which gives the odd one's input
    output_bwd                       the odd layer again, and beside that its gradient down to attention
    attend_bwd, norm_bwd, heads_bwd  on to the output of its dilated convolution
    output_bwd                       through that convolution, and the even layer down to attention
    attend_bwd, norm_bwd, heads_bwd
    attention_weight_grad            of both
"""

from collections.abc import Sequence
from typing import Any

from fastdil.kernels.device import attention_grads, attention_layers, attention_weights, norm
from fastdil.kernels.device.layers import LayerArgs
from fastdil.kernels.host.arguments import ABSENT
from fastdil.kernels.host.attention_shapes import AttentionShape
from fastdil.kernels.host.backward import Backward
from fastdil.kernels.host.chip import Chip
from fastdil.kernels.host.forward import Forward
from fastdil.kernels.host.launch import Options
from fastdil.kernels.host.schedule import AT, NO_BIAS, Schedule
from fastdil.kernels.host.shapes import Tiles
from fastdil.kernels.host.windows import ATTENTION_OPTIONS, is_aligned, window_args
from fastdil.spec import Window


class _Attending(Schedule):
    shape: AttentionShape

    def __init__(self, shape: AttentionShape, tiles: Tiles, chip: Chip, decoder: bool, *options: Any) -> None:
        self.cut, self.decoder = shape.layer(tiles, chip.hopper), decoder
        super().__init__(shape, tiles, chip, *options)

    def add(self, kernel: Any, grid_y: int = 1, options: Options | None = None, **given: Any) -> None:
        options = options or Options(8 if self.cut.tiles.rows == self.cut.tiles.columns == 64 else 4, 3)
        if options.num_warps == 4 and not self.chip.hopper:
            options = options._replace(maxnreg=255)
        grid = (AT.sequence_tiles, grid_y, 1)
        self.program.add(kernel, options, grid, LAYER=self.cut, alpha=self.shape.stage.alpha, **given)

    def add_attention(self, kernel: Any, grid_y: int, layer: LayerArgs, **given: Any) -> None:
        stage, head = self.shape.stage, self.cut.head
        window = window_args(Window(stage.dilations[layer.index], stage.form))
        aligned = is_aligned(window, head)
        self.add(kernel, grid_y, ATTENTION_OPTIONS, layer=layer, window=window, ALIGNED=aligned, **given)

    def add_norm(self, kernel: Any, **given: Any) -> None:
        grid = (AT.sequences, self.shape.width.padded // norm.COLUMNS.value, 1)
        self.program.add(kernel, Options(4), grid, TILES=self.cut.tiles, **given)

    def enter_context(self) -> None:
        if self.decoder:
            views = {"projected": ABSENT, "direct": AT.context_view}
            self.enter(None, **views, slots_ptr=AT.context, start=0, bias=NO_BIAS, SOFTMAX=False)


class AttentionForward(_Attending, Forward):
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
    def __init__(
        self,
        shape: AttentionShape,
        tiles: Tiles,
        chip: Chip,
        decoder: bool,
        context_wanted: bool,
        x_wanted: bool,
        wanted: Sequence[bool],
    ) -> None:
        self.context_wanted, self.parts = context_wanted, 2 if decoder else 3
        super().__init__(shape, tiles, chip, decoder, x_wanted, wanted)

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
                self.add_output(1, above=nothing, below=nothing, again=placed[index - 1], first_role=1)
            roles = 2 if index % 2 or index == top else 1
            self.add_output(roles, above=above, below=layer, again=placed[index], first_role=0)
            self.add_attention(attention_grads.attend_bwd_kernel, 3, layer, DECODER=self.decoder)
            self.add_norm(norm.norm_bwd_kernel, parts=self.parts)
            blocks = self.shape.width.blocks * (1 + self.context_wanted)
            self.add(attention_grads.heads_bwd_kernel, blocks, layer=layer, top=top, DECODER=self.decoder)
            if index % 2 == 0 or index == lowest:
                self.layer_weight_grads([one for one in placed[index : (index | 1) + 1] if wanted[one.index]])
            above = layer
        if to_the_input:
            self.add_output(1, above=above, below=nothing, again=nothing, first_role=0)
        if self.context_wanted:
            views = {"projected": ABSENT, "direct": AT.grad_context_view, "logits": ABSENT}
            self.leave(None, False, **views, slots_ptr=AT.grad_context, source=0, start=0, bias=NO_BIAS)

    def add_output(self, roles: int, **given: Any) -> None:
        self.add(attention_grads.output_bwd_kernel, roles, **given)

    def layer_weight_grads(self, members: list[LayerArgs]) -> None:
        if members:
            self.program.add(
                attention_weights.attention_weight_grad_kernel,
                Options(4, 3),
                (self.cut.grad_jobs, len(members), AT.layer_splits),
                first=members[0],
                last=members[-1],
                region=AT.layer_region,
                LAYER=self.cut,
            )
