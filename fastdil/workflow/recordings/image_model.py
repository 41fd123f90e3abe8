"""A pretrained image model, which describes what a picture shows."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fastdil
from fastdil.workflow.devices import choose_device
from fastdil.workflow.reporting import InputError

_BATCH_SIZES = {"cpu": 8, "cuda": 64}
_SIGNATURE_VALUES = 16
_SAME_FEATURES = 1e-3  # the relative difference that the order of a sum may cause
_SAME_MODEL = 0.02  # the relative difference between signatures that devices and libraries may cause


class ImageModel:
    """The whole picture is scaled to the model's input, since a crop would lose what happens at its sides."""

    def __init__(self, name: str, device: str = "auto") -> None:
        self.name, self.device = name, choose_device(device)
        self.batch_size = _BATCH_SIZES.get(self.device.type, _BATCH_SIZES["cpu"])
        try:
            with _quiet(import_transformers()) as transformers:
                self._load(transformers)
            card = (np.indices((*self.size, 3)).T * [3, 5, 70]).sum(-1).T.astype(np.uint8)
            features, again = (self.embed(torch.from_numpy(card)[None])[0] for _ in range(2))
            if np.linalg.norm(features - again) > _SAME_FEATURES * np.linalg.norm(features):
                raise ValueError("it gives other features each time that it sees the same picture")
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the hub, the weights' format and each model have errors of their own
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"{name}: cannot be loaded as a transformers image model: {cause}") from error
        self.dim = len(features)
        self.signature = [float(f"{part.sum():.5g}") for part in np.array_split(features, _SIGNATURE_VALUES)]

    def _load(self, transformers: Any) -> None:
        processor = transformers.AutoImageProcessor.from_pretrained(self.name, trust_remote_code=False)
        model, report = transformers.AutoModel.from_pretrained(
            self.name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        # A classifier's checkpoint may lack the pooler, which would then be random.
        untrained = sorted(report["missing_keys"])
        self._pools = not untrained
        if lacking := [key for key in untrained if "pooler" not in key]:
            raise ValueError(f"it has no weights for {lacking[0]}")
        if hasattr(model.config, "mask_ratio"):  # a masked autoencoder hides random parts of each picture
            model.config.mask_ratio = 0.0
        self.model = getattr(model, "vision_model", model).eval().to(self.device)
        # The processor's scaling of colours is affine, so black, red, green and blue reveal it. Applied
        # here, it runs on the device.
        colours = [np.full((64, 64, 3), colour, np.uint8) for colour in np.eye(4)[:, 1:] * 255]
        scaled = processor(colours, return_tensors="pt")["pixel_values"].to(self.device, torch.float32)
        _, _, height, width = scaled.shape
        black, *primaries = scaled[:, :, height // 2, width // 2]
        self.size, self._offset, self._scale = (height, width), black, (torch.stack(primaries) - black) / 255

    def is_same(self, signature: Sequence[float]) -> bool:
        difference = np.linalg.norm(np.subtract(self.signature, signature))
        return bool(difference <= _SAME_MODEL * np.linalg.norm(signature))

    @torch.inference_mode()
    def embed(self, pictures: Tensor) -> np.ndarray:
        """(B,height,width,3) bytes to (B,D)."""
        pixels = pictures.to(self.device).float() @ self._scale + self._offset
        outputs = self.model(pixel_values=pixels.permute(0, 3, 1, 2))
        features = outputs.get("pooler_output") if self._pools else None
        if features is None:
            states = outputs["last_hidden_state"]  # (B,tokens,D) or (B,D,height,width)
            features = states.mean(1 if states.ndim == 3 else (2, 3))
        return features.flatten(1).cpu().numpy()


def import_transformers() -> Any:
    """It imports a package named `kernels`, which that folder of a fastdil checkout must not hide."""
    root, path = Path(fastdil.__file__).resolve().parents[1], sys.path
    sys.path = sorted(path, key=lambda entry: Path(entry).resolve() == root)
    try:
        with suppress(ImportError):
            import_module("kernels")
    finally:
        sys.path = path
    return import_module("transformers")


@contextmanager
def _quiet(transformers: Any) -> Iterator[Any]:
    """Its report of the classifier's unused weights reads like an error."""
    logging = transformers.logging
    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled() and not sys.stderr.isatty():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield transformers
