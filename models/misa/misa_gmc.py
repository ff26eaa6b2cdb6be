"""MISA-GMC, and MISA as the same architecture with other presets. Equation numbers refer to the MISA-GMC paper."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import ClassVar

import torch
from torch import Tensor, nn

from msa_search.data.batching.batch import Batch
from msa_search.models.base import Loss, Model, Output, Setup, Standardise
from msa_search.models.contrastive import Contrast, get_epoch_fraction
from msa_search.models.encoders.text_encoder import TextEncoder
from msa_search.models.layers import Dropout, Linear
from msa_search.models.masking import MaskedLoss, get_mean_weights
from msa_search.models.misa.lstm import SequenceEncoder
from msa_search.models.misa.misa_losses import (
    SIMILARITIES,
    compute_mse,
    compute_orthogonality,
    compute_overlap,
    pair_modalities,
)
from msa_search.models.misa.misa_settings import NO_COMPONENTS, PLAIN_MISA, PRESETS, MisaSettings
from msa_search.models.runtime.streams import run_concurrently
from msa_search.models.settings import Facts, Values
from msa_search.models.variant import Variant

MODALITIES = ("text", "audio", "vision")
Codes = Mapping[str, Tensor]
_TEXT_ONLY_REASON = "the data has no audio or vision"


class Gate(nn.Module):
    def __init__(self, settings: MisaSettings) -> None:
        super().__init__()
        width, self.settings = settings.codes.width, settings.gate
        hidden_width = max(1, width // 2)
        self.mlp = nn.Sequential(
            nn.LayerNorm(2 * width), nn.Linear(2 * width, hidden_width), nn.ReLU(), nn.Linear(hidden_width, width)
        )
        self.norm = nn.LayerNorm(width) if settings.gate.norm else nn.Identity()

    def forward(self, shared: Tensor, private: Tensor, strength: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.mlp(torch.cat([private, shared], dim=1))  # Eq. 7, 8
        alpha = torch.sigmoid((logits - self.settings.bias) / self.settings.temperature)  # Eq. 9
        mixed = alpha * shared + (1 - alpha) * private  # Eq. 10
        return self.norm((1 - strength) * shared + strength * mixed), alpha  # Eq. 11


class MisaGmc(Model):
    title = "MISA-GMC"
    Settings = MisaSettings
    presets = PRESETS
    published_on = ("mosi", "mosei", "sims")
    heat_map = ("Gate: the weight of the shared code", "Dimension of the code")
    supports_cuda_graphs = True
    components: ClassVar[Mapping[str, str]] = {"gate.enabled": "gate", "moco.enabled": "MoCo", "gmc.enabled": "GMC"}
    strength: Tensor

    def __init__(self, settings: MisaSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.settings, width = settings, settings.codes.width
        self.encoder = TextEncoder(setup, settings.text.dropout, settings.text.frozen_layers)
        self.scalers = nn.ModuleDict(
            {
                modality: Standardise(moments) if settings.features.standardize else nn.Identity()
                for modality, moments in setup.features.items()
            }
        )
        self.sequences = nn.ModuleDict(
            {m: SequenceEncoder(moments.width, setup.dtype) for m, moments in setup.features.items()}
        )
        widths = {"text": self.encoder.width} | {m: 4 * moments.width for m, moments in setup.features.items()}
        self.project = nn.ModuleDict(
            {m: nn.Sequential(nn.Linear(size, width), nn.ReLU(), nn.LayerNorm(width)) for m, size in widths.items()}
        )
        self.shared = nn.Linear(width, width)
        self.private = nn.ModuleDict({m: nn.Linear(width, width) for m in MODALITIES})
        self.reconstruct = nn.ModuleDict({m: nn.Linear(width, width) for m in widths})
        self.fusion = nn.TransformerEncoderLayer(
            width,
            settings.fusion.heads,
            settings.fusion.feedforward,
            settings.fusion.dropout,
            batch_first=True,
        )
        feedforward_width = settings.fusion.feedforward
        self.fusion.linear1 = Linear(width, feedforward_width, setup.dtype)
        self.fusion.linear2 = Linear(feedforward_width, width, setup.dtype)
        self.fusion.dropout = Dropout(settings.fusion.dropout)
        dropout_rate = settings.head.dropout
        self.head = nn.Sequential(
            nn.Sequential(nn.LayerNorm(6 * width), nn.Dropout(dropout_rate)) if settings.head.norm else nn.Identity(),
            *(nn.Linear(6 * width, 3 * width), nn.Dropout(dropout_rate), nn.ReLU(), nn.Linear(3 * width, 1)),
        )
        self.gates = nn.ModuleDict({m: Gate(settings) for m in MODALITIES if settings.gate.enabled})
        self.register_buffer("strength", torch.tensor(settings.gate.strength_min))
        self.contrast = Contrast(settings, dict.fromkeys(widths, width))

    def start_epoch(self, epoch: int) -> None:
        gate, epoch_fraction = self.settings.gate, get_epoch_fraction(epoch, self.settings.train.max_epochs)
        self.strength.fill_(gate.strength_min + epoch_fraction * (gate.strength_max - gate.strength_min))
        self.contrast.start_epoch(epoch)

    def forward(self, batch: Batch) -> Output:
        return MisaGmc.forward_each(self, [batch], batch)[0]

    def forward_each(self, batches: Sequence[Batch], joined: Batch) -> list[Output]:
        """Every code is B x d. Only the losses depend on how the clips are split into `batches`."""
        inputs = self.embed(joined)
        shared = dict(zip(inputs, torch.sigmoid(self.shared(torch.stack(list(inputs.values())))), strict=True))  # Eq. 2
        private = {m: torch.sigmoid(self.private[m](embedding)) for m, embedding in inputs.items()}
        gated, alphas = dict(shared), {}
        for modality, gate in self.gates.items():
            gated[modality], alphas[modality] = gate(shared[modality], private[modality], self.strength)
        tokens = torch.stack([code[m] for m in MODALITIES for code in (gated, private)], dim=1)  # Eq. 18
        batch_sizes = [len(batch) for batch in batches]
        predictions = self.head(self.fusion(tokens).flatten(1)).squeeze(1).split(batch_sizes)  # Eq. 19, 20, 22
        if not self.training:
            diagnostics = {m: alphas[m].split(batch_sizes) for m in self.project if m in alphas}
            return [
                Output(prediction, diagnostics={m: values[index] for m, values in diagnostics.items()})
                for index, prediction in enumerate(predictions)
            ]
        reconstructed = {m: layer(shared[m] + private[m]) for m, layer in self.reconstruct.items()}  # Eq. 5
        code_sets = [inputs, shared, private, reconstructed, gated, *([alphas] if alphas else [])]
        stacked = torch.stack([code_set[modality] for code_set in code_sets for modality in self.project])
        stacked = stacked.unflatten(0, (len(code_sets), -1))
        return [
            Output(prediction, self.compute_losses(batch, *codes))
            for batch, prediction, codes in zip(batches, predictions, stacked.split(batch_sizes, dim=2), strict=True)
        ]

    def embed(self, batch: Batch) -> Codes:
        """Each modality's embedding (x in the paper), which is zero for a missing modality."""
        embedders = {m: partial(self._embed_frames, m, batch) for m in self.sequences}
        embedders["text"] = partial(self._embed_text, batch)
        inputs = dict(zip(embedders, run_concurrently(list(embedders.values())), strict=True))
        return {m: inputs[m] if m in inputs else torch.zeros_like(inputs["text"]) for m in MODALITIES}

    def _embed_text(self, batch: Batch) -> Tensor:
        return self.project["text"](batch.text.mean(self.encoder(batch.text)))

    def _embed_frames(self, modality: str, batch: Batch) -> Tensor:
        frames = batch.features[modality]
        values, lengths = frames.values, frames.lengths
        if self.settings.features.cut_to_text:
            values, lengths = values[:, : batch.text.mask.shape[1]], lengths.minimum(batch.text.mask.sum(1))
        states = self.sequences[modality](self.scalers[modality](values), lengths, frames.host_lengths)
        return self.project[modality](states) * (lengths > 0)[:, None]

    def compute_losses(
        self,
        batch: Batch,
        inputs: Tensor,
        shared: Tensor,
        private: Tensor,
        reconstructed: Tensor,
        gated: Tensor,
        alphas: Tensor | None = None,
    ) -> dict[str, Loss]:
        """Every code is M x B x d, for the model's M modalities. A clip is masked out of its missing modalities."""
        settings, mask = self.settings, batch.get_modality_mask(list(self.project))
        pair_mask = torch.logical_and(*pair_modalities(mask))
        if settings.diff.kind == "overlap":
            diff = compute_overlap(shared, private, mask)
        else:
            first, second = pair_modalities(private)
            diff = compute_orthogonality(*map(torch.cat, ([private, first], [shared, second], [mask, pair_mask])))
        losses = {
            "diff": Loss(diff, settings.diff.weight),
            "recon": Loss(compute_mse(reconstructed, inputs, mask), settings.recon.weight),
        }
        if len(pair_mask):
            sim = SIMILARITIES[settings.sim.kind](*pair_modalities(shared), pair_mask)
            losses["sim"] = MaskedLoss(sim, settings.sim.weight, pair_mask.any())
        if alphas is not None:
            uncertainty = ((alphas * (1 - alphas)).mean(-1) * get_mean_weights(mask)).sum()  # Eq. 12
            losses["gate"] = Loss(uncertainty, settings.gate.weight)
        return losses | self.contrast(dict(zip(self.project, gated, strict=True)), batch)

    @classmethod
    def variants(cls, facts: Facts) -> list[Variant]:
        gate, moco, gmc = ({name: True} for name in NO_COMPONENTS)
        component_combinations = {
            "No gate, MoCo or GMC": {},
            "Gate": gate,
            "MoCo": moco,
            "MoCo + gate": moco | gate,
        }
        # Every variant keeps the winner's other settings. A subclass overrides code, so its variant is not named MISA.
        misa_title = "MISA" if cls is MisaGmc else f"{cls.title} on plain MISA"
        skip_reason = "" if _get_modality_subsets(facts) else _TEXT_ONLY_REASON
        return [
            Variant("Components", misa_title, PLAIN_MISA),
            *(
                Variant("Components", name, {**NO_COMPONENTS, **changes})
                for name, changes in component_combinations.items()
            ),
            Variant("Components", "MoCo + gate + GMC", moco | gate | gmc, skip_reason=skip_reason),
            *_get_modality_variants(misa_title, PLAIN_MISA, facts),
            *_get_modality_variants(cls.title, {}, facts),
        ]


class Misa(MisaGmc):
    title = "MISA"
    published_on = MisaGmc.published_on
    supports_cuda_graphs = True
    presets: ClassVar[Mapping[str, Values]] = {name: {**values, **PLAIN_MISA} for name, values in PRESETS.items()}

    @classmethod
    def variants(cls, facts: Facts) -> list[Variant]:
        return _get_modality_variants(cls.title, {}, facts)


def _get_modality_variants(title: str, changes: Values, facts: Facts) -> list[Variant]:
    table, subsets = "Missing modalities", _get_modality_subsets(facts)
    variants = [Variant(table, f"{title}, {name}", {**changes, **subset}) for name, subset in subsets.items()]
    return variants or [Variant(table, table, {}, skip_reason=_TEXT_ONLY_REASON)]


def _get_modality_subsets(facts: Facts) -> dict[str, Values]:
    """Every subset of the data's modalities that includes text. Empty if text is the only modality."""
    available = [m for m in ("audio", "vision") if m in facts.modalities]
    subsets = [
        subset for size in range(len(available), -1, -1) for subset in combinations(available, size) if available
    ]
    return {
        "+".join(["T", *(m[0].upper() for m in subset)]): {f"features.{m}": m in subset for m in available}
        for subset in subsets
    }
