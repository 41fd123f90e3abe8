"""The launches that make up a stage's forward and backward pass, in order."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from fastdil.kernels import layer_grads, layers, packing, projections, weight_grads
from fastdil.kernels.device import Chip
from fastdil.kernels.frames import ABSENT, MAX_ROWS
from fastdil.kernels.launch import Options, Program, Wide, placeholders
from fastdil.kernels.layers import Layer
from fastdil.kernels.plan import (
    Axis,
    Plan,
    Tiles,
    ceil_div,
    projection_grad_tiles,
    projection_tiles,
    weight_grad_tiles,
)
from fastdil.kernels.weight_grads import Group


class Inputs(NamedTuple):
    """All that changes from call to call. Backward, `logits` and `features` are their gradients."""

    row_tiles: Any
    batch: Any
    input_batch: Any  # the mask reaches the input projection only through the softmax before it
    seed: Any
    x: Any
    logits: Any
    features: Any
    weights: Any
    biases: Any
    activations: Any
    hidden: Any
    scratch: Any
    parameters: Any
    input_bias: Any
    class_bias: Any
    # Only backward has the rest.
    grad_x: Any
    sequences: Any
    edges: Any
    flat: Any
    partials: Any
    layer_region: Any
    input_region: Any
    class_region: Any
    layer_splits: Any
    input_splits: Any
    class_splits: Any


_at = placeholders(Inputs)
_MEMORY = (_at.weights, _at.biases, _at.activations, _at.hidden, _at.scratch)
_NO_BIAS = (None,)
_PROGRAMS_PER_MULTIPROCESSOR = 4  # of a weight gradient: enough to hide each one's latency


def _pieces(outside: Axis) -> int:
    return ceil_div(outside.size, weight_grads.PIECE.value)


class _Pass:
    def __init__(self, plan: Plan, tiles: Tiles, chip: Chip) -> None:
        self.plan, self.tiles, self.chip, self.program = plan, tiles, chip, Program()
        self.column_tiles = plan.width.padded // tiles.columns

    def layer_options(self) -> Options:
        """As many loads in flight as leave shared memory for the rest of the kernel."""
        tiles = self.tiles
        step_bytes = (tiles.rows + tiles.columns) * tiles.step * self.plan.dtype.itemsize
        stages = min(3, self.chip.shared_memory // step_bytes - 1 - self.plan.layers.replicate)
        return Options(8 if tiles.columns == (64 if self.chip.hopper else 128) else 4, max(stages, 1))

    def layer(self, index: int, source: int, result: int, hidden: int, grads: int = 0) -> Layer:
        stage, convs = self.plan.stage, self.plan.layers.convs
        dilations = [min(d, MAX_ROWS) for d in stage.dilations[index * convs : (index + 1) * convs]]
        start, rate = self.plan.layer_start(index), float(stage.dropout[index])
        return Layer(index, start, dilations[0], dilations[-1], rate, source, result, hidden, grads)

    def add_layer_kernel(self, kernel: Any, depth: int, *args: Any, first: Any = _at.row_tiles) -> None:
        grid = (first, self.column_tiles, depth)
        self.program.add(kernel, self.layer_options(), grid, *args, self.plan.layers, self.tiles)

    def enter(self, outside: Axis | None, *args: Any) -> None:
        tiles = projection_tiles(self.tiles, outside)
        options = Options(8 if outside and outside.blocks > 1 else 4, 4, debug=True)
        self.program.add(
            projections.enter_kernel, options, (_at.row_tiles, tiles.width.blocks, 1), *args, tiles
        )

    def leave(self, outside: Axis | None, *args: Any, softmax: bool = False) -> None:
        tiles = projection_tiles(self.tiles, outside)
        grid = (_at.row_tiles, 1 if softmax else (outside or tiles.width).blocks, 1)
        self.program.add(projections.leave_kernel, Options(4, 3), grid, *args, tiles)


class Forward(_Pass):
    def __init__(self, plan: Plan, tiles: Tiles, chip: Chip, save: bool) -> None:
        super().__init__(plan, tiles, chip)
        stage, kinds = plan.stage, plan.layers
        self.pack(save)
        views = (_at.x, ABSENT) if stage.project_in else (ABSENT, _at.x)
        arguments = (*views, _at.activations, _at.weights, 0, _at.input_bias, _at.input_batch, stage.softmax)
        self.enter(plan.inputs, *arguments)

        slots = [i // 2 if save and i % 2 == 0 else ~(i % 2) for i in range(stage.depth)]
        slots.append(plan.saved_slots - 1 if save and stage.project_out else ~(stage.depth % 2))
        for i in range(stage.depth):
            layer = self.layer(i, slots[i], slots[i + 1], hidden=i * kinds.sides if save else 0)
            if kinds.saves_hidden:
                self.add_layer_kernel(layers.hidden_fwd_kernel, kinds.sides, layer, *_MEMORY, _at.batch)
            self.add_layer_kernel(layers.layer_fwd_kernel, 1, layer, *_MEMORY, _at.seed, _at.batch, save)

        source = (_at.activations, slots[-1]) if slots[-1] >= 0 else (_at.scratch, ~slots[-1])
        projection = (_at.weights, plan.classes_start, _at.class_bias)
        self.leave(plan.classes, _at.logits, _at.features, ABSENT, *source, *projection, _at.batch)

    def pack(self, save: bool) -> None:
        plan, tiles, blocks = self.plan, self.tiles, self.plan.width.blocks
        projected = sum(outside.blocks for outside in (plan.inputs, plan.classes) if outside)
        self.program.add(
            packing.pack_kernel,
            Options(8),
            (blocks * (projected + plan.stage.depth * plan.layers.matrices * blocks), 1, 1),
            *(_at.weights, plan.transposes_start if save else 0, _at.biases, _at.parameters),
            *(plan.inputs, projection_tiles(tiles, plan.inputs)),
            *(plan.classes, projection_tiles(tiles, plan.classes)),
            *(plan.layers, tiles),
        )


class Share(NamedTuple):
    """A region of the flat gradient, and the most splits that its kernel has use for."""

    start: Wide
    size: Wide
    splits: int
    least_tiles: int = 1  # for each split: a copy of a large region costs more than it saves on fewer


class Backward(_Pass):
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
                _at.logits,
                _at.features,
                _at.scratch,
                _at.weights,
                start,
                _NO_BIAS,
                _at.batch,
                False,
            )
            self.run_layers(layers_wanted, to_the_input=x_wanted or input_wanted)
        if plan.inputs and input_wanted:
            self.projection_weight_grad(plan.inputs, is_input=True)
        if x_wanted:
            views = (_at.grad_x, ABSENT) if stage.project_in else (ABSENT, _at.grad_x)
            projection = (_at.weights, plan.transposes_start, _NO_BIAS)
            logits = _at.x if stage.softmax else ABSENT
            self.leave(
                plan.inputs,
                *views,
                logits,
                _at.scratch,
                0,
                *projection,
                _at.input_batch,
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
                arguments = (above, _at.scratch, _at.edges, _at.batch)
                self.add_layer_kernel(
                    layer_grads.edge_sums_kernel, kinds.taps, *arguments, first=_at.sequences
                )
            shared = (*_MEMORY, _at.edges, _at.seed, _at.batch)
            self.add_layer_kernel(layer_grads.layer_bwd_kernel, 1 + recomputes, above, below, again, *shared)
            if kinds.saves_hidden and below is not nothing:
                buffers = (_at.weights, _at.hidden, _at.scratch)
                self.add_layer_kernel(layer_grads.hidden_bwd_kernel, kinds.sides, below, *buffers, _at.batch)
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
            Options(4, 3),
            (self.weight_grad_jobs(), len(members), _at.layer_splits),
            *(group, _at.layer_region, _at.partials, _at.activations, _at.hidden, _at.scratch),
            *(_at.batch, self.plan.layers, tiles),
        )

    def projection_weight_grad(self, outside: Axis, is_input: bool) -> None:
        blocks, pieces = self.plan.width.blocks, _pieces(outside)
        if is_input:
            grid = (pieces + 1, blocks, _at.input_splits)
            operands = (_at.x, _at.scratch, 0, _at.input_region, _at.partials, _at.input_batch)
        else:
            grid = (pieces, blocks + 1, _at.class_splits)
            operands = (
                _at.logits,
                _at.activations,
                self.plan.saved_slots - 1,
                _at.class_region,
                _at.partials,
                _at.batch,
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
                _at.flat,
                _at.partials,
                _at.input_region,
                _at.class_region,
                _at.layer_region,
                plan.layers,
                plan.width,
            ),
        )
        if unfold:
            self.program.add(
                packing.unfold_kernel,
                Options(8),
                (plan.width.blocks**2, 2 * (plan.layers.size + 1), plan.stage.depth),
                *(_at.flat, self.shares[0].start, _at.partials, _at.parameters, 2 * plan.stage.project_in),
                *(plan.layers, plan.width),
            )


forward = lru_cache(maxsize=256)(Forward)
backward = lru_cache(maxsize=256)(Backward)
