import pytest

from msa_search.data.errors import InputError
from msa_search.models.runtime.gpu_monitor import GpuUsage
from msa_search.search.executor.driver import hardware
from msa_search.search.executor.driver.hardware import Machine, detect_machine
from msa_search.search.executor.driver.placement import Placement
from msa_search.search.executor.protocol import Node

GB = 10**9


def make_placement(cores=16, gpu_count=0, memory=128 * GB, workers=None, gpus_per_trial=None):
    machine = Machine(cores, memory, [f"GPU-{index}" for index in range(gpu_count)], "")
    return Placement(workers, gpus_per_trial).configure_for_machine(
        machine, cpu_trial_bytes=4 * GB, gpu_trial_bytes=3 * GB
    )


def record_gpu_usage(placement, utilization, peak_memory=4 * GB, available_memory=80 * GB):
    """Record the same usage twice for every slot, which is enough samples to update `trials_per_gpu`."""
    usage = GpuUsage(peak_memory, available_memory, utilization, 2)
    slot_count, trials_per_gpu = placement.slots, placement.trials_per_gpu
    placement.sharing.record_memory(usage, is_only_trial=trials_per_gpu == 1)
    for slot in [*range(slot_count)] * 2:
        placement.sharing.record_utilization(usage, slot, slot_count, trials_per_gpu)
    return placement


def test_cpus_are_divided_among_workers():
    placements = [
        make_placement(2),
        make_placement(12),
        make_placement(64),
        make_placement(16, memory=16 * GB),
        make_placement(16, workers=3),
        make_placement(2, workers=32),
    ]
    assert [(p.slots, p.threads) for p in placements] == [(2, 1), (6, 2), (8, 8), (3, 5), (3, 5), (32, 1)]


@pytest.mark.parametrize(
    ("utilization", "available_memory", "host_memory", "expected"),
    [(0.95, 80, 128, 1), (0.6, 80, 128, 2), (0.2, 80, 128, 5), (0.01, 80, 128, 6), (0.2, 16, 128, 3), (0.2, 80, 16, 2)],
)
def test_trials_per_gpu_depends_on_utilization_gpu_memory_and_host_memory(
    utilization, available_memory, host_memory, expected
):
    placement = make_placement(gpu_count=2, memory=host_memory * GB)
    assert placement.slots == 2
    assert record_gpu_usage(placement, utilization, available_memory=available_memory * GB).slots == 2 * expected


def test_out_of_memory_reduces_trials_per_gpu():
    placement = record_gpu_usage(make_placement(gpu_count=2), utilization=0.25)
    for _ in range(3):  # concurrent failures at the same trials_per_gpu count once
        placement.sharing.record_out_of_memory(trials_per_gpu=4)
    assert placement.slots == 6


def test_trials_are_balanced_across_gpus_and_exclusive_trial_reserves_all_gpu_slots():
    placement = make_placement(gpu_count=2, workers=4)
    assert [placement.choose_slot(occupied) for occupied in ([], [0], [2], [1, 3], range(4))] == [0, 1, 1, 0, None]
    assert [placement.get_gpu_id(slot) for slot in range(4)] == ["GPU-0", "GPU-1", "GPU-0", "GPU-1"]
    assert list(placement.get_resources(1, exclusive=True)) == ["msa_search_slot_1", "msa_search_slot_3"]


def test_sampler_limit_applies_unless_concurrency_is_explicit():
    placements = [
        make_placement(64, gpu_count=8),
        make_placement(64, gpu_count=8, workers=20),
        make_placement(64, gpu_count=8, gpus_per_trial=0.25),
    ]
    for placement in placements:
        record_gpu_usage(placement, utilization=0.2).sampler_limit = 16
    assert [placement.slots for placement in placements] == [16, 20, 32]


def test_options_override_measured_usage():
    placements = [
        make_placement(gpu_count=2, workers=5),
        make_placement(gpu_count=2, gpus_per_trial=0.5),
        make_placement(gpu_count=4, workers=2),
        make_placement(gpu_count=2, gpus_per_trial=0),
    ]
    assert [(record_gpu_usage(p, 0.1).slots, p.get_gpu_id(1)) for p in placements] == [
        (5, "GPU-1"),
        (4, "GPU-1"),
        (2, "GPU-1"),
        (8, None),
    ]


def test_unsatisfiable_gpu_request_is_rejected():
    with pytest.raises(InputError, match="needs more than the 2 GPUs"):
        make_placement(gpu_count=2, workers=3, gpus_per_trial=1)
    with pytest.raises(InputError, match="the cluster has no GPU"):
        Placement(None, 0.5).configure_for_cluster([Node("a", "a", 8, 0, "")])


def test_cluster_slot_count_tracks_nodes():
    head_node, small_node, large_node = Node("h", "h", 0, 0, ""), Node("a", "a", 4, 0, ""), Node("b", "b", 9, 0, "")
    placement = Placement(None, None).configure_for_cluster([head_node, small_node])
    assert (placement.slots, placement.get_resources(0, exclusive=False)) == (2, {"CPU": 2})
    placement.nodes = [head_node, small_node, large_node]
    assert placement.slots == 6
    gpu_placement = Placement(None, None).configure_for_cluster([large_node, Node("g", "g", 8, 2, "")])
    assert gpu_placement.get_resources(0, exclusive=False) == {"GPU": 1, "CPU": 4}


def test_thread_count_is_limited_by_remaining_nodes():
    placement = Placement(2, None).configure_for_cluster([Node("a", "a", 32, 0, "")])
    assert placement.get_resources(0, exclusive=False) == {"CPU": 16}
    placement.nodes = [Node("b", "b", 8, 0, "")]
    assert (placement.slots, placement.get_resources(0, exclusive=False)) == (2, {"CPU": 4})


def test_slurm_allocation_limits_cores_and_memory(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "500")
    machine = detect_machine(use_gpus=False)
    assert (machine.cores, machine.memory) == (1, 500 * 2**20)


def test_gpu_unavailable_to_torch_is_reported(monkeypatch):
    monkeypatch.setattr(hardware, "_has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(hardware.torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="--gpus-per-trial 0"):
        detect_machine()
    assert detect_machine(use_gpus=False).gpu_ids == []


@pytest.fixture
def fake_cuda(monkeypatch):
    def patch_cuda(visible_devices, device_count, capability=(8, 0)):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
        return_values = {
            "is_available": True,
            "device_count": device_count,
            "get_device_capability": capability,
            "get_device_name": "Tesla V100",
            "get_arch_list": ["sm_75", "sm_90a", "sm_120", "compute_120"],
        }
        for name, value in return_values.items():
            monkeypatch.setattr(hardware.torch.cuda, name, lambda *args, value=value: value)

    return patch_cuda


@pytest.mark.parametrize(
    ("visible_devices", "device_count", "expected"),
    [("3, 1", 2, ["3", "1"]), ("MIG-a1,MIG-b2", 1, ["MIG-a1", "MIG-b2"]), ("GPU-c3,-1,0", 1, ["GPU-c3"])],
)
def test_visible_device_ids_are_preserved(fake_cuda, visible_devices, device_count, expected):
    fake_cuda(visible_devices, device_count)
    assert detect_machine().gpu_ids == expected


def test_unsupported_compute_capability_is_rejected_with_remedy(fake_cuda):
    fake_cuda("0", 1, capability=(7, 0))
    with pytest.raises(InputError, match=r"Tesla V100 of compute capability 7.0.*whl/cu126"):
        detect_machine()
