"""A frozen Hugging Face vision encoder, with its image preprocessing."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from msa_search.data.filesystem import compute_digest
from msa_search.models.encoders.hub import load_model, report_load_errors


class VisionEncoder:
    def __init__(self, name: str, device: torch.device) -> None:
        with report_load_errors(name):
            # The top-level name is a stub that requires torchvision, which the Pillow processors do not use.
            from transformers.models.auto.image_processing_auto import AutoImageProcessor

            model = load_model(name, unused_prefix="pooler.")
            self.processor = AutoImageProcessor.from_pretrained(name, backend="pil", trust_remote_code=False)
        self.name, self.model = name, getattr(model, "vision_model", model).to(device)
        # ViT's pooler is a dense layer that is missing from classifier checkpoints, so its weights would be random.
        self.uses_pooler = not hasattr(getattr(self.model, "pooler", None), "dense")
        weights = [weight for key, weight in self.model.named_parameters() if not key.startswith("pooler.")]
        self.parameter_count = sum(weight.numel() for weight in weights)
        self.weights_digest = compute_digest(
            *sorted(zlib.crc32(weight.detach().cpu().numpy().tobytes()) for weight in weights)
        )
        pixels = self.preprocess(Image.new("RGB", (64, 48), (200, 100, 50)))
        self.encode([pixels])  # raises now if the model is not a vision encoder
        # Covers the weights, and the image size and normalization of the preprocessing.
        self.fingerprint = compute_digest(
            self.weights_digest, tuple(pixels.shape), *(f"{value:.2f}" for value in pixels[0, :, 0, 0])
        )

    def preprocess(self, image: Image.Image) -> torch.Tensor:
        pixels: torch.Tensor = self.processor(images=[image], return_tensors="pt")["pixel_values"]
        return pixels

    @torch.inference_mode()
    def encode(self, pixels: Sequence[torch.Tensor]) -> NDArray[np.float32]:
        with report_load_errors(self.name):
            output = self.model(pixel_values=torch.cat(list(pixels)).to(self.model.device))
            vectors = output.pooler_output if self.uses_pooler else output.last_hidden_state[:, 0]
        return np.asarray(vectors.flatten(1).cpu())
