"""MS-TCN and MS-TCN++: stages in a row, each refining the prediction of the one before."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from fastdil import checks
from fastdil.checks import Lengths
from fastdil.frozen_stages import FrozenChain
from fastdil.functional import Seeds
from fastdil.modules.fusion import FusedRunner, Runner, call_with_padding, probabilities
from fastdil.modules.parts import are_untouched
from fastdil.modules.settings import ModuleWithSettings, merged, settings_of
from fastdil.modules.stages import Prediction_Generation, Refinement, SingleStageModel, StageModule
from fastdil.modules.tracing import wants_features


class StageOptions(TypedDict, total=False):
    """The keyword options that a model hands to each of its stages."""

    dropout: float
    kernel_size: int
    causal: bool
    dual_form: str
    max_dilation: int | None


class MultiStageModule(ModuleWithSettings):
    """What all models share: (B,D,T) in; logits (S,B,K,T) out, and on request features (B,C,T)."""

    _chains: tuple[FrozenChain | None, ...] = ()  # without and with features, once it is frozen

    def __init__(self, pass_features: bool, return_features: bool) -> None:
        super().__init__()
        self.pass_features, self.return_features = pass_features, return_features

    def all_stages(self) -> list[Any]:
        raise NotImplementedError

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        return_features: bool | None = None,
    ) -> Any:
        wanted = wants_features(return_features, self.return_features)
        checks.check_sequences("x", x, "B,D,T")
        frame_mask, lengths = checks.checked_padding(x, mask, lengths)  # uploads the lengths once
        frozen = self._chains and self._chains[bool(wanted)]
        if frozen and (whole := frozen(x, frame_mask, lengths)) is not None:
            return tuple(whole) if wanted else whole.logits
        outputs, features = self.run_stages(x, mask, lengths, wanted)
        logits = torch.stack(outputs)
        return (logits, features) if wanted else logits

    def keep_weights(self) -> None:
        """For `freeze`, which has already called the same method of each stage."""
        if type(self).run_stages is MultiStageModule.run_stages and not self.pass_features:
            runners = (stage_runners(self.all_stages(), False, wanted) for wanted in (False, True))
            self._chains = tuple(map(FrozenChain.of, runners))

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the frozen chains, which would store each weight a second time."""
        return {name: value for name, value in super().__getstate__().items() if name != "_chains"}

    def run_stages(
        self, x: Tensor, mask: Tensor | None, lengths: Tensor | None, return_features: bool
    ) -> tuple[list[Tensor], Any]:
        runners = stage_runners(self.all_stages(), self.pass_features, return_features)
        return chain(runners, x, mask, lengths, self.pass_features)

    def settings(self) -> dict[str, Any]:
        return merged(
            map(settings_of, self.all_stages()), "causal", "dual_form", "max_dilation", "window_form"
        )


def links(count: int, pass_features: bool, return_features: bool) -> list[tuple[bool, bool]]:
    """For each stage of a chain: whether it takes the softmax itself, and whether it returns features."""
    return [
        (index > 0 and not pass_features, return_features if index == count - 1 else pass_features)
        for index in range(count)
    ]


def stage_runners(stages: Sequence[Any], pass_features: bool, return_features: bool) -> list[Runner]:
    return [
        stage.runner(*link) if are_untouched([stage], StageModule) else partial(_call_stage, stage, *link)
        for stage, link in zip(stages, links(len(stages), pass_features, return_features), strict=True)
    ]


def chain(
    runners: Sequence[Runner], x: Any, mask: Tensor | None, lengths: Tensor | None, pass_features: bool
) -> tuple[list[Tensor], Any]:
    """Runs each stage on the results of the one before. Returns all logits, and the last features."""
    outputs: list[Tensor] = []
    features: Any = None
    seeds = Seeds(len(runners))
    for runner in runners:
        if outputs and pass_features:
            x = torch.cat([probabilities(x, mask, lengths), features], 1)
        options = {"seeds": seeds} if isinstance(runner, FusedRunner) else {}
        x, features = runner(x, mask=mask, lengths=lengths, **options)
        outputs.append(x)
    return outputs, features


def _call_stage(
    stage: Any, softmax: bool, return_features: bool, x: Tensor, mask: Tensor | None, lengths: Tensor | None
) -> Any:
    x = probabilities(x, mask, lengths) if softmax else x
    if return_features:
        return stage(x, mask, lengths=lengths, return_features=True)
    result = call_with_padding(stage, x, mask, lengths)
    return result if isinstance(result, tuple) else (result, None)


class MultiStageModel(MultiStageModule):
    """MS-TCN. Later stages have `num_layers_later` layers if that is given."""

    def __init__(
        self,
        num_stages: int,
        num_layers: int,
        num_f_maps: int,
        dim: int,
        num_classes: int,
        *,
        num_layers_later: int | None = None,
        dual_layers: bool = False,
        pass_features: bool = False,
        return_features: bool = False,
        **options: Unpack[StageOptions],
    ) -> None:
        super().__init__(pass_features, return_features)
        checks.check_count("num_stages", num_stages)
        depth = num_layers if num_layers_later is None else num_layers_later
        inputs = num_classes + num_f_maps * pass_features
        self.stage1 = SingleStageModel(
            num_layers, num_f_maps, dim, num_classes, dual_layers=dual_layers, **options
        )
        self.stages = nn.ModuleList(
            SingleStageModel(depth, num_f_maps, inputs, num_classes, dual_layers=dual_layers, **options)
            for _ in range(num_stages - 1)
        )

    def all_stages(self) -> list[Any]:
        return [self.stage1, *self.stages]


class MS_TCN2(MultiStageModule):
    """MS-TCN++. With `share_refinement`, one refinement stage runs `num_R` times."""

    def __init__(
        self,
        num_layers_PG: int,
        num_layers_R: int,
        num_R: int,
        num_f_maps: int,
        dim: int,
        num_classes: int,
        *,
        share_refinement: bool = False,
        dual_layers: bool = False,
        pass_features: bool = False,
        return_features: bool = False,
        **options: Unpack[StageOptions],
    ) -> None:
        super().__init__(pass_features, return_features)
        checks.check_count("num_R", num_R, least=0)
        inputs = num_classes + num_f_maps * pass_features
        self.PG = Prediction_Generation(num_layers_PG, num_f_maps, dim, num_classes, **options)
        distinct = [
            Refinement(num_layers_R, num_f_maps, inputs, num_classes, dual_layers=dual_layers, **options)
            for _ in range(min(num_R, 1) if share_refinement else num_R)
        ]
        self.Rs = nn.ModuleList(distinct * num_R if share_refinement else distinct)

    def all_stages(self) -> list[Any]:
        return [self.PG, *self.Rs]

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # Loading would otherwise keep the last copy of a shared stage and drop the rest in silence.
        for index, stage in enumerate(self.Rs):
            if index == 0 or stage is not self.Rs[0]:
                continue
            for name in stage.state_dict():
                first, copy = f"{prefix}Rs.0.{name}", f"{prefix}Rs.{index}.{name}"
                if (
                    first in state_dict
                    and copy in state_dict
                    and not _same(state_dict[first], state_dict[copy])
                ):
                    raise RuntimeError(
                        f"{copy} differs from {first}, but this model shares one refinement stage: "
                        "load this checkpoint with share_refinement=False"
                    )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b.to(a), rtol=0, atol=0, equal_nan=True)
