"""The launches of a stage's backward pass, in order."""

from collections.abc import Sequence
from typing import NamedTuple

from fastdil.kernels import layer_grads, packing, weight_grads
from fastdil.kernels.device import Chip
from fastdil.kernels.frames import ABSENT
from fastdil.kernels.launch import Options, Wide
from fastdil.kernels.layers import Layer
from fastdil.kernels.plan import (
    Axis,
    Plan,
    Tiles,
    ceil_div,
    projection_grad_tiles,
    weight_grad_tiles,
)
from fastdil.kernels.schedule import AT, MEMORY, Pass
from fastdil.kernels.weight_grads import Group

_NO_BIAS = (None,)
_PROGRAMS_PER_MULTIPROCESSOR = 4  # of a weight gradient: enough to hide each one's latency


def _pieces(outside: Axis) -> int:
    return ceil_div(outside.size, weight_grads.PIECE.value)


class Share(NamedTuple):
    """A region of the flat gradient, and the most splits that its kernel has use for."""

    start: Wide
    size: Wide
    splits: int
    least_tiles: int = 1  # for each split: a copy of a large region costs more than it saves on fewer


class Backward(Pass):
    """Weight gradients wait until a group of layers is ready, so that one launch does them all.

    A larger group saves launches, but its scratch slots are live at the peak of a step's memory.
    """

    def __init__(self, plan: Plan, tiles: Tiles, chip: Chip, x_wanted: bool, wanted: Sequence[bool]) -> None:
        super().__init__(plan, tiles, chip)
        stage, kinds = plan.stage, plan.layers
        self.group_size = 8 if kinds.folded else 4
        self.grad_slots = kinds.sides + (not kinds.folded)
        self.layers = self.placed_layers()

        per_layer, own = 2 * kinds.convs + 2, wanted[2 * stage.project_in :]
        layers_wanted = [any(own[i * per_layer : (i + 1) * per_layer]) for i in range(stage.depth)]
        input_wanted = stage.project_in and any(wanted[:2])
        classes_wanted = stage.project_out and any(wanted[-2:])
        self.shares = self.divided_gradient(any(layers_wanted), input_wanted, classes_wanted)

        if plan.classes and classes_wanted:
            self.projection_weight_grad(plan.classes, is_input=False)
        if x_wanted or input_wanted or any(layers_wanted):
            start = plan.transposes_start + plan.classes_start
            self.enter(
                plan.classes,
                AT.logits,
                AT.features,
                AT.scratch,
                AT.weights,
                start,
                _NO_BIAS,
                AT.batch,
                False,
            )
            self.run_layers(layers_wanted, to_the_input=x_wanted or input_wanted)
        if plan.inputs and input_wanted:
            self.projection_weight_grad(plan.inputs, is_input=True)
        if x_wanted:
            views = (AT.grad_x, ABSENT) if stage.project_in else (ABSENT, AT.grad_x)
            projection = (AT.weights, plan.transposes_start, _NO_BIAS)
            logits = AT.x if stage.softmax else ABSENT
            self.leave(
                plan.inputs,
                *views,
                logits,
                AT.scratch,
                0,
                *projection,
                AT.input_batch,
                softmax=stage.softmax,
            )
        if any(wanted):
            self.add_splits(unfold=kinds.folded and any(layers_wanted))

    def placed_layers(self) -> list[Layer]:
        """Gives each member of a group its scratch slots: gradients, then whatever is recomputed."""
        kinds, depth = self.plan.layers, self.plan.stage.depth
        own = self.grad_slots + kinds.chained
        placed, self.scratch_slots = [], 1
        for i in range(depth):
            pair = 1 + i % self.group_size // 2 * (2 * own + 1)
            grads, odd_input = pair + i % 2 * own, pair + 2 * own
            source = ~odd_input if i % 2 else i // 2
            result = ~odd_input if i + 1 < depth else source
            hidden = grads + self.grad_slots if kinds.chained else i * kinds.sides
            placed.append(self.layer(i, source, result, hidden, grads))
            self.scratch_slots = max(self.scratch_slots, odd_input + 1 if i % 2 else grads + own)
        return placed

    def divided_gradient(self, layers_wanted: bool, input_wanted: bool, classes_wanted: bool) -> list[Share]:
        """The shares of the layers, the input projection and the output projection."""
        plan, width, depth = self.plan, self.plan.width, self.plan.stage.depth
        inputs = width.size * (plan.inputs.size + 1) if plan.inputs else 0
        classes = plan.classes.size * (width.size + 1) if plan.classes else 0
        own = depth * plan.layers.span

        def splits(programs: int) -> int:
            return max(1, _PROGRAMS_PER_MULTIPROCESSOR * self.chip.multiprocessors // programs)

        group_programs = self.weight_grad_jobs() * min(depth, self.group_size)
        return [
            Share(Wide(inputs), Wide(own), layers_wanted * splits(group_programs), least_tiles=3),
            Share(Wide(0), Wide(inputs), input_wanted * splits(_pieces(plan.inputs or width) * width.blocks)),
            Share(
                Wide(inputs + own),
                Wide(classes),
                classes_wanted * splits(_pieces(plan.classes or width) * width.blocks),
            ),
        ]

    def weight_grad_jobs(self) -> int:
        tiles, padded = weight_grad_tiles(self.tiles), self.plan.width.padded
        return (
            padded // tiles.step * (self.plan.layers.matrices * (padded // tiles.columns) + self.grad_slots)
        )

    def run_layers(self, wanted: Sequence[bool], to_the_input: bool) -> None:
        kinds, size, placed = self.plan.layers, self.group_size, self.layers
        # An odd layer's input is recomputed by the layer before it, so pairs stay together.
        lowest = 0 if to_the_input else wanted.index(True) // 2 * 2
        transposed = [layer._replace(start=layer.start + self.plan.transposes_start) for layer in placed]
        above = nothing = transposed[0]._replace(index=-1)
        for index in range(len(placed) - 1, lowest - 1 - to_the_input, -1):
            below = transposed[index] if index >= 0 else nothing
            group = range(max(index // size * size, lowest), min(index // size * size + size, len(placed)))
            group_wanted = any(wanted[i] for i in group)
            # The pair's even layer runs again first, since the odd one needs its result.
            again = placed[min(index ^ 1, len(placed) - 1)] if group_wanted else nothing
            recomputes = group_wanted and (kinds.chained or again.result != again.source)

            if kinds.replicate and above is not nothing:
                arguments = (above, AT.scratch, AT.edges, AT.batch)
                self.add_layer_kernel(
                    layer_grads.edge_sums_kernel, kinds.taps, *arguments, first=AT.sequences
                )
            shared = (*MEMORY, AT.edges, AT.seed, AT.batch)
            self.add_layer_kernel(layer_grads.layer_bwd_kernel, 1 + recomputes, above, below, again, *shared)
            if kinds.saves_hidden and below is not nothing:
                buffers = (AT.weights, AT.hidden, AT.scratch)
                self.add_layer_kernel(layer_grads.hidden_bwd_kernel, kinds.sides, below, *buffers, AT.batch)
            if group_wanted and index == group[0]:
                self.layer_weight_grads([placed[i] for i in group])
            above = below

    def layer_weight_grads(self, members: list[Layer]) -> None:
        # A short group is padded, so that it runs the same compiled kernel.
        fields = Layer._make(zip(*members, *members[:1] * (self.group_size - len(members)), strict=True))
        group = Group(
            members[0].index, fields.dilation_1, fields.dilation_2, fields.source, fields.hidden, fields.grads
        )
        tiles = weight_grad_tiles(self.tiles)
        self.program.add(
            weight_grads.layer_weight_grad_kernel,
            Options(4, 4 if tiles.columns == 128 else 3),
            (self.weight_grad_jobs(), len(members), AT.layer_splits),
            *(group, AT.layer_region, AT.partials, AT.activations, AT.hidden, AT.scratch),
            *(AT.batch, self.plan.layers, tiles),
        )

    def projection_weight_grad(self, outside: Axis, is_input: bool) -> None:
        blocks, pieces = self.plan.width.blocks, _pieces(outside)
        if is_input:
            grid = (pieces + 1, blocks, AT.input_splits)
            operands = (AT.x, AT.scratch, 0, AT.input_region, AT.partials, AT.input_batch)
        else:
            grid = (pieces, blocks + 1, AT.class_splits)
            operands = (
                AT.logits,
                AT.activations,
                self.plan.saved_slots - 1,
                AT.class_region,
                AT.partials,
                AT.batch,
            )
        options = Options(4, 3 if outside.blocks > 1 else 1)
        constants = (
            is_input,
            is_input and self.plan.stage.softmax,
            projection_grad_tiles(self.tiles, outside),
        )
        self.program.add(weight_grads.projection_weight_grad_kernel, options, grid, *operands, *constants)

    def add_splits(self, unfold: bool) -> None:
        plan = self.plan
        self.program.add(
            weight_grads.add_splits_kernel,
            Options(4),
            (sum(ceil_div(share.size, weight_grads.ADD_BLOCK.value) for share in self.shares), 1, 1),
            *(
                AT.flat,
                AT.partials,
                AT.input_region,
                AT.class_region,
                AT.layer_region,
                plan.layers,
                plan.width,
            ),
        )
        if unfold:
            self.program.add(
                packing.unfold_kernel,
                self.packing_options(),
                (plan.width.blocks**2, 2 * (plan.layers.size + 1), plan.stage.depth),
                *(AT.flat, self.shares[0].start, AT.partials, AT.parameters, 2 * plan.stage.project_in),
                *(plan.layers, plan.width),
            )
