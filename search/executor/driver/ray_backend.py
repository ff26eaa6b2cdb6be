"""The Ray of one session: a private one on this machine, or the cluster at --address."""

from contextlib import ExitStack

from msa_search.search.config.options import SearchOptions
from msa_search.search.executor.driver.dispatcher import Dispatcher, wait_for_cluster
from msa_search.search.executor.driver.host_client import HostClient, check_address, start_ray_host
from msa_search.search.executor.driver.placement import Placement
from msa_search.search.executor.driver.resources import create_local_placement
from msa_search.search.resolver import ResolvedConfig


class RayBackend:
    def __init__(self, options: SearchOptions, resolved: ResolvedConfig) -> None:
        """Validates the options against the hardware or the address, and starts nothing."""
        if options.address:
            check_address(options.address)
        self._options, self._exit_stack = options, ExitStack()
        self._placement = None if options.address else create_local_placement(options, resolved)
        self._host: HostClient | None = None

    def start_private_ray(self) -> None:
        """Does nothing for a cluster, or if Ray has started."""
        if self._placement and self._host is None:
            host_context = start_ray_host(None, self._placement.max_slots, self._placement.prestarted_workers)
            self._host = self._exit_stack.enter_context(host_context)

    def get_placement(self) -> Placement:
        """For a cluster, the first call joins it."""
        if self._placement is None:
            options = self._options
            self._host = self._exit_stack.enter_context(start_ray_host(options.address))
            nodes = wait_for_cluster(self._host, str(options.address))
            self._placement = Placement(options.workers, options.gpus_per_trial).configure_for_cluster(nodes)
        return self._placement

    def serve(self, dispatcher: Dispatcher) -> None:
        """Run all jobs, starting Ray only if there is one. No worker is alive afterwards."""
        with self._exit_stack:
            if dispatcher.should_continue():
                self.start_private_ray()
                assert self._host is not None
                dispatcher.serve(self._host)

    def close(self) -> None:
        self._exit_stack.close()
