"""Reads the convolutions that are in no whole known layer, and what surrounds them, as series."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from fastdil.spec import SeriesConv
from fastdil.swapping import costs, execution
from fastdil.swapping.graph import Graph, Stack
from fastdil.swapping.layers import (
    COPIES,
    ConvCall,
    ConvStep,
    Matcher,
    Mismatch,
    as_conv,
    dropout_rate,
    residual_operands,
    residual_source,
)
from fastdil.swapping.program import Node

_DROPOUTS = {"dropout": False, "dropout_": False, "dropout1d": True, "dropout2d": True}  # of whole channels?


class SeriesFinder:
    """Builds a step around each convolution, then blocks from the residual sums, and joins them all."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.misses: dict[Node, str] = {}  # why a convolution is in no series
        self._steps: dict[Node, ConvStep] = {}  # those in no block yet, by their output

    def find(self) -> list[Stack[ConvStep]]:
        graph = self.graph
        for call in graph.calls:
            if call.name == "conv1d" and call in graph.free:
                try:
                    step = self._step(as_conv(call))
                except Mismatch as mismatch:
                    self.misses[call] = str(mismatch)
                    continue
                self._steps[step.output] = step
                graph.free.difference_update(step.calls)
        blocks = [block for call in graph.calls for block in self._block(call)]
        blocks += [_stack([step]) for step in self._steps.values()]
        joined = graph.join(sorted(blocks, key=lambda block: block.output.index))
        return [series for series in joined if any(step.dilated for step in series.layers)]

    def _step(self, conv: ConvCall) -> ConvStep:
        left, right = conv.padding
        if left > conv.span:
            raise Mismatch("a convolution's padding is longer than its reach")
        spec = SeriesConv(conv.dilation, left)
        bare = ConvStep(conv.input, conv.node, [conv.node], conv, spec, left + right - conv.span, {})
        step = self._with_start(bare)
        while longer := self._followed(step):
            step = longer
        return step if self.graph.is_sound(_stack([step])) else bare

    def _with_start(self, step: ConvStep) -> ConvStep:
        """Takes in zeros that were added separately, and a dropout and an activation before them."""
        graph, padded = self.graph, step.input
        if padded.name in ("pad", "cat") and graph.only_user(padded):
            matcher = Matcher(step.output, padded.inputs[-1 if padded.name == "cat" else 0])
            with suppress(Mismatch):
                left, right, replicate = matcher.padding(padded)
                spec = step.spec._replace(padding=step.conv.padding[0] + left)
                if not replicate and step.conv.padding[0] + left <= step.conv.span:
                    growth = step.growth + left + right
                    step = step._replace(input=matcher.x, calls=matcher.calls, spec=spec, growth=growth)
        for place, taken in (("input_dropout", _with_dropout), ("before", _with_activation)):
            first = step.input
            is_spare = first in graph.free and first.is_pure and first.args and graph.only_user(first)
            if is_spare and (found := taken(step, place, first)):
                step = found._replace(input=first.args[0], calls=[first, *step.calls])
        return step

    def _followed(self, step: ConvStep) -> ConvStep | None:
        """The step with the call after it, if that is a copy, a crop, an activation or a dropout."""
        call, spec = self.graph.only_user(step.output), step.spec
        if call is None or not call.args or call.args[0] is not step.output:
            return None
        longer, matcher = _ending_in(step, call), Matcher(call, step.input)
        if call.name in COPIES:
            return longer
        if step.growth > 0 and (crop := matcher.crop(call)):
            stop, left = step.growth if crop.stop is None else crop.stop, int(spec.padding) - crop.start
            if left < 0 or crop.start + stop != step.growth:
                return None
            spec, margins = spec._replace(padding=left), (crop.start, stop)
            return longer._replace(spec=spec, growth=0, lengths=matcher.lengths, margins=margins)
        if call.name in _DROPOUTS and not spec.dropout and (call.is_pure or step.margins is None):
            return _with_dropout(longer, "dropout", call)
        # Dropout scales by a positive number, so a ReLU may come before or after it.
        if spec.activation is None and not (spec.dropout and call.name == "gelu"):
            return _with_activation(longer, "activation", call)
        return None

    def _block(self, total: Node) -> Iterator[Stack[ConvStep]]:
        """The steps that this call adds their own input to, if it is such a sum."""
        for skip, update in residual_operands(total) if total in self.graph.free else ():
            original, keeps_layout = residual_source(total, skip, update)
            ways: dict[Node, ConvStep | None] = {original: None}  # the block's input, with the 1x1 on its way
            if (shortcut := self._steps.get(skip)) and len(shortcut.calls) == 1 and not shortcut.dilated:
                ways[shortcut.input] = shortcut
            steps: list[ConvStep] = []
            while update not in ways and (step := self._steps.get(update)) and not step.growth:
                steps, update = [step, *steps], step.input
            if not steps or update not in ways or (shortcut := ways[update]) in steps:
                continue
            skip_width = shortcut.conv.shape[0] if shortcut else steps[0].conv.shape[1]
            if skip_width != steps[-1].conv.shape[0]:  # the sum broadcasts
                continue
            last = _ending_in(steps[-1], total)
            last = last._replace(
                calls=[*last.calls, *[skip] * (skip is not update)],
                spec=last.spec._replace(residual=len(steps), shortcut=shortcut is not None),
                shortcut=shortcut.conv if shortcut else None,
                keeps_layout=keeps_layout and shortcut is None,
            )
            if after := self.graph.only_user(total):
                last = _with_activation(_ending_in(last, after), "after", after) or last
            block = _stack([*steps[:-1], last])
            if self.graph.is_sound(block):
                self.graph.free.difference_update(block.calls)
                for step in (*steps, *filter(None, [shortcut])):
                    del self._steps[step.output]
                yield block
                return


