"""ASFormer (Yi, Wen and Jiang, 2021), with the classes, arguments and `state_dict` of its official code."""

from fastdil.asformer.layers import AttModule
from fastdil.asformer.model import Decoder, Encoder, MyTransformer

__all__ = ["AttModule", "Decoder", "Encoder", "MyTransformer"]
