"""Handles the Ray host's messages: allocates resources to the coordinator's jobs, and monitors their workers."""

import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from msa_search.data.errors import InputError
from msa_search.data.formatting import format_count, format_duration
from msa_search.models.runtime.gpu_monitor import GpuUsage
from msa_search.search.exceptions import SearchFailed
from msa_search.search.executor.driver.active_jobs import ActiveJob, Allocation
from msa_search.search.executor.driver.coordinator import Coordinator
from msa_search.search.executor.driver.host_client import HostClient
from msa_search.search.executor.driver.placement import Placement
from msa_search.search.executor.driver.retry_policy import RetryAction, choose_retry_action
from msa_search.search.executor.messages import EpochDone, EpochProgress, JobFailure
from msa_search.search.executor.protocol import (
    MAX_SLOTS,
    HostError,
    HostMessage,
    JobCancelled,
    JobRequest,
    JobUpdate,
    NextJob,
    Node,
    Poll,
    WorkerLost,
    get_build_id,
)
from msa_search.search.storage.records import OUT_OF_MEMORY_PREFIX, FailureKind

SessionPoller = Callable[[], bool]  # called several times a second; False stops the search

# All timeouts are in seconds.
HANG_TIMEOUT = 600.0
PENDING_TIMEOUT = 30.0  # after which a request whose resources are out of date is cancelled
_HANG_FACTOR = 10  # times the longest interval between two reports of a worker
_SUSPEND_THRESHOLD = 30.0  # a longer iteration of the `serve` loop means that the driver was suspended
_JOIN_TIMEOUT = 120.0
_SIGNAL_TIMEOUT = 3.0  # a scheduler's signal can reach Ray's processes before it reaches the driver


def wait_for_cluster(host: HostClient, address: str) -> list[Node]:
    message = host.receive(_JOIN_TIMEOUT) or HostError(f"no response within {format_duration(_JOIN_TIMEOUT)}")
    if isinstance(message, HostError):
        raise InputError(
            f"--address {address}: cannot join that cluster ({message.reason}); run msa-search on one of its nodes, "
            "with its token in RAY_AUTH_TOKEN or ~/.ray/auth_token"
        )
    assert isinstance(message, Poll) and message.nodes is not None
    if errors := _find_build_mismatches(message.nodes):
        raise InputError(*errors)
    host.reply([])
    return message.nodes


def _find_build_mismatches(nodes: Sequence[Node]) -> list[str]:
    return [
        f"the node {node.name} has msa-search {node.build}, and this driver has {get_build_id()}; "
        "install the same one there, or remove the node from the cluster"
        for node in nodes
        if node.build != get_build_id()
    ]


