"""The launches that make up a stage's forward and backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdil.kernels import device, layers, packing, plan, projections, weight_grads
from fastdil.kernels.frames import ABSENT, View, batch_of, view_of
from fastdil.kernels.launch import Launch, Options, Queue, Wide
from fastdil.kernels.layers import Layer, Slots
from fastdil.kernels.plan import Buffers, ceil_div
from fastdil.kernels.projections import Projection
from fastdil.kernels.weight_grads import Group, Place
from fastdil.spec import StageCall, StageGradients, StageOutputs

# Slots of hidden gradients that wait for their weight gradients. More would save launches, but they
# are live at the peak of a step's memory.
_WAITING_SLOTS = 8


class _Pass:
    """What the two passes share."""

    def __init__(self, call: StageCall, buffers: Buffers) -> None:
        stage, x = call.stage, call.x
        self.call, self.buffers, self.queue = call, buffers, Queue(x.device)
        self.chip = device.chip(x.device)
        self.plan = plan.layers_of(call)
        self.tiles = tiles = plan.tiles(
            call.width, call.dtype, device.convolutions_use_tf32(), self.chip.shared_memory
        )
        self.options = Options(tiles.warps, tiles.stages)
        self.batch = batch_of(x, call.lengths, call.mask, stage.kernel_size)
        # The mask reaches the input projection only through the softmax before it.
        self.input_batch = self.batch if stage.softmax else self.batch._replace(mask=None)
        self.row_tiles = ceil_div(self.batch.rows, tiles.rows)
        self.column_tiles = tiles.width.padded // tiles.columns

        # Where each packed matrix starts, in rows of the padded width.
        self.inputs, self.classes = plan.projection_axes(call)
        self.input_rows = self.inputs.padded if self.inputs else 0
        self.class_rows = self.classes.padded if self.classes else 0
        first, spacing = 2 * (self.input_rows + self.class_rows), 2 * self.plan.matrices * tiles.width.padded
        dilations, convs = [min(d, self.batch.frames) for d in stage.dilations], self.plan.convs
        self.layers = [
            Layer(i, first + i * spacing, dilations[i * convs], dilations[i * convs + convs - 1])
            for i in range(stage.depth)
        ]
        self.own = slice(2 * stage.project_in, len(call.parameters) - 2 * stage.project_out)

    def layer_parameters(self) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """The layers' weights, and their biases."""
        parameters = tuple(self.call.parameters[self.own])
        return parameters[::2], parameters[1::2]

    def bind_layer_kernel(self, kernel: object, depth: int, *fixed: object) -> Launch:
        grid = (self.row_tiles, self.column_tiles, depth)
        return self.queue.bind(kernel, self.options, grid, *fixed, self.batch, self.plan, self.tiles)

    def enter(
        self,
        projected: View,
        direct: View,
        slots: Tensor,
        projection: Projection,
        forward: bool,
    ) -> None:
        options = Options(self.tiles.warps, self.tiles.stages, debug=self.call.lengths is not None)
        self.queue.launch(
            projections.enter_kernel,
            options,
            (self.row_tiles, self.tiles.width.blocks, 1),
            *(projected, direct, slots, self.buffers.weights, projection),
            self.input_batch if forward else self.batch,
            forward and self.call.stage.softmax,
            self.tiles,
        )

    def leave(
        self,
        projected: View,
        direct: View,
        slots: Tensor,
        source: int,
        projection: Projection,
        forward: bool,
    ) -> None:
        logits = view_of(self.call.x) if self.call.stage.softmax and not forward else ABSENT
        # Each program of a softmax's gradient needs a sum over all classes, so one does them all.
        programs = (direct if projected is ABSENT else projected).channels.blocks if logits is ABSENT else 1
        self.queue.launch(
            projections.leave_kernel,
            self.options,
            (self.row_tiles, programs, 1),
            *(projected, direct, logits, slots, source, self.buffers.weights, projection),
            self.batch if forward else self.input_batch,
            self.tiles,
        )


