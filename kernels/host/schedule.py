"""What the schedules of a stage's forward and backward pass share."""

from typing import Any

from torch import Tensor

from fastdil.kernels.device import projections
from fastdil.kernels.device.layers import LayerArgs
from fastdil.kernels.host.arguments import MAX_ROWS
from fastdil.kernels.host.chip import Chip
from fastdil.kernels.host.launch import AT, Script, Tuning
from fastdil.kernels.host.shapes import Axis, StageShape, Tiles, projection_tiles
from fastdil.spec import StageCall

NO_BIAS = (None,)


class Schedule:
    def __init__(self, shape: StageShape, tiles: Tiles, chip: Chip) -> None:
        self.shape, self.tiles, self.chip, self.script = shape, tiles, chip, Script()
        self.merged_jobs = 0  # programs that share a lone layer's launch with its row tiles

    def own_inputs(self, call: StageCall, buffers: Any, grad_context: Tensor | None) -> dict[str, Any]:
        """What its kernels take beside the inputs that stage.py gives to every kind of stage."""
        return {}

    def layer_options(self) -> Tuning:
        """Prefetches as many steps as the chip's shared memory allows."""
        tiles = self.tiles
        step_bytes = (tiles.rows + tiles.columns) * tiles.step * self.shape.dtype.itemsize
        stages = min(3, self.chip.shared_memory // step_bytes - 1 - self.shape.form.replicate)
        return Tuning(8 if tiles.columns == (64 if self.chip.hopper else 128) else 4, max(stages, 1))

    def add_packing_kernel(
        self, kernel: Any, grid: tuple[Any, int, int], debug: bool = False, **given: Any
    ) -> None:
        """A narrow stage has few programs, so each gets more warps."""
        options = Tuning(8 if self.shape.width.blocks == 1 else 4, debug=debug)
        self.script.add(kernel, options, grid, FORM=self.shape.form, **given)

    def layer(self, index: int, source: int, result: int, hidden: int, grads: int = 0) -> LayerArgs:
        stage, convs = self.shape.stage, self.shape.form.convs
        dilations = [min(d, MAX_ROWS) for d in stage.dilations[index * convs : (index + 1) * convs]]
        start, rate = self.shape.layer_start(index), float(stage.dropout[index])
        return LayerArgs(index, start, dilations[0], dilations[-1], rate, source, result, hidden, grads)

    def add_layer_kernel(self, kernel: Any, grid_z: int, grid_x: Any = AT.row_tiles, **given: Any) -> None:
        grid = (grid_x, self.shape.width.padded // self.tiles.columns, grid_z)
        self.script.add(kernel, self.layer_options(), grid, FORM=self.shape.form, TILES=self.tiles, **given)

    def enter(self, outside: Axis | None, **given: Any) -> None:
        tiles = projection_tiles(self.tiles, outside)
        options = Tuning(8 if outside and outside.blocks > 1 else 4, 4, debug=True)
        grid = (AT.row_tiles, tiles.width.blocks, 1)
        self.script.add(projections.enter_kernel, options, grid, TILES=tiles, **given)

    def leave(self, outside: Axis | None, softmax: bool = False, **given: Any) -> None:
        tiles = projection_tiles(self.tiles, outside)
        grid = (AT.row_tiles, 1 if softmax else (outside or tiles.width).blocks, 1)
        self.script.add(projections.leave_kernel, Tuning(4, 3), grid, TILES=tiles, **given)
