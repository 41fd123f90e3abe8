"""The launches of a stage's forward pass, in order."""

from fastdil.kernels import layers, packing
from fastdil.kernels.device import Chip
from fastdil.kernels.frames import ABSENT
from fastdil.kernels.plan import (
    Plan,
    Tiles,
    projection_tiles,
)
from fastdil.kernels.schedule import AT, MEMORY, Pass


class Forward(Pass):
    def __init__(self, plan: Plan, tiles: Tiles, chip: Chip, save: bool) -> None:
        super().__init__(plan, tiles, chip)
        stage, kinds = plan.stage, plan.layers
        self.pack(save)
        views = (AT.x, ABSENT) if stage.project_in else (ABSENT, AT.x)
        arguments = (*views, AT.activations, AT.weights, 0, AT.input_bias, AT.input_batch, stage.softmax)
        self.enter(plan.inputs, *arguments)

        slots = [i // 2 if save and i % 2 == 0 else ~(i % 2) for i in range(stage.depth)]
        slots.append(plan.saved_slots - 1 if save and stage.project_out else ~(stage.depth % 2))
        for i in range(stage.depth):
            layer = self.layer(i, slots[i], slots[i + 1], hidden=i * kinds.sides if save else 0)
            if kinds.saves_hidden:
                self.add_layer_kernel(layers.hidden_fwd_kernel, kinds.sides, layer, *MEMORY, AT.batch)
            self.add_layer_kernel(layers.layer_fwd_kernel, 1, layer, *MEMORY, AT.seed, AT.batch, save)

        source = (AT.activations, slots[-1]) if slots[-1] >= 0 else (AT.scratch, ~slots[-1])
        projection = (AT.weights, plan.classes_start, AT.class_bias)
        self.leave(plan.classes, AT.logits, AT.features, ABSENT, *source, *projection, AT.batch)

    def pack(self, save: bool) -> None:
        plan, tiles, blocks = self.plan, self.tiles, self.plan.width.blocks
        projected = sum(outside.blocks for outside in (plan.inputs, plan.classes) if outside)
        self.program.add(
            packing.pack_kernel,
            self.packing_options(),
            (blocks * (projected + plan.stage.depth * plan.layers.matrices * blocks), 1, 1),
            *(AT.weights, plan.transposes_start if save else 0, AT.biases, AT.parameters),
            *(plan.inputs, projection_tiles(tiles, plan.inputs)),
            *(plan.classes, projection_tiles(tiles, plan.classes)),
            *(plan.layers, tiles),
        )