class Forward(_Pass):
    def run(self, outputs: StageOutputs, save: bool) -> None:
        call, stage, activations = self.call, self.call.stage, self.buffers.activations
        self.pack()
        x = view_of(call.x)
        if stage.project_in:
            self.enter(x, ABSENT, activations, Projection(0, call.parameters[1]), forward=True)
        else:
            self.enter(ABSENT, x, activations, Projection(0, None), forward=True)
        last = self.run_layers(save)
        projection = Projection(2 * self.input_rows, call.parameters[-1])
        logits, features = map(view_of, outputs)
        self.leave(logits, features, activations, last, projection, forward=True)

    def pack(self) -> None:
        blocks, parameters = self.tiles.width.blocks, self.call.parameters
        projected = sum(channels.blocks for channels in (self.inputs, self.classes) if channels)
        self.queue.launch(
            packing.pack_kernel,
            Options(8),
            (blocks * (projected + len(self.layers) * self.plan.matrices * blocks), 1, 1),
            *(self.buffers.weights, self.buffers.biases, *self.layer_parameters()),
            *((parameters[0], parameters[-2]), self.inputs, self.classes, self.plan, self.tiles),
        )

    def run_layers(self, save: bool) -> int:
        """Returns the slot of the last layer's output."""
        weights, biases, activations, hidden = self.buffers
        two_launches, sides = self.plan.saves_hidden, self.plan.sides
        if two_launches:
            convolve = self.bind_layer_kernel(
                layers.hidden_fwd_kernel, sides, activations, hidden, weights, biases
            )
        kept = hidden if save or two_launches else None
        finish = self.bind_layer_kernel(
            layers.layer_fwd_kernel, 1, activations, kept, weights, biases, (self.call.seed,)
        )
        for layer, rate in zip(self.layers, self.call.stage.dropout, strict=True):
            i = layer.index
            slots = Slots(i, i * sides, i + 1) if save else Slots(i % 2, 0, (i + 1) % 2)
            if two_launches:
                convolve(layer, slots)
            finish(layer, slots, float(rate))
        return slots.result


