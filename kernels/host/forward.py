"""The launches of a stage's forward pass, in order.

The slot of each layer's input, for four layers. Slot i is saved for backward, and ~i is scratch:

    input of layer    0    1    2    3    the output projection
    training          0   ~1    1   ~1    2
    inference        ~0   ~1   ~0   ~1   ~0
"""

from typing import Any

from fastdil.kernels.device import layers, merged, packing
from fastdil.kernels.device.layers import LayerArgs
from fastdil.kernels.host.arguments import ABSENT
from fastdil.kernels.host.chip import Chip
from fastdil.kernels.host.launch import AT, Script
from fastdil.kernels.host.schedule import Schedule
from fastdil.kernels.host.shapes import StageShape, Tiles, projection


class Forward(Schedule):
    def __init__(self, shape: StageShape, tiles: Tiles, chip: Chip, save: bool) -> None:
        super().__init__(shape, tiles, chip)
        stage = shape.stage
        if shape.is_lone_layer:
            self.pack_and_enter(save)
        else:
            self.pack(save)
            self.enter(
                shape.inputs,
                projected=AT.x if shape.inputs else ABSENT,
                direct=ABSENT if shape.inputs else AT.x,
                slots_ptr=AT.activations,
                start=0,
                bias=AT.input_bias,
                batch=AT.input_batch,
                SOFTMAX=stage.softmax,
            )
        slots = [i // 2 if save and i % 2 == 0 else ~(i % 2) for i in range(shape.depth)]
        slots.append(shape.saved_slots - 1 if save and stage.project_out else ~(shape.depth % 2))
        for i in range(shape.depth):
            self.run_layer(self.layer(i, slots[i], slots[i + 1], i * shape.form.sides if save else 0), save)
        self.leave(
            shape.classes,
            projected=AT.logits,
            direct=AT.features,
            logits=ABSENT,
            slots_ptr=AT.activations if slots[-1] >= 0 else AT.scratch,
            source=max(slots[-1], ~slots[-1]),
            start=shape.classes_start,
            bias=AT.class_bias,
        )
        self.after_packing = Script()  # for weights that are kept
        self.after_packing.launches = self.script.launches[0 if shape.is_lone_layer else 1 :]

    def run_layer(self, layer: LayerArgs, save: bool) -> None:
        if self.shape.form.saves_hidden:
            self.add_layer_kernel(layers.hidden_fwd_kernel, self.shape.form.sides, layer=layer)
        self.add_layer_kernel(layers.layer_fwd_kernel, 1, layer=layer, SAVE=save)

    def packer(self) -> tuple[Any, int, dict[str, Any]]:
        """The kernel that packs, its programs for each layer, and its own arguments."""
        return packing.pack_kernel, self.shape.form.matrices * self.shape.width.blocks**2, {}

    def pack(self, save: bool) -> None:
        shape, (kernel, layer_jobs, own) = self.shape, self.packer()
        projected = sum(outside.blocks for outside in (shape.inputs, shape.classes) if outside)
        self.add_packing_kernel(
            kernel,
            (shape.width.blocks * projected + shape.depth * layer_jobs, 1, 1),
            transposes_start=shape.transposes_start if save else 0,
            INPUT=projection(shape.table.input, shape.inputs, self.tiles),
            OUTPUT=projection(shape.table.output, shape.classes, self.tiles),
            TILES=self.tiles,
            **own,
        )

    def pack_and_enter(self, save: bool) -> None:
        self.merged_jobs, start = self.shape.form.matrices, self.shape.transposes_start if save else 0
        kernel, grid = merged.pack_and_enter_kernel, (AT.merged_programs, 1, 1)
        self.add_packing_kernel(kernel, grid, debug=True, transposes_start=start, TILES=self.tiles)
