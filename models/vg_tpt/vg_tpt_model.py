"""VG-TPT: a frozen text encoder, with prompts at each layer that a router selects from vision and text."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from msa_search.data.batching.batch import Batch
from msa_search.models.base import Loss, Model, Output, Setup, Standardise
from msa_search.models.contrastive import Contrast
from msa_search.models.encoders.text_encoder import TextEncoder
from msa_search.models.layers import dropout
from msa_search.models.settings import Facts, Values
from msa_search.models.variant import Variant
from msa_search.models.vg_tpt.vg_tpt_settings import PRESETS, VgTptSettings


class Router(nn.Module):
    """Co-guided routing over frozen anchors. All layers share one router."""

    anchors: Tensor

    def __init__(self, settings: VgTptSettings, text_width: int, guidance_width: int) -> None:
        super().__init__()
        self.settings = router = settings.router
        self.text = nn.Linear(text_width, router.text_width) if router.text_state else None
        self.vision = nn.Linear(guidance_width, router.vision_width)
        self.register_buffer("anchors", nn.init.orthogonal_(torch.empty(router.width, settings.prompt.bases)))

    def forward(self, state: Tensor, visual: Tensor) -> Tensor:
        """state: B x d, visual: the output of `self.vision` -> alpha, B x K."""
        condition = visual if self.text is None else torch.cat([self.text(state), visual], dim=1)
        scores = condition @ self.anchors / self.settings.temperature
        if self.training:
            scores = scores + self.settings.noise * torch.randn_like(scores)
        return scores.softmax(dim=1)


class PromptBank(nn.Module):
    """One layer's prompt bases and static rows."""

    def __init__(self, settings: VgTptSettings, width: int) -> None:
        super().__init__()
        prompt = settings.prompt
        static_row_count = prompt.length * (prompt.static + (not prompt.adaptive))
        self.static = nn.Parameter(0.02 * torch.randn(static_row_count, width)) if static_row_count else None
        self.bases = nn.Parameter(0.02 * torch.randn(prompt.bases, prompt.length, width)) if prompt.adaptive else None

    def forward(self, alpha: Tensor | None, instruction: Tensor) -> Tensor:
        """alpha: B x K, or None to average the bases; instruction: B x d -> the prompt, B x P x d."""
        parts: list[Tensor] = [] if self.static is None else [self.static]
        if self.bases is not None:
            parts.append(self.bases.mean(0) if alpha is None else torch.tensordot(alpha, self.bases, dims=1))
        return torch.cat([*(part.expand(len(instruction), -1, -1) for part in parts), instruction[:, None]], dim=1)


def compute_imbalance(alphas: Tensor, threshold: float) -> Tensor:
    """alphas: layers x B x K. The squared coefficient of variation of the bases' usage, averaged over layers."""
    usage = alphas.sum(dim=1)
    variation = usage.var(dim=1) / usage.mean(dim=1).square()
    return (variation * (variation > threshold)).mean()


class VgTpt(Model):
    title = "VG-TPT"
    Settings = VgTptSettings
    presets = PRESETS
    published_on = ("mosi", "mosei")
    heat_map = ("Routing: the weight of each prompt basis", "Basis")
    supports_cuda_graphs = True
    components: ClassVar[Mapping[str, str]] = {
        "regulariser.enabled": "MoCo/GMC regulariser",
        "prompt.adaptive": "adaptive prompt",
        "prompt.layerwise": "layer-wise updating",
        "router.text_state": "text state",
        "router.enabled": "prompt selection",
    }

    def __init__(self, settings: VgTptSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.settings, depth = settings, setup.encoder.architecture.depth
        self.encoder = TextEncoder(setup, settings.text.dropout, frozen_layers=depth)
        width, vision = self.encoder.width, setup.features["vision"]
        self.scale = nn.Identity() if settings.uses_frames(setup.facts) else Standardise(vision)
        self.prompted_layers = settings.get_prompted_layers(depth)
        bank_layers = self.prompted_layers if settings.prompt.layerwise else self.prompted_layers[:1]
        self.banks = nn.ModuleDict({str(layer): PromptBank(settings, width) for layer in bank_layers})
        self.router = Router(settings, width, vision.width) if settings.uses_router else None
        self.instruct = nn.Sequential(nn.Linear(vision.width, width), nn.GELU(), nn.Dropout(settings.prompt.dropout))
        self.head = nn.Linear(width, 1)
        widths = {"text": width, "vision": vision.width}
        self.contrast = Contrast(settings, widths) if settings.regulariser.enabled else None

    def start_epoch(self, epoch: int) -> None:
        if self.contrast is not None:
            self.contrast.start_epoch(epoch)

    def forward(self, batch: Batch) -> Output:
        """rows: N x d for the real tokens, and B x d after the last layer; guidance: B x `vision.width`."""
        text, vision = batch.text, batch.features["vision"]
        guidance = self.scale(vision.values[:, 0]) * (vision.lengths > 0)[:, None]
        instruction = self.instruct(guidance)
        visual = None if self.router is None else self.router.vision(guidance)
        rows, prompt, alphas = self.encoder.embed(text), None, {}
        for index, layer in enumerate(self.encoder.layers):
            if str(index) in self.banks:
                alpha = None
                if self.router is not None:
                    alphas[f"layer {index + 1}"] = alpha = self.router(text.first(rows), visual)
                prompt = dropout(
                    self.banks[str(index)](alpha, instruction), self.settings.prompt.dropout * self.training
                )
            is_last_layer = index == len(self.encoder.layers) - 1
            rows = layer(rows, text, prompt if index in self.prompted_layers else None, cls_only=is_last_layer)
        prediction = self.head(rows).squeeze(1)
        if not self.training:
            return Output(prediction, diagnostics=alphas)
        losses = {} if self.contrast is None else self.contrast({"text": rows, "vision": guidance}, batch)
        if alphas:
            balance = self.settings.balance
            losses["balance"] = Loss(
                compute_imbalance(torch.stack(list(alphas.values())), balance.threshold), balance.weight
            )
        return Output(prediction, losses)

    @classmethod
    def variants(cls, facts: Facts) -> list[Variant]:
        changes: dict[str, Values] = {
            cls.title: {},
            "w/o adaptive prompt": {"prompt.adaptive": False},
            "w/o layer-wise updating": {"prompt.layerwise": False},
            "w/o text state": {"router.text_state": False},
            "w/o prompt selection": {"router.enabled": False},
        }
        return [Variant("Components", name, values) for name, values in changes.items()]
