"""The launches of a stage's backward pass, in order.

Weight gradients wait until a group of layers is ready, so that one launch does them all. Until then
each member keeps scratch slots of its own. Slot 0 is the gradient of the residual stream, and an
odd layer's input was not saved, so it is recomputed. For residual layers up to 64 wide:

    layer                               0       1       2       3       4, in the next group
    gradient of the hidden channels     1       4       8       11      1
    gradient of the mix's output        2       5       9       12      2
    recomputed hidden channels          3       6       10      13      3
    input                               saved   7       saved   14      saved
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from fastdil.kernels.device import layer_grads, merged, unfolding, weight_grads
from fastdil.kernels.device.layers import LayerArgs
from fastdil.kernels.device.weight_grads import Group, Region
from fastdil.kernels.host import shapes
from fastdil.kernels.host.arguments import ABSENT
from fastdil.kernels.host.chip import Chip
from fastdil.kernels.host.launch import AT, Tuning, Wide
from fastdil.kernels.host.schedule import NO_BIAS, Schedule
from fastdil.kernels.host.shapes import Axis, StageShape, Tiles, ceil_div
from fastdil.spec import Conv

_PROGRAMS_PER_MULTIPROCESSOR = 4  # of a weight gradient: enough to hide each one's latency


def _pieces(outside: Axis | None) -> int:
    return ceil_div(outside.size, weight_grads.PIECE.value) if outside else 1


class RegionLimits(NamedTuple):
    """A region of the flat gradient, and the most splits that its kernel has use for."""

    start: Wide
    size: Wide
    splits: int
    least_tiles: int  # for each split. With fewer, a split's copy of the region costs more than it saves


class Backward(Schedule):
    def __init__(
        self,
        shape: StageShape,
        tiles: Tiles,
        chip: Chip,
        x_wanted: bool,
        context_wanted: bool,
        wanted: Sequence[bool],
    ) -> None:
        super().__init__(shape, tiles, chip)
        form, table, softmax, self.wanted = shape.form, shape.table, shape.stage.softmax, wanted
        self.context_wanted = context_wanted  # only an attention stage has a context
        self.grad_slots = form.sides + (not form.folded)
        self.layers = self.placed_layers()
        group_programs = self.weight_grad_jobs() * min(len(self.layers), self.group_size)
        self.regions = (
            self.region([conv for layer in table.layers for conv in layer], group_programs, least_tiles=3),
            self.region([table.input], _pieces(shape.inputs) * shape.width.blocks),
            self.region([table.output], _pieces(shape.classes) * shape.width.blocks),
        )
        self.regions_for = lru_cache(1024)(self._regions_for)
        layers_wanted, input_wanted, classes_wanted = (region.splits > 0 for region in self.regions)

        if shape.classes and classes_wanted:
            self.projection_weight_grad(shape.classes, is_input=False)
        if x_wanted or input_wanted or layers_wanted or context_wanted:
            self.enter(
                shape.classes,
                projected=AT.logits,
                direct=AT.features,
                slots_ptr=AT.scratch,
                start=shape.transposes_start + shape.classes_start,
                bias=NO_BIAS,
                SOFTMAX=False,
            )
            self.run_layers(to_the_input=x_wanted or input_wanted)
        if shape.inputs and input_wanted:
            self.projection_weight_grad(shape.inputs, is_input=True)
        blocks = sum(ceil_div(region.size, weight_grads.ADD_BLOCK.value) for region in self.regions)
        if shape.is_lone_layer and x_wanted and layers_wanted:
            self.merged_jobs, grid = blocks, (AT.merged_programs, 1, 1)
            self.script.add(merged.leave_and_add_kernel, Tuning(4), grid, FORM=form, TILES=self.tiles)
        elif x_wanted:
            self.leave(
                shape.inputs,
                softmax,
                projected=AT.grad_x if shape.inputs else ABSENT,
                direct=ABSENT if shape.inputs else AT.grad_x,
                logits=AT.x if softmax else ABSENT,
                slots_ptr=AT.scratch,
                source=0,
                start=shape.transposes_start,
                bias=NO_BIAS,
                batch=AT.input_batch,
            )
        if any(wanted) and not self.merged_jobs:
            kernel = weight_grads.add_splits_kernel
            self.script.add(kernel, Tuning(4), (blocks, 1, 1), FORM=form, WIDTH=shape.width)
        if form.folded and layers_wanted:
            self.add_packing_kernel(
                unfolding.unfold_kernel,
                (shape.width.blocks**2, 2 * (form.size + 1), len(self.layers)),
                start=self.regions[0].start,
                folded_ptr=AT.partials,
                first=table.layers[0][0].weight,
                WIDTH=shape.width,
            )

    @property
    def group_size(self) -> int:
        """A larger group saves launches, but its scratch slots raise a step's peak memory."""
        return 8 if self.shape.form.folded else 4

    def _regions_for(self, row_tiles: int) -> tuple[list[Region], int]:
        """The regions of the layers and the two projections, and the elements in all their copies."""
        regions, used = [], 0
        for start, size, most_splits, least_tiles in self.regions:
            splits = min(most_splits, ceil_div(row_tiles, least_tiles))
            regions.append(Region(start, size, Wide(used), splits))
            used += size * splits
        return regions, used

    def wants(self, convs: Sequence[Conv]) -> bool:
        return any(self.wanted[conv.weight] or self.wanted[conv.bias] for conv in convs)

    def region(self, rows: Sequence[Conv | None], programs: int, least_tiles: int = 1) -> RegionLimits:
        """For consecutive rows of the parameter table, whose gradient takes `programs` for each split."""
        convs = [conv for conv in rows if conv]
        start, end = (convs[0].offset, convs[-1].end) if convs else (0, 0)
        splits = max(1, _PROGRAMS_PER_MULTIPROCESSOR * self.chip.multiprocessors // programs)
        return RegionLimits(Wide(start), Wide(end - start), splits * self.wants(convs), least_tiles)

    def placed_layers(self) -> list[LayerArgs]:
        """Gives each layer the scratch slots of the table above."""
        form, depth = self.shape.form, self.shape.depth
        own = self.grad_slots + form.chained
        placed, self.scratch_slots = [], 1
        for i in range(depth):
            pair = 1 + i % self.group_size // 2 * (2 * own + 1)
            grads, odd_input = pair + i % 2 * own, pair + 2 * own
            source = ~odd_input if i % 2 else i // 2
            result = ~odd_input if i + 1 < depth else source
            hidden = grads + self.grad_slots if form.chained else i * form.sides
            placed.append(self.layer(i, source, result, hidden, grads))
            self.scratch_slots = max(self.scratch_slots, odd_input + 1 if i % 2 else grads + own)
        return placed

    def weight_grad_jobs(self) -> int:
        tiles, padded = shapes.weight_grad_tiles(self.tiles), self.shape.width.padded
        return padded // tiles.step * (self.shape.form.matrices * (padded // tiles.columns) + self.grad_slots)

    def run_layers(self, to_the_input: bool) -> None:
        form, size, placed = self.shape.form, self.group_size, self.layers
        wanted = [self.wants(convs) for convs in self.shape.table.layers]
        # An odd layer's input is recomputed by the layer before it, so pairs stay together.
        lowest = 0 if to_the_input else wanted.index(True) // 2 * 2
        transposed = [layer._replace(start=layer.start + self.shape.transposes_start) for layer in placed]
        above = nothing = transposed[0]._replace(index=-1)
        for index in range(len(placed) - 1, lowest - 1 - to_the_input, -1):
            below = transposed[index] if index >= 0 else nothing
            group = range(max(index // size * size, lowest), min(index // size * size + size, len(placed)))
            group_wanted = any(wanted[i] for i in group)
            # The pair's even layer runs again first, since the odd one needs its result.
            again = placed[min(index ^ 1, len(placed) - 1)] if group_wanted else nothing
            recomputes = group_wanted and (form.chained or again.result != again.source)

            if form.replicate and above is not nothing:
                self.add_layer_kernel(layer_grads.edge_sums_kernel, form.taps, AT.sequences, layer=above)
            self.add_layer_kernel(
                layer_grads.layer_bwd_kernel, 1 + recomputes, above=above, below=below, again=again
            )
            if form.saves_hidden and below is not nothing:
                self.add_layer_kernel(layer_grads.hidden_bwd_kernel, form.sides, layer=below)
            if group_wanted and index == group[0]:
                self.layer_weight_grads([placed[i] for i in group])
            above = below

    def layer_weight_grads(self, members: list[LayerArgs]) -> None:
        # A short group is padded, so that it runs the same compiled kernel.
        each = LayerArgs._make(zip(*members, *members[:1] * (self.group_size - len(members)), strict=True))
        tiles = shapes.weight_grad_tiles(self.tiles)
        self.script.add(
            weight_grads.layer_weight_grad_kernel,
            Tuning(4, 4 if tiles.columns == 128 else 3),
            (self.weight_grad_jobs(), len(members), AT.layer_splits),
            group=Group(
                members[0].index, each.dilation_1, each.dilation_2, each.source, each.hidden, each.grads
            ),
            region=AT.layer_region,
            FORM=self.shape.form,
            TILES=tiles,
        )

    def projection_weight_grad(self, outside: Axis, is_input: bool) -> None:
        blocks, pieces = self.shape.width.blocks, _pieces(outside)
        self.script.add(
            weight_grads.projection_weight_grad_kernel,
            Tuning(4, 3 if outside.blocks > 1 else 1),
            (pieces + 1, blocks, AT.input_splits) if is_input else (pieces, blocks + 1, AT.class_splits),
            outside=AT.x if is_input else AT.logits,
            slots_ptr=AT.scratch if is_input else AT.activations,
            source=0 if is_input else self.shape.saved_slots - 1,
            region=AT.input_region if is_input else AT.class_region,
            batch=AT.input_batch if is_input else AT.batch,
            INPUT=is_input,
            SOFTMAX=is_input and self.shape.stage.softmax,
            TILES=shapes.projection_grad_tiles(self.tiles, outside),
        )