class Dispatcher:
    def __init__(self, coordinator: Coordinator, placement: Placement, poll_session: SessionPoller) -> None:
        self._coordinator, self._placement, self._poll_session = coordinator, placement, poll_session
        self._active_jobs = coordinator.active_jobs
        self._is_queue_blocked = False  # `start_next_job` last returned None, and no job has ended since
        self._max_report_interval = 0.0
        self._lost_worker_nodes: dict[str, list[str]] = defaultdict(list)  # by job name
        self._exclusive_jobs: set[str] = set()

    def should_continue(self) -> bool:
        return self._poll_session() and bool(self._active_jobs or self._coordinator.start_next_job())

    def serve(self, host: HostClient) -> None:
        previous_time = time.monotonic()
        while self.should_continue():
            message = host.receive(0.1)
            if (elapsed := time.monotonic() - previous_time) > _SUSPEND_THRESHOLD:
                for allocation in self._get_allocations().values():
                    allocation.last_update_time += elapsed
            previous_time = time.monotonic()
            if isinstance(message, HostError):
                if self._wait_for_stop_signal():
                    return
                raise SearchFailed(f"Ray stopped, as {message.reason}; no finished trial was lost, so resume")
            # Checked again, since a worker killed by the signal that stops the driver has not failed.
            if message is not None and self._poll_session():
                host.reply(self._handle_message(message))

    def _wait_for_stop_signal(self) -> bool:
        deadline = time.monotonic() + _SIGNAL_TIMEOUT
        while (is_running := self._poll_session()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return not is_running

    def _get_allocations(self) -> dict[str, Allocation]:
        return {
            job_name: active_job.allocation
            for job_name, active_job in self._active_jobs.items()
            if active_job.allocation
        }

    def _handle_message(self, message: HostMessage) -> object:
        if isinstance(message, Poll):
            self._update_placement(message.nodes)
            return [
                job_name
                for job_name, allocation in self._get_allocations().items()
                if self._should_cancel(job_name, allocation)
            ]
        if isinstance(message, NextJob):
            return self._create_request()
        if (
            isinstance(message, HostError)
            or not (active_job := self._active_jobs.get(message.job))
            or not active_job.allocation
        ):
            return None
        match message:
            case JobUpdate(_, node, report):
                self._on_job_update(active_job, active_job.allocation, node, report)
            case WorkerLost(_, cause):
                self._on_worker_lost(active_job, active_job.allocation, cause)
            case JobCancelled():
                self._coordinator.requeue_job(
                    active_job.job, "requested resources that are unavailable, and is queued again"
                )
        is_active = message.job in self._active_jobs
        self._is_queue_blocked &= is_active
        return is_active

    def _update_placement(self, nodes: list[Node] | None) -> None:
        placement = self._placement
        placement.sampler_limit = self._coordinator.get_concurrency_limit() or MAX_SLOTS
        if nodes is not None and set(nodes) != (previous_nodes := set(placement.nodes)):
            if errors := _find_build_mismatches(nodes):
                raise SearchFailed(f"{errors[0]}, and resume")
            placement.nodes = nodes
            capacity = format_count(placement.slots, "trial")
            changes = {"joined": set(nodes) - previous_nodes, "left": previous_nodes - set(nodes)}
            for event, changed_nodes in changes.items():
                for node in changed_nodes:
                    self._coordinator.listener.on_notice(f"The node {node.name} {event}; {capacity} can run at once.")
        self._coordinator.record_layout(max(1, placement.slots), placement.threads)

    def _should_cancel(self, job_name: str, allocation: Allocation) -> bool:
        elapsed = time.monotonic() - allocation.last_update_time
        if not allocation.has_started:
            return elapsed > PENDING_TIMEOUT and allocation.resources != self._get_resources(job_name, allocation.slot)
        allocation.is_hung |= elapsed > max(HANG_TIMEOUT, _HANG_FACTOR * self._max_report_interval)
        return allocation.is_hung

    def _create_request(self) -> JobRequest | None:
        placement = self._placement
        if (slot := self._find_free_slot()) is None:
            return None
        active_job = next((job for job in self._active_jobs.values() if job.allocation is None), None)
        if active_job is None and not self._is_queue_blocked:
            active_job = self._coordinator.start_next_job()
            self._is_queue_blocked = active_job is None
        if active_job is None:
            return None
        job_name = active_job.job.name
        resources = self._get_resources(job_name, slot)
        active_job.allocation = Allocation(slot, resources, placement.trials_per_gpu, self._shares_memory(job_name))
        assignment = replace(
            active_job.assignment,
            thread_count=placement.threads,
            gpu=placement.uses_gpus,
            gpu_id=placement.get_gpu_id(slot),
        )
        return JobRequest(job_name, pickle.dumps(assignment), resources)

    def _find_free_slot(self) -> int | None:
        allocations, placement = self._get_allocations(), self._placement
        # While an exclusive job waits, no other job may take the resources that are released.
        if any(
            job_name in self._exclusive_jobs and not allocation.has_started
            for job_name, allocation in allocations.items()
        ):
            return None
        if len(allocations) >= placement.slots:  # also when `slots` has decreased
            return None
        return placement.choose_slot(
            {
                slot
                for job_name, allocation in allocations.items()
                for slot in placement.get_claimed_slots(allocation.slot, exclusive=job_name in self._exclusive_jobs)
            }
        )

    def _get_resources(self, job_name: str, slot: int) -> dict[str, float]:
        return self._placement.get_resources(slot, exclusive=job_name in self._exclusive_jobs)

    def _shares_memory(self, job_name: str) -> bool:
        return self._placement.has_shared_memory and job_name not in self._exclusive_jobs

    def _on_job_update(
        self, active_job: ActiveJob, allocation: Allocation, node: str, pickled_report: bytes | None
    ) -> None:
        now = time.monotonic()
        if allocation.has_started and not allocation.is_hung:
            self._max_report_interval = max(self._max_report_interval, now - allocation.last_update_time)
        allocation.last_update_time, allocation.has_started, allocation.node = now, True, node
        if pickled_report is None:
            return
        # Other trials can be allocated to the same GPU after this one has started.
        allocation.shares_memory |= self._shares_memory(active_job.job.name)
        allocation.trials_per_gpu = max(allocation.trials_per_gpu, self._placement.trials_per_gpu)
        report = pickle.loads(pickled_report)
        if isinstance(report, JobFailure):
            self._on_failure(active_job, allocation, report)
            return
        if isinstance(report, EpochProgress | EpochDone) and report.gpu_usage:
            self._record_gpu_usage(allocation, report.gpu_usage)
        self._coordinator.handle_report(active_job, report)

    def _record_gpu_usage(self, allocation: Allocation, usage: GpuUsage) -> None:
        placement = self._placement
        placement.sharing.record_memory(usage, is_only_trial=not allocation.shares_memory)
        if len(self._get_allocations()) >= placement.slots:
            placement.sharing.record_utilization(usage, allocation.slot, placement.slots, placement.trials_per_gpu)

    def _on_worker_lost(self, active_job: ActiveJob, allocation: Allocation, cause: str) -> None:
        """`cause` is the text of Ray's error, since Tune does not expose the exception."""
        self._lost_worker_nodes[active_job.job.name].append(allocation.node)
        kind, reason = FailureKind.WORKER_DIED, "its worker died"
        if allocation.is_hung:
            kind, reason = FailureKind.WORKER_HUNG, f"its worker hung for over {format_duration(HANG_TIMEOUT)}"
        elif "running low on memory" in cause:
            kind, reason = FailureKind.WORKER_OUT_OF_MEMORY, f"{OUT_OF_MEMORY_PREFIX}: Ray killed its worker"
        elif "creation task" in cause:
            kind = FailureKind.WORKER_START_FAILED
            reason = f"its worker could not start ({cause.strip().splitlines()[-1][:200]})"
        self._on_failure(active_job, allocation, JobFailure(kind, reason, cause))

    def _count_lost_workers(self, job_name: str) -> int:
        """Workers of a lost node do not count. The node's loss can be reported after theirs."""
        live_nodes = {"", *(node.id for node in self._placement.nodes)}
        return sum(self._placement.is_private or node in live_nodes for node in self._lost_worker_nodes[job_name])

    def _on_failure(self, active_job: ActiveJob, allocation: Allocation, failure: JobFailure) -> None:
        job, kind, coordinator = active_job.job, failure.kind, self._coordinator
        action = choose_retry_action(
            kind, allocation.shares_memory, job.crash_count, self._count_lost_workers(job.name)
        )
        if action is RetryAction.FAIL:
            coordinator.fail_job(job, failure)
            return
        if action is RetryAction.RETRY_EXCLUSIVE:
            self._exclusive_jobs.add(job.name)
        if action is RetryAction.RETRY_EXCLUSIVE and kind.is_out_of_memory:
            self._placement.sharing.record_out_of_memory(allocation.trials_per_gpu)
            coordinator.requeue_job(job, "ran out of memory shared with other trials, and will run exclusively")
        elif kind.is_worker_loss:
            coordinator.requeue_job(job, f"will be tried again, as {failure.reason}")
        else:
            coordinator.record_error(job, failure)
            coordinator.requeue_job(job, f"crashed, and will be tried again: {failure.reason}")
