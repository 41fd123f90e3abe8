"""The official ASRF model, and its boundary branch on any other backbone."""

from typing import Any

import torch
from torch import Tensor, nn

from fastdil import checks
from fastdil.checks import Lengths
from fastdil.modules.fusion import FusedModule, LayerModule, call_with_padding
from fastdil.modules.layers import dilated_conv
from fastdil.modules.models import chain, stage_runners
from fastdil.modules.parts import LayerParts, StageParts
from fastdil.modules.stages import StageModule, doubling_dilations
from fastdil.modules.tracing import TraceableModule, wants_features
from fastdil.padding import apply_padding

torch.fx.wrap("apply_padding")  # torch.fx cannot know whether `mask` and `lengths` will be None


class ResidualLayer(LayerModule):
    """MS-TCN's layer under ASRF's names: `x + dropout(conv_in(relu(conv_dilated(x))))`."""

    def __init__(self, dilation: int, width: int, dropout: float) -> None:
        super().__init__()
        self.conv_dilated = dilated_conv(width, width, dilation, kernel_size=3, causal=False)
        self.conv_in = nn.Conv1d(width, width, 1)
        self.dropout = nn.Dropout(dropout)

    def layer_parts(self) -> LayerParts:
        return LayerParts("residual", False, (self.conv_dilated,), self.conv_in, self.dropout)


class LaterStage(StageModule):
    """Improves the class or boundary probabilities of the stage before it."""

    def __init__(self, channels: int, width: int, n_layers: int, dropout: float) -> None:
        super().__init__()
        self.conv_in = nn.Conv1d(channels, width, 1)
        self.layers = _layers(width, n_layers, dropout)
        self.conv_out = nn.Conv1d(width, channels, 1)

    def parts(self) -> StageParts:
        return StageParts(list(self.layers), self.conv_in, self.conv_out)


class _TwoBranches(TraceableModule):
    """A class branch, which a subclass runs in `classify`, and the boundary branch."""

    conv_bound: nn.Conv1d
    brb: nn.ModuleList

    def classify(self, x: Tensor, mask: Tensor | None, lengths: Tensor | None, return_features: bool) -> Any:
        """Each stage's logits, the features that the boundary branch reads, and those to return."""
        raise NotImplementedError

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        return_features: bool | None = None,
    ) -> Any:
        """With `return_features`, `(both logits, features)`: the input of the last class projection."""
        checks.check_sequences("x", x, "B,D,T")
        frame_mask, lengths = checks.checked_padding(x, mask, lengths)  # uploads the lengths once
        wanted = wants_features(return_features, False)
        classes, shared, features = self.classify(x, mask, lengths, wanted)
        boundaries = [apply_padding(self.conv_bound(shared), frame_mask, lengths)]
        for stage in self.brb:
            probabilities = apply_padding(boundaries[-1].sigmoid(), frame_mask, lengths)
            boundaries.append(call_with_padding(stage, probabilities, mask, lengths))
        logits = (classes, boundaries) if self.training else (classes[-1], boundaries[-1])
        return (logits, features) if wanted else logits


class ActionSegmentRefinementFramework(_TwoBranches, FusedModule):
    """(B,D,T) to class logits and boundary logits.

    In training mode each is a list of every stage's. Otherwise they are the last (B,K,T) and (B,1,T).
    """

    def __init__(
        self,
        in_channel: int,
        n_features: int,
        n_classes: int,
        n_stages: int,
        n_layers: int,
        n_stages_asb: int | None = None,
        n_stages_brb: int | None = None,
        *,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        n_stages_asb = n_stages if n_stages_asb is None else n_stages_asb
        n_stages_brb = n_stages if n_stages_brb is None else n_stages_brb
        self.conv_in = nn.Conv1d(in_channel, n_features, 1)
        self.shared_layers = _layers(n_features, n_layers, dropout)
        self.conv_cls = nn.Conv1d(n_features, n_classes, 1)
        self.conv_bound = nn.Conv1d(n_features, 1, 1)
        self.asb = _later_stages(n_stages_asb, n_classes, n_features, n_layers, dropout)
        self.brb = _later_stages(n_stages_brb, 1, n_features, n_layers, dropout)

    def parts(self) -> StageParts:
        return StageParts(list(self.shared_layers), self.conv_in, self.conv_cls)

    def classify(self, x: Tensor, mask: Tensor | None, lengths: Tensor | None, return_features: bool) -> Any:
        first: Any = self.runner(return_features=True)(x, mask=mask, lengths=lengths)
        later = stage_runners([None, *self.asb], False, return_features)[1:]
        classes, features = chain(later, first.logits, mask, lengths, False)
        return [first.logits, *classes], first.features, features if later else first.features


class WithBoundaries(_TwoBranches):
    """Gives a backbone ASRF's boundary branch, and ASRF's outputs.

    `backbone(x, mask, lengths=..., return_features=True)` must return logits, (S,B,K,T) or (B,K,T),
    and features (B,n_features,T).
    """

    def __init__(
        self,
        backbone: nn.Module,
        n_features: int,
        n_stages: int = 4,
        n_layers: int = 10,
        *,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.conv_bound = nn.Conv1d(n_features, 1, 1)
        self.brb = _later_stages(n_stages, 1, n_features, n_layers, dropout)

    def classify(self, x: Tensor, mask: Tensor | None, lengths: Tensor | None, return_features: bool) -> Any:
        stages, features = self.backbone(x, mask, lengths=lengths, return_features=True)
        return _listed(stages), features, features


@torch.fx.wrap  # torch.fx cannot know the number of stages
def _listed(stages: Tensor) -> list[Tensor]:
    return list(stages[None].flatten(0, -4).unbind())  # even from the (B,K,T) of a single stage


def _layers(width: int, n_layers: int, dropout: float) -> nn.ModuleList:
    return nn.ModuleList(ResidualLayer(d, width, dropout) for d in doubling_dilations(n_layers, None))


def _later_stages(n_stages: int, channels: int, width: int, n_layers: int, dropout: float) -> nn.ModuleList:
    checks.check_count("a branch's number of stages", n_stages)
    return nn.ModuleList(LaterStage(channels, width, n_layers, dropout) for _ in range(n_stages - 1))
