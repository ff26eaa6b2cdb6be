"""The cluster at --address: node discovery, and file transfer between its nodes and the driver."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from msa_search.search.executor.protocol import Node

_FILE_SERVER_NAME = "msa-search-file-server"  # actor names are scoped to a Ray job
_CHUNK_BYTES = 16 * 2**20
_INITIAL_PROBE_TIMEOUT = 60  # seconds


class _FileServer:
    """Runs on the driver's node."""

    def list_file_sizes(self, directory: Path) -> dict[str, int]:
        return {path.name: path.stat().st_size for path in directory.iterdir()}

    def read_chunk(self, path: Path, offset: int) -> bytes:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(_CHUNK_BYTES)

    def append_chunk(self, path: Path, chunk: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(chunk)
            file.flush()
            os.fsync(file.fileno())


class RemoteFiles:
    """A worker's client of `_FileServer`."""

    def download(self, source: Path, target: Path) -> None:
        file_server = ray.get_actor(_FILE_SERVER_NAME)
        target.mkdir()
        sizes: Any = ray.get(file_server.list_file_sizes.remote(source))
        for name, size in sizes.items():
            with (target / name).open("wb") as file:
                for offset in range(0, size, _CHUNK_BYTES):
                    file.write(ray.get(file_server.read_chunk.remote(source / name, offset)))

    def upload(self, source: Path, target: Path) -> None:
        file_server = ray.get_actor(_FILE_SERVER_NAME)
        for path in filter(Path.is_file, source.rglob("*")):
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    ray.get(file_server.append_chunk.remote(target / path.relative_to(source), chunk))


def _build_probe() -> Callable[[], str]:
    def probe_build_id() -> str:  # nested, so that it is pickled by value and runs on a node without the package
        try:
            from msa_search.search.executor.protocol import get_build_id
        except ImportError:
            return "none"
        return get_build_id()

    return probe_build_id


def _get_affinity_options(node_id: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


class Cluster:
    def __init__(self) -> None:
        affinity_options = _get_affinity_options(ray.get_runtime_context().get_node_id())
        self._file_server = (
            ray.remote(_FileServer)
            .options(name=_FILE_SERVER_NAME, max_restarts=-1, max_concurrency=4, **affinity_options)
            .remote()
        )
        self._probe = ray.remote(_build_probe())
        self._pending_probes: dict[str, Any] = {}
        self._build_ids: dict[str, str] = {}
        self.poll_nodes()
        ray.wait(
            list(self._pending_probes.values()), num_returns=len(self._pending_probes), timeout=_INITIAL_PROBE_TIMEOUT
        )

    def poll_nodes(self) -> list[Node]:
        """Probe new nodes for their build ID, and return the live nodes whose build ID is known."""
        live_nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        for node_id in live_nodes.keys() - self._build_ids.keys():
            if node_id not in self._pending_probes:
                self._pending_probes[node_id] = self._probe.options(**_get_affinity_options(node_id)).remote()
            elif ray.wait([self._pending_probes[node_id]], timeout=0)[0]:
                with suppress(ray.exceptions.RayError):  # the next call retries, if the node is still alive
                    self._build_ids[node_id] = ray.get(self._pending_probes.pop(node_id))
        return [
            Node(
                node_id,
                f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})",
                int(node["Resources"].get("CPU", 0)),
                int(node["Resources"].get("GPU", 0)),
                self._build_ids[node_id],
            )
            for node_id, node in live_nodes.items()
            if node_id in self._build_ids
        ]