class Backward(_Pass):
    def __init__(self, call: StageCall, buffers: Buffers, results: StageGradients) -> None:
        super().__init__(call, buffers)
        self.results = results
        width = self.tiles.width
        self.group_size = max(2, _WAITING_SLOTS // self.plan.grad_slots)
        # Slot 0 is the residual stream's gradient.
        count = 1 + min(self.group_size, len(self.layers)) * self.plan.grad_slots
        self.grads = call.x.new_empty((count, self.batch.rows, width.padded), dtype=call.dtype)
        if results.parameters is not None:
            self.jobs = self.plan.matrices * width.blocks * self.column_tiles
            programs = self.jobs * min(self.group_size, len(self.layers))
            self.splits = min(self.row_tiles, max(1, 2 * self.chip.multiprocessors // programs))
            self.total = Wide(results.parameters.numel())
            self.partials = call.x.new_empty((self.splits, self.total), dtype=torch.float32)
            self.layers_start = width.size * (self.inputs.size + 1) if self.inputs else 0

    def run(self, incoming: StageOutputs) -> None:
        stage, wanted, depth = self.call.stage, self.results.wanted, len(self.layers)
        logits, features = map(view_of, incoming)
        if stage.project_out and any(wanted[-2:]):
            start = self.layers_start + depth * self.plan.span
            if logits is ABSENT:
                self.partials[:, start:].zero_()
            else:
                self.projection_weight_grad(logits, self.buffers.activations, depth, start, is_input=False)

        input_wanted = stage.project_in and any(wanted[:2])
        per_layer, own = 2 * self.plan.convs + 2, wanted[self.own]
        layers_wanted = [any(own[i * per_layer : (i + 1) * per_layer]) for i in range(depth)]
        to_the_input = input_wanted or self.results.x is not None
        if to_the_input or any(layers_wanted):
            projection = Projection(2 * self.input_rows + self.class_rows, None)
            self.enter(logits, features, self.grads, projection, forward=False)
            self.run_layers(layers_wanted, lowest=-1 if to_the_input else layers_wanted.index(True))
        if input_wanted:
            self.projection_weight_grad(view_of(self.call.x), self.grads, 0, 0, is_input=True)
        if self.results.x is not None:
            x = view_of(self.results.x)
            projected, direct = (x, ABSENT) if stage.project_in else (ABSENT, x)
            self.leave(projected, direct, self.grads, 0, Projection(self.input_rows, None), forward=False)
        if self.results.parameters is not None:
            self.add_partials(self.results.parameters)

    def run_layers(self, wanted: Sequence[bool], lowest: int) -> None:
        """Goes down to the hidden gradient of layer `lowest`, or at -1 to the stack's input."""
        weights, biases, activations, hidden = self.buffers
        layout, grads, size = self.plan, self.grads, self.group_size
        edges = None
        if layout.replicate:
            sequences = self.call.x.shape[0]
            edges = grads.new_empty((sequences, layout.taps, grads.shape[2]), dtype=torch.float32)
            grid = (sequences, self.column_tiles, layout.taps)
            sum_edges = self.queue.bind(
                layers.edge_sums_kernel, self.options, grid, grads, edges, self.batch, layout, self.tiles
            )
        step = self.bind_layer_kernel(
            layers.layer_bwd_kernel, 1, grads, edges, hidden, weights, (self.call.seed,)
        )
        if layout.saves_hidden:
            unmix = self.bind_layer_kernel(layers.hidden_bwd_kernel, layout.sides, grads, hidden, weights)

        nothing = self.layers[0]._replace(index=-1)
        above, source = nothing, 0
        for index in range(len(self.layers) - 1, lowest - 1, -1):
            below = self.layers[index] if index >= 0 else nothing
            first = 1 + index % size * layout.grad_slots
            slots = Slots(source, first, first + layout.sides)
            if layout.replicate and above is not nothing:
                sum_edges(above, slots)
            step(above, below, slots, float(self.call.stage.dropout[index]))
            if layout.saves_hidden and index >= 0:
                unmix(below, slots)
            if index >= 0 and (index % size == 0 or index == lowest):
                end = index - index % size + size
                if any(wanted[index:end]):
                    self.layer_weight_grads(self.layers[index:end], first)
            above, source = below, first

    def layer_weight_grads(self, members: Sequence[Layer], first_slot: int) -> None:
        weights, biases, activations, hidden = self.buffers
        # A short group is padded, so that it runs the same compiled kernel.
        _, _, dilations_1, dilations_2 = zip(
            *members, *members[:1] * (self.group_size - len(members)), strict=True
        )
        place = Place(Wide(self.layers_start + members[0].index * self.plan.span), self.total)
        self.queue.launch(
            weight_grads.layer_weight_grad_kernel,
            Options(self.tiles.warps, 2),
            (self.splits, len(members), self.jobs),
            *(Group(members[0], first_slot, dilations_1, dilations_2), place, self.partials, self.grads),
            *(activations, hidden, weights, biases, self.batch, self.plan, self.tiles),
        )

    def projection_weight_grad(
        self, outside: View, slots: Tensor, source: int, start: int, is_input: bool
    ) -> None:
        self.queue.launch(
            weight_grads.projection_weight_grad_kernel,
            Options(self.tiles.warps, 2),
            (self.splits, outside.channels.blocks, self.tiles.width.blocks),
            *(outside, slots, source, Place(Wide(start), self.total), self.partials),
            self.input_batch if is_input else self.batch,
            *(is_input, is_input and self.call.stage.softmax, self.tiles),
        )

    def add_partials(self, flat: Tensor) -> None:
        if flat.dtype == torch.float32 and not self.plan.folded:
            torch.sum(self.partials, 0, out=flat)
            return
        summed = self.partials.sum(0)
        flat.copy_(summed)
        if self.plan.folded:
            width = self.tiles.width
            self.queue.launch(
                packing.unfold_kernel,
                Options(8),
                (width.blocks**2, 2 * (self.plan.size + 1), len(self.layers)),
                *(flat, summed, Wide(self.layers_start), *self.layer_parameters(), self.plan, width),
            )
