"""A pretrained text encoder stored as a directory, which a worker loads without the Hugging Face hub."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor

from msa_search.data.filesystem import compute_checksum, compute_digest


@dataclass(frozen=True)
class Architecture:
    width: int
    depth: int
    heads: int
    inner: int
    words: int
    positions: int
    norm_eps: float
    transformers_config: dict[str, Any] | None = None  # set if the encoder runs through transformers
    parameter_count: int | None = None  # likewise, since `parameters` has a formula only for BERT's layers
    masks_padding: bool = True  # false if padding changes the states of other tokens
    supports_bf16: bool = True

    @property
    def is_padding_free(self) -> bool:
        return self.transformers_config is None

    @property
    def layer_parameters(self) -> int:
        return 4 * self.width**2 + 2 * self.width * self.inner + 9 * self.width + self.inner

    @property
    def parameters(self) -> int:
        return (
            self.parameter_count or (self.words + self.positions + 3) * self.width + self.depth * self.layer_parameters
        )


class PretrainedEncoder:
    def __init__(self, directory: Path, device: torch.device | str = "cpu") -> None:
        self.directory, self.device = directory, device
        config = json.loads((directory / "config.json").read_text())
        self.architecture = Architecture(**config["architecture"])
        self.fingerprint: str = config["fingerprint"]

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """Read-only. On a CPU the tensors are memory-mapped, so the workers on a machine share them."""
        return {
            name: weight.to(self.device) for name, weight in load_file(self.directory / "weights.safetensors").items()
        }

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self.directory / "tokenizer.json"))

    def tokenize(self, texts: Sequence[str], max_tokens: int) -> list[NDArray[np.int64]]:
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(min(max_tokens, self.architecture.positions))
        return [np.array(text.ids, dtype=np.int64) for text in self.tokenizer.encode_batch_fast(list(texts))]


def write_pretrained(
    directory: Path, architecture: Architecture, weights: Mapping[str, Tensor], tokenizer: Tokenizer
) -> None:
    directory.mkdir()
    save_file(
        {name: weight.detach().cpu().contiguous() for name, weight in weights.items()},
        directory / "weights.safetensors",
    )
    tokenizer.save(str(directory / "tokenizer.json"))
    fingerprint = compute_digest(
        compute_checksum(directory / "weights.safetensors"), *sorted(tokenizer.get_vocab().items())
    )
    config = {"architecture": asdict(architecture), "fingerprint": fingerprint}
    (directory / "config.json").write_text(json.dumps(config))
