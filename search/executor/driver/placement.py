"""Computes the number of concurrent trials, and the resources of each.

A slot is the index of one running trial. On a private Ray each slot is a Ray resource, so its worker process is
reused across trials, and the driver rather than Ray decides which GPU a trial gets.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from msa_search.data.errors import InputError
from msa_search.data.formatting import format_count
from msa_search.search.executor.driver.gpu_sharing import MAX_TRIALS_PER_GPU, GpuSharing
from msa_search.search.executor.driver.hardware import Machine
from msa_search.search.executor.protocol import MAX_SLOTS, Node, get_build_id, get_slot_resource

_CORES_PER_CLUSTER_TRIAL = 2  # a node's memory is unknown, and one trial per core could exhaust it
_MAX_CPU_TRIALS = 8  # on one machine, by default; beyond this the sampler has too few results to learn from
_PRESTARTED_WORKERS_PER_GPU = 3


class Placement:
    """The budget never changes `threads`, since the last digits of a CPU's scores depend on it."""

    def __init__(self, worker_count: int | None, gpus_per_trial: float | None) -> None:
        self.worker_count, self.gpus_per_trial = worker_count, gpus_per_trial
        self.nodes: Sequence[Node] = ()
        self.is_private, self.hardware, self.uses_gpus = False, "", False
        self.sharing = GpuSharing()
        self.sampler_limit = MAX_SLOTS  # on concurrent trials, unless an option sets their number
        self._gpu_ids: Sequence[str] = ()
        self._host_limit = MAX_SLOTS  # on trials, from this machine's memory and cores

    def configure_for_machine(self, machine: Machine, cpu_trial_bytes: int, gpu_trial_bytes: int) -> Placement:
        """`cpu_trial_bytes` and `gpu_trial_bytes` are the host memory that one trial requires."""
        self.is_private, self.hardware, self._gpu_ids = True, machine.description, machine.gpu_ids
        self._set_initial_nodes([Node("", "this machine", machine.cores, len(machine.gpu_ids), get_build_id())])
        memory_limit = int(0.8 * machine.memory / (gpu_trial_bytes if self.uses_gpus else cpu_trial_bytes))
        # Every trial gets the same number of cores, and few cores stay idle.
        core_limit = machine.cores // math.ceil(machine.cores / _MAX_CPU_TRIALS)
        self._host_limit = max(1, memory_limit if self.uses_gpus else min(core_limit, memory_limit))
        if self.worker_count and self.slots < self.worker_count:
            raise InputError(
                f"--workers {self.worker_count} with --gpus-per-trial {self.gpus_per_trial:g} needs more than the "
                f"{format_count(len(machine.gpu_ids), 'GPU')} here; lower one of them"
            )
        return self

    def configure_for_cluster(self, nodes: Sequence[Node]) -> Placement:
        self._set_initial_nodes(nodes)
        usable_nodes = self._get_usable_nodes()
        if not usable_nodes:
            raise InputError("no node of the cluster has CPUs; start a worker node with `ray start` first")
        core_count, gpu_count = sum(node.cpus for node in usable_nodes), sum(node.gpus for node in usable_nodes)
        self.hardware = f"a cluster of {format_count(core_count, 'core')}"
        if self.uses_gpus:
            self.hardware += f" and {format_count(gpu_count, 'GPU')}"
        return self

    def _set_initial_nodes(self, nodes: Sequence[Node]) -> None:
        self.nodes, has_gpus = nodes, any(node.gpus and node.cpus for node in nodes)
        if self.gpus_per_trial and not has_gpus:
            location = "this machine" if self.is_private else "the cluster"
            raise InputError(
                f"--gpus-per-trial is {self.gpus_per_trial:g}, and {location} has no GPU; "
                "omit the option to train on CPUs"
            )
        self.uses_gpus = has_gpus and self.gpus_per_trial != 0

    def _get_usable_nodes(self) -> list[Node]:
        return [node for node in self.nodes if node.cpus and (node.gpus or not self.uses_gpus)]

    @property
    def _is_automatic(self) -> bool:
        return not (self.worker_count or self.gpus_per_trial)

    @property
    def trials_per_gpu(self) -> int:
        """By default it is the same on every GPU, so Ray cannot pack a cluster's trials onto a few of them."""
        nodes = self._get_usable_nodes()
        if self.gpus_per_trial:
            return int(1 / self.gpus_per_trial + 1e-6)
        if not self.uses_gpus or not nodes:
            return 1
        gpu_count = sum(node.gpus for node in nodes)
        if self.worker_count:
            return math.ceil(self.worker_count / gpu_count)
        total_limit = min(self._host_limit, self.sampler_limit) // gpu_count
        return max(1, min(self.sharing.trials_per_gpu, total_limit, *(node.cpus // node.gpus for node in nodes)))

    @property
    def threads(self) -> int:
        nodes = self._get_usable_nodes()
        if self.uses_gpus:
            return max(1, min((node.cpus // (node.gpus * self.trials_per_gpu) for node in nodes), default=1))
        core_count = sum(node.cpus for node in nodes)
        if self.is_private:
            return max(1, core_count // (self.worker_count or self._host_limit))
        cores_per_trial = core_count // self.worker_count if self.worker_count else _CORES_PER_CLUSTER_TRIAL
        return max(1, min([cores_per_trial, *(node.cpus for node in nodes)]))

    @property
    def slots(self) -> int:
        def count_slots(node: Node) -> int:
            cpu_limit = MAX_SLOTS if self.is_private else node.cpus // self.threads
            return min(cpu_limit, node.gpus * self.trials_per_gpu) if self.uses_gpus else cpu_limit

        default_limit = min(self._host_limit, self.sampler_limit) if self._is_automatic else MAX_SLOTS
        return min(sum(map(count_slots, self._get_usable_nodes())), self.worker_count or default_limit)

    @property
    def max_slots(self) -> int:
        """The upper bound of `slots` on a private Ray."""
        if self.uses_gpus and self._is_automatic:
            return min(MAX_TRIALS_PER_GPU * len(self._gpu_ids), self._host_limit)
        return self.slots

    @property
    def prestarted_workers(self) -> int:
        expected_count = (
            _PRESTARTED_WORKERS_PER_GPU * len(self._gpu_ids) if self.uses_gpus and self._is_automatic else 0
        )
        return min(max(self.slots, expected_count), self.max_slots, self.nodes[0].cpus)

    @property
    def has_shared_memory(self) -> bool:
        """Whether concurrent trials share the memory of a GPU, or on CPUs that of a node."""
        return self.trials_per_gpu > 1 if self.uses_gpus else self.slots > len(self._get_usable_nodes())

    def get_gpu_id(self, slot: int) -> str | None:
        """The slot's entry of CUDA_VISIBLE_DEVICES. None on CPUs, and on a cluster, where Ray assigns the GPU."""
        return self._gpu_ids[slot % len(self._gpu_ids)] if self.uses_gpus and self.is_private else None

    def choose_slot(self, occupied_slots: Collection[int]) -> int | None:
        """A free slot on the GPU that has the fewest trials, or None if all are occupied."""
        trial_counts = Counter(map(self.get_gpu_id, occupied_slots))
        free_slots = [slot for slot in range(self.slots) if slot not in occupied_slots]
        return min(free_slots, key=lambda slot: trial_counts[self.get_gpu_id(slot)], default=None)

    def get_claimed_slots(self, slot: int, exclusive: bool) -> list[int]:
        if not (exclusive and self.is_private):
            return [slot]
        return [
            other_slot for other_slot in range(self.max_slots) if self.get_gpu_id(other_slot) == self.get_gpu_id(slot)
        ]

    def get_resources(self, slot: int, exclusive: bool) -> dict[str, float]:
        """Ray's request for one trial. An `exclusive` one gets a whole GPU, or a whole machine."""
        if self.is_private:
            return dict.fromkeys(map(get_slot_resource, self.get_claimed_slots(slot, exclusive)), 1)
        if self.uses_gpus:
            fraction = 1 if exclusive else math.floor(1e4 / self.trials_per_gpu) / 1e4  # Ray's resolution is 1e-4
            return {"GPU": fraction, "CPU": self.threads}
        return {"CPU": max((node.cpus for node in self._get_usable_nodes()), default=1) if exclusive else self.threads}
