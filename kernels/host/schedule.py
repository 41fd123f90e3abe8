"""What the schedules of a stage's forward and backward pass share."""

from typing import Any, NamedTuple

from fastdil.kernels.device import projections
from fastdil.kernels.device.layers import LayerArgs
from fastdil.kernels.host.arguments import MAX_ROWS
from fastdil.kernels.host.chip import Chip
from fastdil.kernels.host.launch import Options, Program, placeholders
from fastdil.kernels.host.shapes import Axis, StageShape, Tiles, projection_tiles

NO_BIAS = (None,)


class Inputs(NamedTuple):
    """All that changes from call to call. Backward, `logits` and `features` are their gradients."""

    row_tiles: Any
    merged_programs: Any  # the row tiles, and then `Schedule.merged_jobs`
    sequences: Any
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
    # Forward
    input_bias: Any = None
    class_bias: Any = None
    # Backward
    grad_x: Any = None
    edges: Any = None
    flat: Any = None
    partials: Any = None
    layer_region: Any = None
    input_region: Any = None
    class_region: Any = None
    layer_splits: Any = None
    input_splits: Any = None
    class_splits: Any = None
    # An attention stage: see attention_stage.py
    sequence_tiles: Any = None
    working: Any = None
    normalisers: Any = None
    statistics: Any = None
    tile_sums: Any = None
    context_view: Any = None
    context: Any = None
    grad_context_view: Any = None
    grad_context: Any = None
    means: Any = None
    deltas: Any = None


AT = placeholders(Inputs)


class Schedule:
    def __init__(self, shape: StageShape, tiles: Tiles, chip: Chip) -> None:
        self.shape, self.tiles, self.chip, self.program = shape, tiles, chip, Program(Inputs)
        self.merged_jobs = 0  # programs that share a lone layer's launch with its row tiles

    def layer_options(self) -> Options:
        """Prefetches as many steps as the chip's shared memory allows."""
        tiles = self.tiles
        step_bytes = (tiles.rows + tiles.columns) * tiles.step * self.shape.dtype.itemsize
        stages = min(3, self.chip.shared_memory // step_bytes - 1 - self.shape.form.replicate)
        return Options(8 if tiles.columns == (64 if self.chip.hopper else 128) else 4, max(stages, 1))

    def add_packing_kernel(
        self, kernel: Any, grid: tuple[Any, int, int], debug: bool = False, **given: Any
    ) -> None:
        """A narrow stage has few programs, so each gets more warps."""
        options = Options(8 if self.shape.width.blocks == 1 else 4, debug=debug)
        self.program.add(kernel, options, grid, FORM=self.shape.form, **given)

    def layer(self, index: int, source: int, result: int, hidden: int, grads: int = 0) -> LayerArgs:
        stage, convs = self.shape.stage, self.shape.form.convs
        dilations = [min(d, MAX_ROWS) for d in stage.dilations[index * convs : (index + 1) * convs]]
        start, rate = self.shape.layer_start(index), float(stage.dropout[index])
        return LayerArgs(index, start, dilations[0], dilations[-1], rate, source, result, hidden, grads)

    def add_layer_kernel(self, kernel: Any, grid_z: int, grid_x: Any = AT.row_tiles, **given: Any) -> None:
        grid = (grid_x, self.shape.width.padded // self.tiles.columns, grid_z)
        self.program.add(kernel, self.layer_options(), grid, FORM=self.shape.form, TILES=self.tiles, **given)

    def enter(self, outside: Axis | None, **given: Any) -> None:
        tiles = projection_tiles(self.tiles, outside)
        options = Options(8 if outside and outside.blocks > 1 else 4, 4, debug=True)
        grid = (AT.row_tiles, tiles.width.blocks, 1)
        self.program.add(projections.enter_kernel, options, grid, TILES=tiles, **given)

    def leave(self, outside: Axis | None, softmax: bool = False, **given: Any) -> None:
        tiles = projection_tiles(self.tiles, outside)
        grid = (AT.row_tiles, 1 if softmax else (outside or tiles.width).blocks, 1)
        self.program.add(projections.leave_kernel, Options(4, 3), grid, TILES=tiles, **given)