def _stack(steps: list[ConvStep]) -> Stack[ConvStep]:
    return Stack(steps[0].input, steps[-1].output, [call for step in steps for call in step.calls], steps)


def _ending_in(step: ConvStep, call: Node) -> ConvStep:
    """A view stays one through a call that works in place, and through a dropout that is off."""
    same_memory = call.name in _DROPOUTS or (not call.is_pure and call.args[:1] == (step.output,))
    return step._replace(
        output=call, calls=[*step.calls, call], margins=step.margins if same_memory else None
    )


def _with_dropout(step: ConvStep, place: str, call: Node) -> ConvStep | None:
    """Both dropouts of a step must be of one kind."""
    spec, channels = step.spec, _DROPOUTS.get(call.name)
    if channels is not None and (not spec.input_dropout or channels == spec.channel_dropout):
        with suppress(Mismatch):
            fields: dict[str, Any] = {place: dropout_rate(call), "channel_dropout": channels}
            return step._replace(spec=spec._replace(**fields))
    return None


def _with_activation(step: ConvStep, place: str, call: Node) -> ConvStep | None:
    name, spec = call.name.removesuffix("_"), step.spec
    fields: dict[str, Any] = {place: name}
    if name == "leaky_relu" and (found := call.arguments("input", negative_slope=0.01, inplace=False)):
        slope = fields["negative_slope"] = found[1]
        is_first = name not in (spec.before, spec.activation)
        fits = type(slope) in (int, float) and 0 <= slope <= 1 and (is_first or slope == spec.negative_slope)
    else:
        found = call.arguments("input", approximate="none", inplace=False)
        fits = name in ("relu", "gelu") and found is not None and found[1] == "none"
    return step._replace(spec=spec._replace(**fields)) if fits and call.args else None


def series_arguments(
    series: Stack[ConvStep], members: list[Node]
) -> tuple[list[Node | None], tuple[Any, ...]]:
    """The parameters of `execution.run_series`, and its other arguments."""
    steps = series.layers
    convs = [conv for step in steps for conv in (step.conv, step.shortcut) if conv is not None]
    habits = execution.SeriesHabits(
        kernel_sizes=[conv.shape[2:] for conv in convs],
        margins=steps[-1].margins,
        in_place=any(call.name in ("iadd", "add_") for call in members),
        keeps_layout=sum(step.spec.residual for step in steps if step.keeps_layout) == len(steps),
        estimate=costs.estimate(steps),
    )
    parameters = [tensor for conv in convs for tensor in (conv.weight, conv.bias)]
    return parameters, ([tuple(step.spec) for step in steps], habits)
