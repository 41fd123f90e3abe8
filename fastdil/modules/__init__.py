"""The `torch.nn` modules. Import them from `fastdil`."""
