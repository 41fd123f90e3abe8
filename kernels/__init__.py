"""Triton kernels and their launchers: the CUDA back end, installed as `fastdil.kernels`."""
