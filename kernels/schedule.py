"""What the schedules of a stage's forward and backward pass share."""

from typing import Any, NamedTuple

from fastdil.kernels import projections
from fastdil.kernels.device import Chip
from fastdil.kernels.frames import MAX_ROWS
from fastdil.kernels.launch import Options, Program, placeholders
from fastdil.kernels.layers import Layer
from fastdil.kernels.plan import (
    Axis,
    Plan,
    Tiles,
    projection_tiles,
)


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


AT = placeholders(Inputs)
MEMORY = (AT.weights, AT.biases, AT.activations, AT.hidden, AT.scratch)


class Pass:
    def __init__(self, plan: Plan, tiles: Tiles, chip: Chip) -> None:
        self.plan, self.tiles, self.chip, self.program = plan, tiles, chip, Program()
        self.column_tiles = plan.width.padded // tiles.columns

    def layer_options(self) -> Options:
        """As many loads in flight as leave shared memory for the rest of the kernel."""
        tiles = self.tiles
        step_bytes = (tiles.rows + tiles.columns) * tiles.step * self.plan.dtype.itemsize
        stages = min(3, self.chip.shared_memory // step_bytes - 1 - self.plan.layers.replicate)
        return Options(8 if tiles.columns == (64 if self.chip.hopper else 128) else 4, max(stages, 1))

    def packing_options(self) -> Options:
        """A narrow stage has few programs, each of which must be quick; a wide one has many."""
        return Options(8 if self.plan.width.blocks == 1 else 4)

    def layer(self, index: int, source: int, result: int, hidden: int, grads: int = 0) -> Layer:
        stage, convs = self.plan.stage, self.plan.layers.convs
        dilations = [min(d, MAX_ROWS) for d in stage.dilations[index * convs : (index + 1) * convs]]
        start, rate = self.plan.layer_start(index), float(stage.dropout[index])
        return Layer(index, start, dilations[0], dilations[-1], rate, source, result, hidden, grads)

    def add_layer_kernel(self, kernel: Any, depth: int, *args: Any, first: Any = AT.row_tiles) -> None:
        """`first` and `depth` are the first and third axes of its grid. The column tiles are the second."""
        grid = (first, self.column_tiles, depth)
        self.program.add(kernel, self.layer_options(), grid, *args, self.plan.layers, self.tiles)

    def enter(self, outside: Axis | None, *args: Any) -> None:
        tiles = projection_tiles(self.tiles, outside)
        options = Options(8 if outside and outside.blocks > 1 else 4, 4, debug=True)
        self.program.add(
            projections.enter_kernel, options, (AT.row_tiles, tiles.width.blocks, 1), *args, tiles
        )

    def leave(self, outside: Axis | None, *args: Any, softmax: bool = False) -> None:
        tiles = projection_tiles(self.tiles, outside)
        grid = (AT.row_tiles, 1 if softmax else (outside or tiles.width).blocks, 1)
        self.program.add(projections.leave_kernel, Options(4, 3), grid, *args, tiles)
