"""Estimates the memory and disk space that a search requires."""

from dataclasses import dataclass

from msa_search.search.config.options import SearchOptions
from msa_search.search.executor.driver.hardware import detect_machine
from msa_search.search.executor.driver.placement import Placement
from msa_search.search.resolver import ResolvedConfig

_GPU_PROCESS_BYTES = 2 * 2**30  # torch with its CUDA libraries loaded


@dataclass(frozen=True)
class ResourceEstimate:
    """Estimated from the size of the text encoder."""

    encoder_bytes: int
    weights_bytes: int
    checkpoint_bytes: int
    cpu_trial_bytes: int
    gpu_trial_bytes: int  # of host memory


def estimate_resources(resolved: ResolvedConfig) -> ResourceEstimate:
    config, non_encoder_bytes = resolved.config, 4 * 5_000_000
    encoder_sizes = [4 * architecture.parameters for architecture in resolved.architectures.values()]
    is_encoder_frozen = "train.encoder_lr" in resolved.conditional_space.build_settings({}).switched_off(config.facts)
    trainable_bytes = non_encoder_bytes + (0 if is_encoder_frozen else max(encoder_sizes))
    # A checkpoint has the weights, Adam's two moments and, in confirmation, the best weights.
    average_bytes = trainable_bytes if config.baseline["train.ema"] or "train.ema" in config.space else 0
    return ResourceEstimate(
        sum(encoder_sizes),
        max(encoder_sizes) + non_encoder_bytes,
        4 * trainable_bytes + average_bytes,
        2**30 + max(encoder_sizes) + 7 * trainable_bytes + average_bytes,
        _GPU_PROCESS_BYTES + 2 * max(encoder_sizes),
    )


def create_local_placement(options: SearchOptions, resolved: ResolvedConfig) -> Placement:
    machine = detect_machine(use_gpus=options.allows_gpus)
    estimate, placement = estimate_resources(resolved), Placement(options.workers, options.gpus_per_trial)
    return placement.configure_for_machine(machine, estimate.cpu_trial_bytes, estimate.gpu_trial_bytes)
