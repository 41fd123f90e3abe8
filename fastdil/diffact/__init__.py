"""DiffAct's networks (Liu et al., 2023), with the official names, arguments and `state_dict` keys."""

from fastdil.diffact.layers import MixedConvAttModule, MixedConvAttModuleV2
from fastdil.diffact.model import DecoderModel, EncoderModel

__all__ = ["DecoderModel", "EncoderModel", "MixedConvAttModule", "MixedConvAttModuleV2"]
