"""The actor that Tune reuses across trials."""

import gc
import os
import pickle
import pkgutil
from collections.abc import Generator
from typing import Any

import ray
from ray import tune

from msa_search.search.executor.host.cluster import RemoteFiles
from msa_search.search.executor.host.ray_init import USER_HOME_VARIABLE
from msa_search.search.executor.protocol import get_build_id


class TuneWorker(tune.Trainable):
    reports: Generator[object] | None = None

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory | None:
        return tune.PlacementGroupFactory([config["request"].resources]) if "request" in config else None

    def setup(self, config: dict[str, Any]) -> None:
        if config["build"] != get_build_id():
            raise RuntimeError(f"this worker has msa-search {get_build_id()}, and the driver {config['build']}")
        if USER_HOME_VARIABLE in os.environ:
            os.environ["HOME"] = os.environ[USER_HOME_VARIABLE]
        self.job_runner = pkgutil.resolve_name(config["worker_class"])(RemoteFiles())
        gc.freeze()  # so that garbage collection between trials does not traverse torch's modules

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        if self.reports is not None:
            self.reports.close()
        self.reports = None
        return True

    def step(self) -> dict[str, object]:
        self.reports = self.reports or self.job_runner.run(pickle.loads(self.config["request"].assignment))
        return {"report": pickle.dumps(next(self.reports)), "node": ray.get_runtime_context().get_node_id()}
